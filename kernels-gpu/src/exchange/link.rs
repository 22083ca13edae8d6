//! One chunk's way through a [link](crate::abi::messages): a warp on each side, and no barrier.
//!
//! A link's two slots take turns, and the top bit of some words is a flag that flips with each use
//! of a slot. Those are the words of the chunk's first run, its *head*, and a *tag* for each lane,
//! which holds the head's own top bits. So a head needs no fence and no clearing, and keeps every
//! bit. The other runs are stored before a fence, and the head announces them.

use core::array::from_fn;

use crate::abi::fault::{Cause, Finding, Header};
use crate::abi::messages::{Direction, Links, Message, size_parts};
use crate::abi::workspace::{LINE_BYTES, RUN_BYTES};
use crate::abi::{PACK_BYTES, Pack};
use crate::hardware::{Target, Thread};
use crate::sync::LoneWarp;

const FLAG: u32 = 1 << 31;
/// A tag's lowest bits are the top bits of the head's four words. What the ends compare follows.
const TOP_BITS: u32 = 4;

/// A warp's end of a link, for one chunk.
pub(crate) struct Link<'a, T> {
    warp: &'a mut LoneWarp<T>,
    links: Links,
    message: Message,
    index: u32,
    /// How many chunks have passed this end. Only the low two bits matter.
    count: u32,
}

impl<'a, T: Thread> Link<'a, T> {
    pub(crate) fn new(
        warp: &'a mut LoneWarp<T>,
        links: Links,
        message: Message,
        chunk: u32,
    ) -> Self {
        Self { warp, links, message, index: chunk & (links.per_peer - 1), count: 0 }
    }

    /// Sends `runs` runs. `load` gives this lane's packs of a batch of them.
    pub(crate) fn send<const N: usize>(mut self, runs: u32, load: impl Fn(u32) -> [Pack; N]) {
        let (thread, mut head) = (self.warp.cx.uncached(), Pack::ZERO);
        for first in (0..runs).step_by(N) {
            let packs = load(first);
            if first == 0 {
                head = packs[0];
                self.count_chunk();
                self.await_credit();
            }
            for i in 0..N {
                let run = first + i as u32;
                // SAFETY: a pack of the peer's slot. Relaxed: the fence below releases it.
                unsafe {
                    thread.store_relaxed_sys(
                        self.pack(run).only_if((1..runs).contains(&run)),
                        packs[i],
                    )
                };
            }
        }
        if runs > 1 {
            // Release: pairs with the acquiring load of the head by the same lane of the receiver.
            thread.fence_sys();
        }
        let top_bits = (0..4).fold(0, |bits, i| bits | head.0[i] >> 31 << i);
        let (flag, compared) = (self.flag(), self.compared());
        // SAFETY: the head and the tag of the peer's slot. Relaxed: every word is its own flag.
        unsafe {
            thread.store_relaxed_sys(self.pack(0), Pack(head.0.map(|word| word & !FLAG | flag)));
            thread.store_word_relaxed_sys(self.tag(), flag | compared << TOP_BITS | top_bits);
        }
    }

    /// Gives `store` this lane's packs of `runs` runs, a batch at a time, or the sentinel after a fault.
    pub(crate) fn receive<const N: usize>(mut self, runs: u32, store: impl Fn(u32, [Pack; N])) {
        let cx = self.warp.cx;
        self.count_chunk();
        let head = self.await_head();
        for first in (0..runs).step_by(N) {
            let load = |i: usize| {
                let run = first + i as u32;
                let (from, otherwise) = (self.pack(run), if run == 0 { head } else { Pack::EMPTY });
                // SAFETY: a pack of this rank's slot. Relaxed: the load of the head has acquired it.
                unsafe {
                    cx.uncached()
                        .load_relaxed_sys(from.only_if((1..runs).contains(&run)), otherwise)
                }
            };
            store(first, from_fn(load));
        }
        // Every lane has used what it loaded, so the sender's next stores cannot change that.
        cx.thread.sync_warp();
        let credit = self.links.credit(cx.rank(), self.index, self.count % 2);
        let to = self.target(cx.remote(self.peer(), credit)).only_if(cx.lane == 0);
        // SAFETY: a credit in the peer's workspace. Relaxed: it guards no data that the peer reads.
        unsafe { cx.thread.store_word_relaxed_sys(to, self.flag()) };
    }

    /// Finds out which slot and flag the chunk has, and leaves the next for the chunk after it.
    fn count_chunk(&mut self) {
        let (cx, is_sender) = (self.warp.cx, self.is_sender());
        let counter = cx.private(self.links.counter(self.peer(), self.index, is_sender));
        let counter = Target::when(cx.lane == 0, counter);
        // SAFETY: a word of the private memory. Relaxed: the host runs one transfer at a time, in
        // which only this thread uses the word.
        let count = unsafe { cx.thread.load_word_relaxed_sys(counter, 0) };
        // SAFETY: as above.
        unsafe { cx.thread.store_word_relaxed_sys(counter, (count + 1) % 4) };
        self.count = cx.thread.shuffle(count, 0);
    }

    /// Waits until the receiver has read what the slot held. Its credit then has that chunk's flag.
    fn await_credit(&mut self) {
        let (cx, flag) = (self.warp.cx, self.flag());
        let from = Target::at(cx.local(self.links.credit(self.peer(), self.index, self.count % 2)));
        // SAFETY: a credit in this rank's workspace. Relaxed: only stores depend on it.
        let is_free = || unsafe { cx.thread.load_word_relaxed_sys(from, 0) } & FLAG != flag;
        self.warp.wait(self.finding(Cause::Timeout, [0; 2]), is_free);
    }

    /// Waits for the head, and checks that it is of a message like this one.
    fn await_head(&mut self) -> Pack {
        let (cx, flag, [head_at, tag_at]) = (self.warp.cx, self.flag(), [self.pack(0), self.tag()]);
        let (mut head, mut tag) = (Pack([!flag; 4]), !flag);
        // In host memory each polled line holds up copies, so only the tags' is polled at first.
        let polls_tag_first = cx.args.group.layout.is_in_host_memory();
        self.warp.wait(self.finding(Cause::Timeout, [0; 2]), || {
            // SAFETY: the tag and the head of this rank's slot. Acquire: pairs with the sender's fence.
            unsafe {
                let is_due = !polls_tag_first | (tag & FLAG == flag);
                tag = cx.thread.load_word_relaxed_sys(tag_at, tag);
                head = cx.uncached().load_acquire_sys(head_at.only_if(is_due), head);
            }
            (0..4).fold(tag ^ flag, |bits, i| bits | head.0[i] ^ flag) & FLAG == 0
        });
        let compared = (tag & !FLAG) >> TOP_BITS;
        if !self.warp.is_broken() && cx.thread.ballot(compared != self.compared()) != 0 {
            let sent = [0, 1].map(|lane| cx.thread.shuffle(compared, lane));
            self.warp.give_up(self.finding(Cause::Mismatch, sent));
        }
        let word = |i: usize| head.0[i] & !FLAG | tag >> i << 31;
        if self.warp.is_broken() { Pack::EMPTY } else { Pack(from_fn(word)) }
    }

    /// This lane's part of what the two ends compare: the size, and then the refusals.
    fn compared(&self) -> u32 {
        let ([low, high], lane) = (size_parts(self.message.bytes), self.warp.cx.lane);
        if lane == 0 {
            low
        } else if lane == 1 {
            high
        } else {
            self.message.refusals.into()
        }
    }

    /// The finding's header holds this end's size and the peer's, and its label whether this end sends.
    fn finding(&self, cause: Cause, [peer_low, peer_high]: [u32; 2]) -> Finding {
        let [low, high] = size_parts(self.message.bytes);
        let header = Header::new(Pack([low, high, peer_low, peer_high]), self.is_sender().into());
        Finding { cause, peer: self.peer(), header }
    }

    /// A fresh slot and a fresh credit have the flag's bit, so the first use has not.
    fn flag(&self) -> u32 {
        self.count / 2 * FLAG
    }

    fn tag(&self) -> Target {
        self.in_slot(4 * self.warp.cx.lane)
    }

    fn pack(&self, run: u32) -> Target {
        self.in_slot(LINE_BYTES + run * RUN_BYTES + self.warp.cx.lane * PACK_BYTES)
    }

    fn in_slot(&self, offset: u32) -> Target {
        let (cx, peer) = (self.warp.cx, self.peer());
        let (sender, receiver) =
            if self.is_sender() { (cx.rank(), peer) } else { (peer, cx.rank()) };
        self.target(
            cx.remote(receiver, self.links.slot(sender, self.index, self.count % 2) + offset),
        )
    }

    fn target(&self, address: u64) -> Target {
        Target::when(!self.warp.is_broken(), address)
    }

    fn peer(&self) -> u32 {
        self.message.peer.into()
    }

    fn is_sender(&self) -> bool {
        self.message.direction == Direction::Send
    }
}
