//! Admission: a kernel of one warp that holds a call back until it can run to its end.
//!
//! A block that waits for a peer keeps its SM. So a call that takes many SMs could keep out a late
//! rank's GEMM, or another communicator's call that a peer's GPU has started first. Such a call
//! waits here, as one warp, until every rank has arrived and holds its context's lock.
//!
//! Each rank decides for itself whether a call needs admission. A peer whose call has begun without
//! admission counts as voting yes. Admission only schedules: the call's own handshake still checks
//! the peers.

use super::deadline::wait_for_peer;
use super::give_up::{self, Progress};
use super::handshake::has_begun;
use super::lock::Lock;
use super::turn::{Ticket, Turn};
use crate::abi::epoch::Epoch;
use crate::abi::fault::{Cause, Finding};
use crate::abi::{Pack, SENTINEL, workspace};
use crate::block::Context;
use crate::hardware::{Target, Thread};

/// From the top, a vote holds the call's ticket, the ballot's number in this many bits, and a yes.
const BALLOT_BITS: u32 = 10;

/// The admission kernel, which is launched with the arguments of the call that follows it.
pub(crate) fn admit<T: Thread>(cx: Context<T>) {
    cx.thread.wait_for_previous_grid();
    let (ticket, turn) = (Ticket::peek(cx), Turn::load(cx));
    // A call whose turn has not come gives up at once, so it needs no lock. All lanes must agree.
    if cx.thread.ballot(!turn.is_for(ticket)) == 0 {
        let mut ballots =
            Ballots { cx, ticket, epoch: turn.epoch(), count: 0, missing: Finding::NOBODY };
        if take_locks(&mut ballots, Lock::of(cx)).is_none() {
            time_out(cx, ballots.missing);
        }
    }
    cx.thread.release_next_grid();
}

/// Returns once every rank holds its lock, or `None` if a wait gave up. The call frees the lock.
fn take_locks<T: Thread>(ballots: &mut Ballots<T>, lock: Lock<T>) -> Option<()> {
    let mut lost_attempts = 0;
    loop {
        // The first ballot waits for every rank, so that no lock is held while one is late.
        ballots.all_lanes(lock.await_free())?;
        ballots.hold(true)?;
        if ballots.hold(lock.take(lost_attempts)?)? {
            return Some(());
        }
        lock.release();
        lost_attempts += 1;
    }
}

/// Stops every rank, so that the call gives up without a second wait.
fn time_out<T: Thread>(cx: Context<T>, missing: u32) {
    let speaker = cx.thread.ballot(missing != Finding::NOBODY).trailing_zeros() % u32::BITS;
    let finding = Finding { peer: missing, ..Finding::of(Cause::Timeout) };
    if cx.lane == speaker && give_up::raise_alarm(cx, finding) == Progress::Reporting {
        give_up::report(cx);
    }
}

/// Rounds of voting among the ranks, with a peer to each lane.
///
/// Ballots alternate between two sets of slots. A peer overwrites a vote two ballots later, which
/// it can only begin after this rank has read that vote and voted in the ballot between.
struct Ballots<T> {
    cx: Context<T>,
    /// The call's ticket, which is equal on all ranks since each call draws one.
    ticket: u32,
    epoch: Epoch,
    count: u32,
    /// A peer that this lane has waited for in vain.
    missing: u32,
}

impl<T: Thread> Ballots<T> {
    /// Holds one ballot. Returns whether every rank has voted yes, or `None` if a wait gave up.
    fn hold(&mut self, vote: bool) -> Option<bool> {
        let (cx, set) = (self.cx, self.count % 2);
        // The top bit is cleared, so that a vote never equals the sentinel of a fresh slot.
        let no = ((self.ticket << BALLOT_BITS | (self.count % (1 << BALLOT_BITS))) << 2) >> 1;
        self.count += 1;
        cx.for_ranks_of_lane(|peer| {
            let to =
                Target::when(cx.is_peer(peer), cx.remote(peer, workspace::vote(set, cx.rank())));
            // SAFETY: this rank's slot on the peer. Relaxed: a vote guards no data.
            unsafe { cx.thread.store_word_relaxed_sys(to, no | u32::from(vote)) };
        });
        let (mut is_unanimous, mut has_given_up) = (vote, false);
        cx.for_ranks_of_lane(|peer| {
            if !has_given_up {
                let answer = self.await_vote(peer, workspace::vote(set, peer), no);
                is_unanimous &= answer != Some(false);
                has_given_up = self.all_lanes(answer.is_some()).is_none();
            }
        });
        let is_unanimous = cx.thread.ballot(!is_unanimous) == 0;
        (!has_given_up).then_some(is_unanimous)
    }

    /// Waits for the vote of `peer`. `no` is the word that means no in this ballot.
    fn await_vote(&mut self, peer: u32, slot: u32, no: u32) -> Option<bool> {
        let (cx, mut answer) = (self.cx, None);
        let from = Target::when(cx.is_peer(peer), cx.local(slot));
        let has_ended_well = wait_for_peer(cx, peer, || {
            // SAFETY: a slot of this rank's workspace. Relaxed: a vote guards no data.
            let Pack([word, ..]) = unsafe { cx.thread.load_relaxed_sys(from, Pack([SENTINEL; 4])) };
            let has_begun = has_begun(cx, self.epoch, peer);
            answer = if word & !1 == no { Some(word != no) } else { has_begun.then_some(true) };
            answer.is_some()
        });
        if answer.is_none() {
            self.missing = peer;
        }
        answer.filter(|_| has_ended_well)
    }

    /// `Some` on every lane if the wait has succeeded on all lanes.
    fn all_lanes(&self, has_ended_well: bool) -> Option<()> {
        (self.cx.thread.ballot(!has_ended_well) == 0).then_some(())
    }
}
