//! The control warp: it holds the block's channel, and shakes hands with the peers in each round.
//!
//! The handshake is an exchange of headers, through Lamport slots of their own. It does two jobs
//! off the data's path. Equal headers show that the peers' packs belong to this call. And a peer's
//! header says that it has cleared the round before, whose buffer the next round will fill.

use super::fault::{self, Cause, Finding};
use super::patience::Patience;
use crate::context::Context;
use crate::hardware::{Address, Target, Thread};
use crate::layout::shared;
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

/// The control warp's hold on its channel. Every lane has the same.
pub(crate) struct Control<'a, T> {
    cx: Context<'a, T>,
    grant: Grant,
    buffer: u32,
    /// Whether the block has given up.
    broken: bool,
    /// Whether it was the first of its rank to do so.
    reports: bool,
}

impl<'a, T: Thread> Control<'a, T> {
    pub(crate) fn new(cx: Context<'a, T>) -> Self {
        Self { cx, grant: Grant(0), buffer: 0, broken: false, reports: false }
    }

    /// Takes the channel, and tells the block which buffer is next and whether it may be used.
    pub(crate) fn claim(&mut self) {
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
    }

    /// Sends the header to every peer.
    pub(crate) fn greet(&self, round: u32) {
        let cx = self.cx;
        if round > 0 && !self.broken {
            // Releases the block's clears, seen through the last verdict's barrier, to each peer's
            // acquiring load of this header. Between calls the kernel boundary does that.
            cx.thread.fence_sys();
        }
        cx.for_ranks_of_lane(|peer| {
            // SAFETY: this rank's header slot on the peer.
            unsafe { cx.thread.store_relaxed_sys(self.slot(peer, cx.rank()), cx.args.header) };
        });
    }

    /// Checks every peer's header, then meets the data warps for the round's verdict.
    pub(crate) fn vouch(&mut self) {
        let cx = self.cx;
        let mut finding = Finding::of(self.grant.refusal());
        let mut all_is_well = self.grant.is_good();
        cx.for_ranks_of_lane(|peer| {
            if all_is_well {
                let header = self.take_header(peer);
                all_is_well = header == cx.args.header;
                finding = Finding::about(peer, header);
            }
        });
        // Before the barrier, because the data warps may be waiting for packs that will never come.
        let lanes = cx.thread.ballot(!all_is_well);
        if lanes != 0 {
            self.give_up(lanes.trailing_zeros(), finding);
        }
        if cx.thread.block_any(self.broken) {
            self.give_up(0, Finding::of(Cause::Timeout));
        }
        self.buffer ^= 1;
    }

    /// Frees the channel for the next call, or else reports why there will be none.
    pub(crate) fn release(self) {
        let cx = self.cx;
        if self.reports {
            fault::report(cx);
        } else if !self.broken && cx.lane() == 0 {
            // SAFETY: the state word of this block's channel.
            // Relaxed: see `claim`.
            unsafe { cx.thread.store_word_relaxed_sys(self.state(), !Grant::BUFFER | self.buffer) };
        }
    }

    /// Waits for a peer's header and clears its slot. Where none is due, this rank's stands in.
    fn take_header(&self, peer: u32) -> Pack {
        let cx = self.cx;
        let slot = self.slot(cx.rank(), peer);
        let mut header = cx.args.header;
        let mut patience = Patience::new(cx);
        loop {
            // SAFETY: a header slot of this rank.
            // Acquire: pairs with the peer's fence. The verdict's barrier passes it to the block.
            header = unsafe { cx.thread.load_acquire_sys(slot, header) };
            if header.has_arrived() || !patience.lasts() {
                break;
            }
        }
        // SAFETY: the same slot.
        unsafe { cx.thread.store_relaxed_sys(slot, Pack::EMPTY) };
        header
    }

    /// Raises the alarm with the finding of one lane, unless the block has given up already.
    fn give_up(&mut self, lane: u32, finding: Finding) {
        if !self.broken {
            self.broken = true;
            let is_first = self.cx.lane() == lane && fault::raise(self.cx, finding);
            self.reports = self.cx.thread.ballot(is_first) != 0;
        }
    }

    fn state(&self) -> Address {
        self.cx.local(self.cx.args.group.layout.state(self.cx.channel()))
    }

    /// The slot on `receiver` for the header from `sender`, if they shake hands.
    fn slot(&self, receiver: u32, sender: u32) -> Target {
        let cx = self.cx;
        let layout = cx.args.group.layout;
        let are_peers = receiver != sender && receiver.max(sender) < cx.world_size;
        let slot = cx.remote(receiver, layout.header(cx.channel(), sender));
        let is_open = self.grant.is_good() & !self.broken;
        Target::when(are_peers & is_open, slot + layout.distance_to(self.buffer))
    }
}
