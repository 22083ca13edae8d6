//! The one way to wait for another rank, and its bound.

use super::fault;
use crate::context::Context;
use crate::hardware::Thread;

/// The abort word lies across the bus, so only a wait that is already long reads it.
const LONG_WAIT_NS: u64 = 1_000_000;

/// The whole warp: repeats `poll` until it succeeds. Returns false once the deadline has passed,
/// another block or rank has given up, or the host has aborted.
///
/// A lane may poll again after it has succeeded. If it left on its own, the assembler could not
/// count on the warp being whole, and all that follows would be slower.
pub(super) fn wait_until<T: Thread>(cx: Context<T>, mut poll: impl FnMut() -> bool) -> bool {
    let mut patience = Patience { cx, polls: 0, since_ns: u64::MAX };
    while cx.thread.spread(!poll()) {
        if cx.thread.spread(!patience.lasts()) {
            return false;
        }
    }
    true
}

/// One wait. It costs a counter until it has lasted long enough to be worth timing.
struct Patience<'a, T> {
    cx: Context<'a, T>,
    polls: u32,
    since_ns: u64,
}

impl<T: Thread> Patience<'_, T> {
    fn lasts(&mut self) -> bool {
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
