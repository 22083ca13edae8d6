//! The control warp: it holds the block's channel, and shakes hands with the peers in each round.
//!
//! The handshake is an exchange of headers, through Lamport slots of their own. It does two jobs
//! off the data's path. Equal headers show that the peers' packs belong to this call. And a peer's
//! header says that it has cleared the round before, whose buffer the next round will fill.

use super::fault::{self, Cause, Finding};
use super::patience::Patience;
use crate::context::Context;
use crate::hardware::{Address, Target, Thread, WARP_SIZE};
use crate::layout::{Layout, shared};
use crate::pack::Pack;

/// A channel's state word, and what the control warp tells its block about it.
#[derive(Clone, Copy)]
pub(super) struct Grant(u32);

impl Grant {
    /// Which buffer the next round uses. This bit is the whole epoch, so nothing can overflow.
    const BUFFER: u32 = 1;
    /// Set unless a block holds the channel.
    const FREE: u32 = 2;
    /// Always set in the state word; cleared in a grant if the alarm was raised.
    const CALM: u32 = 4;

    /// Waits for the word that [`Control::claim`] leaves in shared memory.
    pub(super) fn receive<T: Thread>(cx: Context<T>) -> Self {
        cx.thread.block_sync();
        Self(cx.thread.load_shared(shared::GRANT))
    }

    pub(super) fn buffer(self) -> u32 {
        self.0 & Self::BUFFER
    }

    pub(super) fn is_good(self) -> bool {
        !self.0 & (Self::FREE | Self::CALM) == 0
    }

    fn refusal(self) -> Cause {
        if self.0 & Self::CALM == 0 { Cause::Alarm } else { Cause::Overlap }
    }
}

/// The control warp's hold on its channel.
pub(crate) struct Control<'a, T> {
    cx: Context<'a, T>,
    grant: Grant,
    buffer: u32,
    /// The peer whose header this lane missed or disagreed with.
    suspect: u32,
}

impl<'a, T: Thread> Control<'a, T> {
    pub(crate) fn new(cx: Context<'a, T>) -> Self {
        Self { cx, grant: Grant(0), buffer: 0, suspect: Finding::NOBODY }
    }

    /// Takes the channel, and tells the block which buffer is next and whether it may be used.
    pub(crate) fn claim(&mut self) -> bool {
        let cx = self.cx;
        if cx.lane() == 0 {
            // SAFETY: the state word of this block's channel.
            // Relaxed: the grid dependency orders this after the previous call's release.
            let state = unsafe { cx.thread.fetch_and_relaxed_sys(self.state(), !Grant::FREE) };
            let alarm = if fault::alarm_is_raised(cx) { Grant::CALM } else { 0 };
            cx.thread.store_shared(shared::GRANT, state & !alarm);
        }
        self.grant = Grant::receive(cx);
        self.buffer = self.grant.buffer();
        self.grant.is_good()
    }

    /// Exchanges headers with every peer, a peer to each lane. Returns whether all are equal.
    pub(crate) fn shake_hands(&mut self) -> bool {
        let cx = self.cx;
        cx.for_ranks_of_lane(|peer| {
            // SAFETY: this rank's header slot on the peer.
            unsafe { cx.thread.store_relaxed_sys(self.slot(peer, cx.rank()), cx.args.header) };
        });
        cx.for_ranks_of_lane(|peer| {
            if !self.take_header(peer) {
                self.suspect = peer;
            }
        });
        cx.thread.ballot(self.suspect != Finding::NOBODY) == 0
    }

    /// Meets the data warps for the round's verdict, and returns it.
    pub(crate) fn vouch(&mut self) -> bool {
        self.buffer ^= 1;
        !self.cx.thread.block_any(false)
    }

    /// Before another round: releases the block's clears, seen through the verdict's barrier, to
    /// each peer's acquiring load of the next header. Between calls the kernel boundary does that.
    pub(crate) fn publish_clears(&self) {
        self.cx.thread.fence_sys();
    }

    /// Frees the channel for the next call.
    pub(crate) fn release(self) {
        if self.cx.lane() == 0 {
            let state = !Grant::BUFFER | self.buffer;
            // SAFETY: the state word of this block's channel.
            // Relaxed: see `claim`.
            unsafe { self.cx.thread.store_word_relaxed_sys(self.state(), state) };
        }
    }

    /// Raises the alarm, which also ends the data warps' waits, and spoils the remaining verdicts.
    pub(crate) fn give_up(self, verdicts: u32) {
        let cx = self.cx;
        let accusers = cx.thread.ballot(self.suspect != Finding::NOBODY);
        let speaks = cx.lane() == accusers.trailing_zeros() % WARP_SIZE;
        let reports = cx.thread.ballot(speaks && fault::raise(cx, self.finding())) != 0;
        for _ in 0..verdicts {
            cx.thread.block_any(true);
        }
        if reports {
            fault::report(cx);
        }
    }

    /// Waits for a peer's header, if one is due, and clears its slot if it equals this rank's.
    fn take_header(&self, peer: u32) -> bool {
        let cx = self.cx;
        let slot = self.slot(cx.rank(), peer);
        let mut header = cx.args.header;
        let mut patience = Patience::new(cx);
        loop {
            // SAFETY: a header slot of this rank.
            // Acquire: pairs with `publish_clears`. The verdict's barrier passes it to the block.
            header = unsafe { cx.thread.load_acquire_sys(slot, header) };
            if header == cx.args.header {
                // SAFETY: the same slot.
                unsafe { cx.thread.store_relaxed_sys(slot, Pack::EMPTY) };
                return true;
            }
            if header.has_arrived() || !patience.lasts() {
                return false;
            }
        }
    }

    fn finding(&self) -> Finding {
        let cx = self.cx;
        if !self.grant.is_good() {
            return Finding::of(self.grant.refusal());
        }
        // SAFETY: a header slot of this rank, or none. Relaxed: it is only reported.
        let header =
            unsafe { cx.thread.load_relaxed_sys(self.slot(cx.rank(), self.suspect), Pack::EMPTY) };
        let disagrees = header.has_arrived() && header != cx.args.header;
        let cause = if disagrees { Cause::Mismatch } else { Cause::Timeout };
        Finding { cause, peer: self.suspect, header }
    }

    fn state(&self) -> Address {
        self.cx.local(self.cx.channel)
    }

    /// The slot on `receiver` for the header from `sender`, if they are two ranks.
    fn slot(&self, receiver: u32, sender: u32) -> Target {
        let cx = self.cx;
        let layout = cx.args.group.layout;
        let are_peers = receiver != sender && receiver.max(sender) < cx.world_size;
        let slot = cx.remote(receiver, cx.channel + Layout::header(sender.min(cx.world_size)));
        Target::when(are_peers, slot + layout.distance_to(self.buffer))
    }
}
