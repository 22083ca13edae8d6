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
use crate::fusion::Span;
use crate::hardware::{Target, Thread, rarely};
use crate::sync::LoneWarp;

pub(super) fn transfer<T: Thread>(cx: Context<T>, args: &MessageArgs) {
    let mut warp = LoneWarp::start(cx);
    for index in 0..args.count {
        let message = load_message(cx, args, index);
        let own = warp.index().wrapping_sub(message.first_warp.into());
        let mut chunk = Chunk { cx, message, index: own };
        while own < message.warps.into() && chunk.exists() {
            let link = Link::new(&mut warp, args.links, message, chunk.index);
            // A short message would spend most of its time on a batch's absent runs.
            match message.chunk_runs {
                1 => chunk.transfer::<1>(link),
                _ => chunk.transfer::<MAX_LOADS>(link),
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
    /// Does this end's part, in batches of `N` runs.
    #[inline(always)]
    fn transfer<const N: usize>(self, link: Link<T>) {
        let runs = if N == 1 { 1 } else { self.runs() };
        let (load, store) = (|run| self.load::<N>(run), |run, packs| self.store(run, packs));
        match self.message.direction {
            Direction::Send => link.send(runs, load),
            Direction::Receive => link.receive(runs, store),
            Direction::Copy => (0..runs).step_by(N).for_each(|run| store(run, load(run))),
        }
    }

    /// An empty message has one chunk too, so that its ends compare their sizes.
    fn exists(self) -> bool {
        self.offset() < self.message.bytes.max(1)
    }

    /// The number of runs that hold its bytes: at least one.
    fn runs(self) -> u32 {
        self.bytes().div_ceil(RUN_BYTES).max(1)
    }

    /// This lane's packs of the runs from `first` on.
    fn load<const N: usize>(self, first: u32) -> [Pack; N] {
        let (cx, tensor) = (self.cx, self.message.from);
        if self.has_whole_packs(tensor) {
            // SAFETY: an enabled pack lies in the tensor.
            return from_fn(|i| unsafe { cx.thread.load(self.pack(tensor, first, i), Pack::ZERO) });
        }
        rarely();
        self.span::<N>(tensor, first).load(cx, [Pack::ZERO; N])
    }

    fn store<const N: usize>(self, first: u32, packs: [Pack; N]) {
        let (cx, tensor) = (self.cx, self.message.to);
        if self.has_whole_packs(tensor) {
            // SAFETY: an enabled pack lies in the tensor.
            return (0..N)
                .for_each(|i| unsafe { cx.thread.store(self.pack(tensor, first, i), packs[i]) });
        }
        rarely();
        self.span::<N>(tensor, first).store(cx, packs);
    }

    fn has_whole_packs(self, tensor: Address) -> bool {
        (tensor as u32 | self.bytes()).is_multiple_of(PACK_BYTES)
    }

    /// This lane's pack of the `i`th run from `first` on.
    fn pack(self, tensor: Address, first: u32, i: usize) -> Target {
        let within = (first + i as u32) * RUN_BYTES + self.cx.lane * PACK_BYTES;
        Target::when(within < self.bytes(), self.address(tensor, within))
    }

    /// The batch of runs from `first` on.
    fn span<const N: usize>(self, tensor: Address, first: u32) -> Span {
        let count = (self.bytes() - first * RUN_BYTES).min(N as u32 * RUN_BYTES);
        // SAFETY: the tensor has the message's bytes, and the chunk lies within those.
        unsafe { Span::new(self.cx, self.address(tensor, first * RUN_BYTES), 0, count) }
    }

    fn address(self, tensor: Address, within: u32) -> Address {
        tensor.wrapping_add(self.offset() + u64::from(within))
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
