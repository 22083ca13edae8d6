//! The control warp, which holds the block's turn, checks the peers while the data warps work, and
//! gives up for the block.

use super::give_up::{self, Alarm, Progress};
use super::handshake::Handshake;
use super::lock::Lock;
use super::settings::Settings;
use super::turn::{Ticket, Turn, close_channels};
use super::{Channel, Warp};
use crate::abi::args::LaunchFlags;
use crate::abi::fault::{Cause, Finding};
use crate::abi::needs::Buffers;
use crate::block::Context;
use crate::hardware::{Thread, rarely};

/// A warp that carries no packs.
///
/// Its lanes vote on whether the channel is broken only at a barrier. Until then each acts on what
/// it knows, since any instruction between the turn and the verdict delays the data warps.
pub(crate) struct ControlWarp<T, F> {
    channel: Channel<T>,
    ticket: Ticket,
    settings: Settings,
    /// Checks a round's operands before its handshake. Every lane gets the same result.
    inspect: F,
    /// The latest load of the alarm. Nothing waits for that load until the next barrier.
    alarm: Alarm,
    /// What this lane has found wrong.
    finding: Option<Finding>,
    progress: Progress,
}

impl<T: Thread, F: Fn(u32) -> Option<Finding>> ControlWarp<T, F> {
    /// Draws the block's ticket, runs `prepare` meanwhile, and waits for the previous kernel.
    pub(crate) fn start(cx: Context<T>, prepare: impl FnOnce(), inspect: F) -> Self {
        let (ticket, settings) = (Ticket::draw(cx), Settings::load(cx));
        prepare();
        let (channel, progress) = (Channel::open(cx), Progress::Running);
        Self { channel, ticket, settings, inspect, alarm: Alarm::SILENT, finding: None, progress }
    }

    /// Hands the channel to the next call, or else reports why not.
    pub(crate) fn finish(mut self) {
        let cx = self.channel.cx;
        // A peer that gave up may have overwritten its registered input while this block read it.
        if cx.is_registered() {
            self.channel.check_alarm();
        }
        let is_broken = self.vote();
        // A fault frees the lock too, in case admission took it and the call's own launch failed.
        if (cx.args.launch.contains(LaunchFlags::ADMITTED) | is_broken) && cx.is_last_block() {
            rarely();
            Lock::of(cx).release();
        }
        if is_broken {
            rarely();
            self.raise_alarm_once();
            close_channels(cx);
            return give_up::finish(cx, self.progress);
        }
        self.channel.turn.pass(cx, self.channel.epoch);
        // With one round the clearing warp has released the buffers, during the exchange.
        if !cx.is_one_round() {
            self.channel.release_buffers();
        }
    }

    /// Breaks the channel for the whole warp if one lane's is broken, and returns whether it is.
    fn vote(&mut self) -> bool {
        let is_broken = self.channel.is_broken | self.alarm.is_raised();
        self.channel.is_broken = self.channel.cx.thread.ballot(is_broken) != 0;
        self.channel.is_broken
    }

    fn note(&mut self, finding: Finding) {
        if !self.channel.is_broken {
            (self.finding, self.channel.is_broken) = (Some(finding), true);
        }
    }

    fn raise_alarm_once(&mut self) {
        if self.progress != Progress::Running {
            return;
        }
        let cx = self.channel.cx;
        let cause = if Turn::was_missed(cx) { Cause::Overlap } else { Cause::Timeout };
        // The lowest lane with a finding raises the alarm, or else lane 0.
        let speaker = cx.thread.ballot(self.finding.is_some()).trailing_zeros() % u32::BITS;
        self.progress = match cx.lane == speaker {
            true => give_up::raise_alarm(cx, self.finding.unwrap_or(Finding::of(cause))),
            false => Progress::Silent,
        };
    }
}

impl<T: Thread, F: Fn(u32) -> Option<Finding>> Warp for ControlWarp<T, F> {
    type Thread = T;

    fn channel(&mut self) -> &mut Channel<T> {
        &mut self.channel
    }

    fn carry<R>(&mut self, idle: R, _: impl FnOnce(&mut Channel<T>) -> R) -> R {
        idle
    }

    fn begin_round(&mut self, round: u32) {
        let cx = self.channel.cx;
        if round == 0 {
            Handshake::precompute(cx);
            self.ticket.share(cx);
            self.settings.share(cx);
            self.channel.take_turn();
            // A release by any one thread counts for its whole block.
            if cx.args.launch.contains(LaunchFlags::RELEASES_EARLY) & !self.settings.is_crowded {
                cx.thread.release_next_grid();
            }
            // With flagged buffers a fence comes next, and would have to wait for this load.
            if cx.needs().buffers != Buffers::Flagged && !cx.is_copied() {
                self.look_at_alarm();
            }
        }
        if let Some(finding) = (self.inspect)(round) {
            rarely();
            self.note(finding);
        }
    }

    fn publish(&mut self) {
        if !self.channel.is_broken {
            // Release: pairs with each peer's acquiring load of the next header.
            self.channel.cx.thread.fence_sys();
        }
    }

    fn handshake(&mut self) {
        Handshake::next(&mut self.channel).run(|finding| self.note(finding));
    }

    fn look_at_alarm(&mut self) {
        self.alarm = give_up::load_alarm(self.channel.cx, !self.channel.is_broken);
    }

    fn barrier(&mut self) {
        // The alarm precedes the barrier: the data warps may be polling for packs that never come.
        if self.vote() {
            rarely();
            self.raise_alarm_once();
        }
        self.channel.barrier();
    }
}
