//! How long the host waits for another rank, or for its device.

use std::time::{Duration, Instant};

use crate::Result;

const SHORTEST_STEP: Duration = Duration::from_millis(1);
const LONGEST_STEP: Duration = Duration::from_millis(100);

/// A timeout that runs only while this process does. A job that is stopped as a whole, by Ctrl-Z
/// or a scheduler, has lost no rank, though the clock went on.
#[derive(Debug)]
pub(crate) struct Deadline {
    left: Duration,
    /// The most time that can be charged between two readings of the clock, however long the pause.
    step: Duration,
    last_look: Instant,
}

impl Deadline {
    pub(crate) fn after(timeout: Duration) -> Self {
        let step = (timeout / 8).clamp(SHORTEST_STEP, LONGEST_STEP);
        Self { left: timeout, step, last_look: Instant::now() }
    }

    /// How long to wait before calling this again, or `None` once the deadline has passed.
    pub(crate) fn next_wait(&mut self) -> Option<Duration> {
        self.look(Instant::now())
    }

    fn look(&mut self, now: Instant) -> Option<Duration> {
        let since = now - std::mem::replace(&mut self.last_look, now);
        self.left = self.left.saturating_sub(since.min(self.step));
        (!self.left.is_zero()).then(|| self.left.min(self.step))
    }
}

/// Polls `is_done` at growing intervals, for at most `limit`. Returns its last answer.
pub(crate) fn poll_until(
    limit: Duration,
    mut is_done: impl FnMut() -> Result<bool>,
) -> Result<bool> {
    let (mut deadline, mut pause) = (Deadline::after(limit), Duration::from_micros(10));
    while !is_done()? {
        let Some(wait) = deadline.next_wait() else { return Ok(false) };
        std::thread::sleep(pause.min(wait));
        pause = SHORTEST_STEP.min(2 * pause);
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time that a deadline lets a caller wait, after the process was paused.
    fn waited(timeout: Duration, pause: Duration) -> Duration {
        let mut deadline = Deadline::after(timeout);
        let (resumed, mut waited) = (deadline.last_look + pause, Duration::ZERO);
        while let Some(wait) = deadline.look(resumed + waited) {
            waited += wait;
        }
        waited
    }

    #[test]
    fn it_lasts_as_long_as_its_timeout() {
        for timeout in [0, 1, 7_000_000, 60_000_000_001].map(Duration::from_nanos) {
            assert_eq!(waited(timeout, Duration::ZERO), timeout);
        }
    }

    #[test]
    fn a_pause_counts_for_one_step() {
        let (hour, millis) = (Duration::from_secs(3600), Duration::from_millis);
        assert_eq!(waited(millis(60_000), hour), millis(59_900));
        assert_eq!(waited(millis(80), hour), millis(70));
    }
}
