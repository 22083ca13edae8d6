//! The driver's limit on a kernel's time, on a GPU that drives a display.
//!
//! The watchdog ends the whole context after about 5 to 7 s, so kernels must give up sooner.

use std::time::Duration;

use crate::platform::sharing::Identity;

const LONGEST_SAFE_WAIT: Duration = Duration::from_secs(2);

/// The ranks whose GPUs have a watchdog.
#[derive(Clone)]
pub(crate) struct Watchdogs(Vec<usize>);

impl Watchdogs {
    pub(super) fn of(ranks: &[Identity]) -> Self {
        Self((0..ranks.len()).filter(|&rank| ranks[rank].has_watchdog).collect())
    }

    /// Shortens `wait` so that it trips no rank's watchdog.
    pub(crate) fn cap(&self, wait: Duration) -> Duration {
        if self.0.is_empty() { wait } else { wait.min(LONGEST_SAFE_WAIT) }
    }

    /// A warning, if a wait of `timeout` would trip the watchdog of `rank`.
    pub(crate) fn warning(&self, rank: usize, timeout: Duration) -> Option<String> {
        (self.0.contains(&rank) && timeout > LONGEST_SAFE_WAIT).then(|| {
            format!(
                "the GPU of rank {rank} has a display watchdog, which would end its context before \
                 a timeout of {timeout:?}: keep `Config::timeout` and `Config::first_call_timeout` \
                 within {LONGEST_SAFE_WAIT:?}"
            )
        })
    }
}
