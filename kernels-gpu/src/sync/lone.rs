//! A warp that waits for a peer by itself, with no channel and no control warp.

use super::deadline::wait_for_rank;
use super::give_up::{self, Progress};
use super::settings;
use crate::abi::fault::{Cause, Finding};
use crate::abi::layout::private;
use crate::block::Context;
use crate::hardware::{Thread, rarely};

/// All lanes of the warp take the same steps, and agree on whether it has given up.
pub(crate) struct LoneWarp<T> {
    pub cx: Context<T>,
    /// A broken warp touches no workspace and waits for no peer.
    is_broken: bool,
    /// Why the warp has given up, if it has.
    finding: Finding,
}

impl<T: Thread> LoneWarp<T> {
    /// Waits for the previous kernel. The warp is broken if the rank has given up or has no workspace.
    pub(crate) fn start(cx: Context<T>) -> Self {
        cx.thread.wait_for_previous_grid();
        let is_closed = give_up::has_given_up(cx) | (settings::word(cx, private::UNMAPPED) != 0);
        Self { cx, is_broken: cx.thread.ballot(is_closed) != 0, finding: Finding::of(Cause::Alarm) }
    }

    /// The warp's index in the grid.
    pub(crate) fn index(&self) -> u32 {
        self.cx.channel * (self.cx.data_warps() + 1) + self.cx.warp
    }

    pub(crate) fn is_broken(&self) -> bool {
        self.is_broken
    }

    /// Repeats `poll` until it succeeds on every lane. Gives up with `finding` if the wait is in vain.
    pub(crate) fn wait(&mut self, finding: Finding, poll: impl FnMut() -> bool) {
        let cx = self.cx;
        if !self.is_broken {
            let has_come = wait_for_rank(cx, finding.peer, || cx.lane == 0, poll);
            if cx.thread.ballot(!has_come) != 0 {
                self.give_up(finding);
            }
        }
    }

    /// The warp then runs to its end at once, where it stops the others.
    pub(crate) fn give_up(&mut self, finding: Finding) {
        rarely();
        (self.is_broken, self.finding) = (true, finding);
    }

    /// If the warp has given up: stops every rank, and tells the host.
    pub(crate) fn finish(self) {
        if self.is_broken && self.cx.lane == 0 {
            rarely();
            let progress = give_up::raise_alarm(self.cx, self.finding);
            if self.index() == 0 {
                give_up::count_lost_call(self.cx);
            }
            if progress == Progress::Reporting {
                give_up::report(self.cx);
            }
        }
    }
}
