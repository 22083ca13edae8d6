//! The control warp: it holds the block's channel, and shakes hands with the peers in each round.
//!
//! The handshake is an exchange of headers, through Lamport slots of their own. It does two jobs
//! off the data's path. Equal headers show that the peers' packs belong to this call. And a peer's
//! first header of a round says that all it did in earlier rounds is visible, such as clearing the
//! buffer that the next round will fill.

use super::Strategy;
use super::fault::{self, Cause, Finding};
use super::patience::wait_until;
use super::turn::Turn;
use crate::context::Context;
use crate::hardware::{Target, Thread, WARP_SIZE};
use crate::layout::{Layout, shared};
use crate::pack::Pack;

/// The control warp's hold on its channel.
pub(crate) struct Control<'a, T> {
    cx: Context<'a, T>,
    turn: Turn,
    /// The buffer whose header slots the latest handshake used.
    headers: u32,
    /// How often it has met the data warps.
    meetings: u32,
    /// The peer whose header this lane missed or disagreed with.
    suspect: u32,
    /// What is wrong with this rank's own operands.
    flaw: Option<Finding>,
}

impl<'a, T: Thread> Control<'a, T> {
    /// Queues for the channel.
    pub(crate) fn new(cx: Context<'a, T>) -> Self {
        if cx.lane() == 0 {
            Turn::draw_ticket(cx);
            cx.thread.store_shared(shared::VOTES, 0);
        }
        Self {
            cx,
            turn: Turn::default(),
            headers: 0,
            meetings: 0,
            suspect: Finding::NOBODY,
            flaw: None,
        }
    }

    /// Returns whether the channel is this block's and no rank has given up.
    pub(crate) fn open(&mut self) -> bool {
        let is_alarmed = fault::alarm_is_raised(self.cx);
        self.turn = Turn::read(self.cx, Turn::ask(self.cx));
        // Each lane loaded both words for itself, and the warp must not split over them.
        self.cx.thread.ballot(is_alarmed | !self.turn.has_come) == 0
    }

    /// Notes a flaw in the round's operands, which every lane passes. Returns whether there is none.
    pub(crate) fn accepts(&mut self, flaw: Option<Finding>) -> bool {
        self.flaw = flaw;
        flaw.is_none()
    }

    /// Releases the block's accesses, seen through the last verdict's barrier, to each peer's
    /// acquiring load of the next header. Between calls the kernel boundary does that.
    pub(crate) fn publish(&self) {
        self.cx.thread.fence_sys();
    }

    /// Exchanges headers with every peer. Returns whether all are equal.
    pub(crate) fn shake_hands(&mut self) -> bool {
        self.headers = self.turn.buffer;
        self.turn.buffer ^= 1;
        self.exchange_headers()
    }

    /// The same without publishing anything, at most once after each [`Self::shake_hands`]. It
    /// says only that the block's stores are on their way, and the loads that it has used are over.
    ///
    /// One set of slots is enough, as the next `shake_hands` publishes their clearing.
    pub(crate) fn shake_hands_again(&mut self) -> bool {
        self.headers = Layout::SPARE;
        self.exchange_headers()
    }

    /// Shakes hands each time that the data warps have posted, and then lets them read. Their tile
    /// has room for `capacity` packs. Returns whether all is well.
    pub(crate) fn announce<S: Strategy>(&mut self, capacity: u32) -> bool {
        const { assert!(S::ANNOUNCEMENTS <= 2, "there is one set of spare slots") };
        let is_twice = S::ANNOUNCEMENTS == 2;
        self.turn.boards = self.turn.boards.after(capacity);
        let first = self.vouch() && self.shake_hands() && self.vouch();
        first && (!is_twice || (self.vouch() && self.shake_hands_again() && self.vouch()))
    }

    /// Meets the data warps. Returns whether all is well with them.
    pub(crate) fn vouch(&mut self) -> bool {
        self.meetings += 1;
        // The lanes may hear of a vote at different times, and the warp must not split over it.
        self.cx.thread.ballot(self.cx.thread.block_any(false)) == 0
    }

    /// Frees the channel for the next call, after waiting for the peers' last verdicts if asked.
    pub(crate) fn close(&mut self, awaits_peers: bool, peers_read_input: bool) -> bool {
        let cx = self.cx;
        if awaits_peers && !self.shake_hands_again() {
            return false;
        }
        // A rank that gave up on this one went on to overwrite its input, perhaps while it was read.
        if peers_read_input && cx.thread.ballot(fault::alarm_is_raised(cx)) != 0 {
            return false;
        }
        if cx.lane() == 0 {
            self.turn.pass(cx);
        }
        true
    }

    /// Raises the alarm, which also ends the data warps' waits, and spoils what remains of the
    /// block's `meetings`.
    pub(crate) fn give_up(self, meetings: u32, peers_read_input: bool) {
        let cx = self.cx;
        let accusers = cx.thread.ballot(self.suspect != Finding::NOBODY);
        let speaks = cx.lane() == accusers.trailing_zeros() % WARP_SIZE;
        let reports = speaks && fault::raise(cx, self.finding());
        if speaks && peers_read_input {
            fault::withdraw_input(cx);
        }
        for _ in self.meetings..meetings {
            cx.thread.block_any(true);
        }
        if reports {
            fault::report(cx);
        }
    }

    /// A peer to each lane.
    fn exchange_headers(&mut self) -> bool {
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

    /// Waits for a peer's header, if one is due, and clears its slot if it equals this rank's.
    fn take_header(&self, peer: u32) -> bool {
        let cx = self.cx;
        let slot = self.slot(cx.rank(), peer);
        let mut header = cx.args.header;
        wait_until(cx, || {
            // SAFETY: a header slot of this rank.
            // Acquire: pairs with the fence in `publish`. The next meeting passes it to the block.
            header = unsafe { cx.thread.load_acquire_sys(slot, header) };
            header.has_arrived()
        });
        let agrees = header == cx.args.header;
        let slot = Target::when(slot.enabled & agrees, slot.address);
        // SAFETY: the same slot.
        unsafe { cx.thread.store_relaxed_sys(slot, Pack::EMPTY) };
        agrees
    }

    fn finding(&self) -> Finding {
        let cx = self.cx;
        if let Some(flaw) = self.flaw {
            return flaw;
        }
        if Turn::was_missed(cx) {
            return Finding::of(Cause::Overlap);
        }
        // SAFETY: a header slot of this rank, or none. Relaxed: it is only reported.
        let header =
            unsafe { cx.thread.load_relaxed_sys(self.slot(cx.rank(), self.suspect), Pack::EMPTY) };
        let disagrees = header.has_arrived() && header != cx.args.header;
        let cause = if disagrees { Cause::Mismatch } else { Cause::Timeout };
        Finding { cause, peer: self.suspect, header }
    }

    /// The slot on `receiver` for the header from `sender`, if they are two ranks.
    fn slot(&self, receiver: u32, sender: u32) -> Target {
        let cx = self.cx;
        let layout = cx.args.group.layout;
        let are_peers = receiver != sender && receiver.max(sender) < cx.world_size;
        let slot = cx.remote(receiver, cx.channel + Layout::header(sender.min(cx.world_size)));
        Target::when(are_peers, slot + layout.distance_to(self.headers))
    }
}
