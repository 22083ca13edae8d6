//! Waiting for another rank. Every such wait goes through here, and so has a deadline.

use core::cell::Cell;

use super::{give_up, settings, stop};
use crate::abi::SENTINEL;
use crate::abi::epoch::HAS_RUN;
use crate::abi::layout::{host_page, private};
use crate::block::Context;
use crate::hardware::{Target, Thread, rarely};

/// A wait checks whether the host wants it to end only after lasting this long.
const LONG_WAIT_NS: u64 = 1_000_000;
/// The sleep between polls once a peer is clearly late, which leaves the cache and the bus to other
/// work. The late peer's call ends later by about this much.
const BACKOFF_NS: u32 = 1000;
/// In host memory every block's polls share the bus with launches, so a wide grid sleeps longer.
const BACKOFF_NS_PER_CLUSTER: u32 = 50;
/// How often a wait tells the host that it is still waiting: every 67 ms.
const REPORT_EVERY_NS: u64 = 1 << 26;
/// The clock is kept in ticks of 2^10 ns, which saves a register.
const TICK_LOG2: u32 = 10;
/// The time between two looks at the clock counts for at most the timeout divided by this. So a job
/// that was paused as a whole does not blame ranks that have had no chance to run.
const LARGEST_STEP: u64 = 4;

/// The whole warp: repeats `poll` until it succeeds. Returns false once the deadline has passed,
/// another block or rank has given up, or the host has aborted.
pub(super) fn wait_until<T: Thread>(cx: Context<T>, poll: impl FnMut() -> bool) -> bool {
    wait_and_report(cx, poll, |_| ())
}

/// Like [`wait_until`], with one peer to each lane, which may be past the last rank. A long wait
/// keeps telling the host which peers are late, so that it can warn or find that they have left.
pub(super) fn wait_for_peer<T: Thread>(
    cx: Context<T>,
    peer: u32,
    poll: impl FnMut() -> bool,
) -> bool {
    // Only the first block reports, for the whole call.
    wait_for_rank(cx, peer, || cx.is_first_block() & (peer < cx.world_size), poll)
}

/// Like [`wait_for_peer`], where `speaks` says whether this lane tells the host.
pub(super) fn wait_for_rank<T: Thread>(
    cx: Context<T>,
    peer: u32,
    speaks: impl Fn() -> bool,
    mut poll: impl FnMut() -> bool,
) -> bool {
    let report = |word| {
        let to = Target::when(speaks(), settings::on_host(cx, host_page::waiting_for(peer)));
        // SAFETY: that peer's word of the host's page. Relaxed: the word guards no other data.
        unsafe { cx.thread.store_word_relaxed_sys(to, word) };
    };
    let (has_come, mut was_reported) = (Cell::new(false), false);
    let poll = || {
        has_come.set(poll());
        has_come.get()
    };
    let has_ended_well = wait_and_report(cx, poll, |waited_ns| {
        report(if has_come.get() { SENTINEL } else { (waited_ns >> 20) as u32 });
        was_reported = true;
    });
    if was_reported {
        rarely();
        report(SENTINEL);
    }
    has_ended_well
}

/// Repeats `poll`. A long wait keeps telling `report` how many nanoseconds it has lasted.
///
/// A lane may poll again after it has succeeded. If lanes left the loop one by one, the assembler
/// could not assume a converged warp, and all the code that follows would be slower.
fn wait_and_report<T: Thread>(
    cx: Context<T>,
    mut poll: impl FnMut() -> bool,
    mut report: impl FnMut(u64),
) -> bool {
    let mut deadline = Deadline { polls: 0, checked_at: 0, left_ns: u64::MAX };
    let clusters = if cx.spreads_polled_words() { cx.args.tiling.clusters } else { 0 };
    let backoff_ns = BACKOFF_NS + clusters * BACKOFF_NS_PER_CLUSTER;
    while cx.thread.spread(!poll()) {
        cx.thread.spin();
        cx.thread.sleep_ns(deadline.polls >= T::POLLS_PER_CHECK, backoff_ns);
        deadline.polls = deadline.polls.wrapping_add(1);
        if deadline.polls.is_multiple_of(T::POLLS_PER_CHECK) {
            rarely();
            if cx.thread.spread(deadline.has_passed(cx, &mut report)) {
                return false;
            }
        }
    }
    true
}

/// The state of one wait. Only a counter runs until the wait is long enough to be worth timing.
struct Deadline {
    polls: u32,
    /// The time of the last look at the clock, in ticks.
    checked_at: u32,
    left_ns: u64,
}

impl Deadline {
    fn has_passed<T: Thread>(&mut self, cx: Context<T>, report: impl FnOnce(u64)) -> bool {
        let now = (cx.thread.now_ns() >> TICK_LOG2) as u32;
        let is_first = self.polls == T::POLLS_PER_CHECK;
        let ticks = if is_first { 0 } else { now.wrapping_sub(self.checked_at) };
        self.checked_at = now;

        let timeout_ns = timeout_ns(cx);
        let step_ns = (u64::from(ticks) << TICK_LOG2).min(timeout_ns / LARGEST_STEP + 1);
        // The timeout may shrink, when another block ends the first call.
        self.left_ns = self.left_ns.min(timeout_ns).saturating_sub(step_ns);
        let waited_ns = timeout_ns - self.left_ns;
        if waited_ns % REPORT_EVERY_NS < step_ns && waited_ns >= REPORT_EVERY_NS {
            report(waited_ns);
        }
        self.left_ns == 0
            || give_up::load_alarm(cx, true).is_raised()
            || (waited_ns > LONG_WAIT_NS && stop::is_relayed(cx, now >> (20 - TICK_LOG2)))
    }
}

/// The longest wait for a peer. Every call or group of calls has a block on channel 0, whose turn
/// word therefore says whether it is the first.
fn timeout_ns<T: Thread>(cx: Context<T>) -> u64 {
    let is_first = settings::word(cx, private::turn(0)) & HAS_RUN == 0;
    settings::double_word(
        cx,
        private::TIMEOUTS + if is_first { size_of::<u64>() as u32 } else { 0 },
    )
}
