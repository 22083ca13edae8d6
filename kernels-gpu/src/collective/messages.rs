//! Messages between pairs of ranks. Every warp works alone, on its share of some messages' chunks.
//!
//! Each peer and direction has warps of its own, so all of a launch's messages make progress
//! together, and a ring or an exchange of any length cannot deadlock.

use core::array::from_fn;
use core::mem::{offset_of, transmute};

use super::roles::{await_exit, count_exit};
use crate::abi::kernel::MAX_LOADS;
use crate::abi::messages::{Direction, Message, MessageArgs};
use crate::abi::workspace::RUN_BYTES;
use crate::abi::{Address, PACK_BYTES, Pack};
use crate::block::Context;
use crate::exchange::Link;
use crate::fusion::Bytes;
use crate::hardware::{Thread, rarely};
use crate::sync::LoneWarp;

pub(super) fn transfer<T: Thread>(cx: Context<T>, args: &MessageArgs) {
    let mut warp = LoneWarp::start(cx);
    for index in 0..args.count {
        let message = load_message(cx, args, index);
        let own = warp.index().wrapping_sub(message.first_warp.into());
        let mut chunk = Chunk { cx, message, index: own };
        while own < message.warps.into() && chunk.exists() {
            let link = Link::new(&mut warp, args.links, message, chunk.index);
            let (load, store) = (|run| chunk.load(run), |run, packs| chunk.store(run, packs));
            match message.direction {
                Direction::Send => link.send(chunk.runs(), load),
                Direction::Receive => link.receive(chunk.runs(), store),
                Direction::Copy => {
                    (0..chunk.runs()).step_by(MAX_LOADS).for_each(|run| store(run, load(run)));
                }
            }
            chunk.index += u32::from(message.warps);
        }
    }
    warp.finish();
    if await_exit(cx) && cx.warp == 0 {
        count_exit(cx);
    }
}

/// `index` must be below the count.
fn load_message<T: Thread>(cx: Context<T>, args: &MessageArgs, index: u32) -> Message {
    let start = offset_of!(MessageArgs, messages) as u32 + index * size_of::<Message>() as u32;
    // SAFETY: a message is two packs of the arguments, and has no padding.
    unsafe {
        let load = |offset| cx.thread.load_argument::<_, Pack>(args, start + offset);
        transmute([0, PACK_BYTES].map(load))
    }
}

/// The part of a message that one slot carries.
#[derive(Clone, Copy)]
struct Chunk<T> {
    cx: Context<T>,
    message: Message,
    index: u32,
}

impl<T: Thread> Chunk<T> {
    /// An empty message has one chunk too, so that its ends compare their sizes.
    fn exists(self) -> bool {
        self.offset() < self.message.bytes.max(1)
    }

    /// The number of runs that hold its bytes: at least one.
    fn runs(self) -> u32 {
        self.bytes().div_ceil(RUN_BYTES).max(1)
    }

    /// This lane's packs of the runs from `first` on.
    fn load(self, first: u32) -> [Pack; MAX_LOADS] {
        let (thread, from) = (self.cx.thread, |run| self.part(self.message.from, run));
        if self.has_whole_packs(self.message.from) {
            // SAFETY: an enabled pack lies in the tensor.
            return from_fn(|i| unsafe { thread.load(from(first + i as u32).whole(), Pack::ZERO) });
        }
        rarely();
        // `opaque` prevents unrolling, which would repeat the long code for single bytes.
        (0..thread.opaque(MAX_LOADS as u64) as u32).fold([Pack::ZERO; MAX_LOADS], |queue, run| {
            let pack = from(first + run).load(thread);
            from_fn(|i| if i + 1 < MAX_LOADS { queue[(i + 1) % MAX_LOADS] } else { pack })
        })
    }

    fn store(self, first: u32, mut packs: [Pack; MAX_LOADS]) {
        let (thread, to) = (self.cx.thread, |run| self.part(self.message.to, run));
        if self.has_whole_packs(self.message.to) {
            // SAFETY: an enabled pack lies in the tensor.
            return (0..MAX_LOADS)
                .for_each(|i| unsafe { thread.store(to(first + i as u32).whole(), packs[i]) });
        }
        rarely();
        for run in first..self.runs().min(first + MAX_LOADS as u32) {
            to(run).store(thread, packs[0]);
            packs = from_fn(|i| packs[(i + 1) % MAX_LOADS]);
        }
    }

    fn has_whole_packs(self, tensor: Address) -> bool {
        (tensor as u32 | self.bytes()).is_multiple_of(PACK_BYTES)
    }

    fn part(self, tensor: Address, run: u32) -> Bytes {
        let within = run * RUN_BYTES + self.cx.lane * PACK_BYTES;
        let address = tensor.wrapping_add(self.offset() + u64::from(within));
        // SAFETY: the tensor has the message's bytes, and the chunk lies within those.
        unsafe { Bytes::new(address, self.bytes().saturating_sub(within).into()) }
    }

    fn offset(self) -> u64 {
        u64::from(self.index) * u64::from(self.capacity())
    }

    fn bytes(self) -> u32 {
        self.message.bytes.saturating_sub(self.offset()).min(self.capacity().into()) as u32
    }

    fn capacity(self) -> u32 {
        u32::from(self.message.chunk_runs) * RUN_BYTES
    }
}
