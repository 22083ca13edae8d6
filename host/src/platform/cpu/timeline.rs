//! Tracks and orders a rank's calls across streams and graphs, by numbering them as they are queued.

use std::fmt;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::stream::{Streams, Task};
use crate::platform::{Order, Shared, Timeline};
use crate::{RawStream, Result};

pub(super) struct CpuTimeline {
    streams: Streams,
    calls: Arc<Calls>,
}

/// Counts a rank's calls that have been queued, and those that have ended. Every graph that has
/// captured a call shares it.
pub(crate) struct Calls {
    order: Order,
    queued_and_ended: Mutex<(u64, u64)>,
    has_ended: Condvar,
    _needed_by_replays: Shared,
}

impl CpuTimeline {
    pub(super) fn new(streams: Streams, order: Order, needed_by_replays: Shared) -> Self {
        let (queued_and_ended, has_ended) = Default::default();
        let calls =
            Calls { order, queued_and_ended, has_ended, _needed_by_replays: needed_by_replays };
        Self { streams, calls: Arc::new(calls) }
    }
}

impl Timeline for CpuTimeline {
    unsafe fn add(
        &mut self,
        stream: RawStream,
        call: &mut dyn FnMut(bool) -> Result<()>,
    ) -> Result<()> {
        let stream = self.streams.find(stream)?;
        let is_captured = stream.is_capturing();
        if !is_captured && self.calls.order == Order::OfStreams {
            return call(false);
        }
        stream.submit(Task::QueueCall(Arc::clone(&self.calls)));
        let launched = call(is_captured);
        stream.submit(Task::EndCall(Arc::clone(&self.calls)));
        launched
    }

    fn is_idle(&mut self) -> Result<bool> {
        let (queued, ended) = *self.calls.queued_and_ended.lock();
        self.streams.check().map(|()| queued == ended)
    }
}

impl Calls {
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

impl fmt::Debug for Calls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Calls({:?})", self.queued_and_ended)
    }
}
