//! The numbers by which a rank's calls take turns on the CPU back end.

use parking_lot::{Condvar, Mutex};

use crate::platform::{Order, Shared};

/// Counts a rank's calls that have been queued, and those that have ended. Every graph that has
/// captured a call shares it.
#[derive(derive_more::Debug)]
#[debug("Calls({queued_and_ended:?})")]
pub(crate) struct Calls {
    pub order: Order,
    queued_and_ended: Mutex<(u64, u64)>,
    has_ended: Condvar,
    _needed_by_replays: Shared,
}

impl Calls {
    pub(super) fn new(order: Order, needed_by_replays: Shared) -> Self {
        let (queued_and_ended, has_ended) = Default::default();
        Self { order, queued_and_ended, has_ended, _needed_by_replays: needed_by_replays }
    }

    pub(super) fn have_all_ended(&self) -> bool {
        let (queued, ended) = *self.queued_and_ended.lock();
        queued == ended
    }

    /// Counts a call as queued, and returns how many were queued before it.
    pub(super) fn queue(&self) -> u64 {
        let (queued, _) = &mut *self.queued_and_ended.lock();
        std::mem::replace(queued, *queued + 1)
    }

    /// Waits until the `earlier` calls have ended, if the calls run in the order of issue.
    pub(super) fn begin(&self, earlier: u64) {
        if self.order == Order::OfIssue {
            self.has_ended
                .wait_while(&mut self.queued_and_ended.lock(), |&mut (_, ended)| ended < earlier);
        }
    }

    pub(super) fn end(&self) {
        self.queued_and_ended.lock().1 += 1;
        self.has_ended.notify_all();
    }
}
