//! The bound on every wait for another rank.

use super::fault;
use crate::context::Context;
use crate::hardware::Thread;

/// The abort word lies across the bus, so only a wait that is already long reads it.
const LONG_WAIT_NS: u64 = 1_000_000;

/// One wait. It costs a counter until it has lasted long enough to be worth timing.
pub(super) struct Patience<'a, T> {
    cx: Context<'a, T>,
    polls: u32,
    since_ns: u64,
}

impl<'a, T: Thread> Patience<'a, T> {
    const UNTIMED: u64 = u64::MAX;

    pub(super) fn new(cx: Context<'a, T>) -> Self {
        Self { cx, polls: 0, since_ns: Self::UNTIMED }
    }

    /// Call after each failed poll. False once the deadline has passed, another block or rank has
    /// given up, or the host has aborted.
    pub(super) fn lasts(&mut self) -> bool {
        let cx = self.cx;
        cx.thread.spin();
        self.polls = self.polls.wrapping_add(1);
        if !self.polls.is_multiple_of(T::POLLS_PER_CHECK) {
            return true;
        }
        let now_ns = cx.thread.now_ns();
        self.since_ns = self.since_ns.min(now_ns);
        let waited_ns = now_ns - self.since_ns;
        waited_ns < cx.args.group.timeout_ns
            && !fault::alarm_is_raised(cx)
            && !(waited_ns > LONG_WAIT_NS && fault::host_aborted(cx))
    }
}
