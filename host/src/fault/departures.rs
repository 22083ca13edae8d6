//! Ends a wait for a peer that has left, long before its deadline.
//!
//! A peer that has left is no fault by itself: ranks end one after another.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Monitor;
use crate::setup::Lifelines;

/// How much longer a wait must last after its peer has left. The peer may have done its part just
/// before leaving, so the kernel's first report of the wait may be stale.
const GRACE: Duration = Duration::from_millis(100);

pub(super) struct Departures {
    lifelines: Lifelines,
    /// For each peer that has left: the shortest wait for it that has been reported since.
    first_waits: BTreeMap<usize, Duration>,
}

impl Departures {
    pub(super) fn new(lifelines: Lifelines) -> Self {
        Self { lifelines, first_waits: BTreeMap::new() }
    }

    pub(super) fn end_vain_waits(&mut self, monitor: &Monitor) {
        self.lifelines.answer();
        for (peer, waited) in monitor.waits().filter(|&(peer, _)| self.lifelines.has_left(peer)) {
            let first = self.first_waits.entry(peer).or_insert(waited);
            *first = waited.min(*first);
            if waited >= *first + GRACE {
                monitor.expire_for(peer);
            }
        }
    }
}
