//! Streams, and the graphs and events made on them.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use super::Device;
use crate::Result;
use crate::platform::{GraphExec, Queue, RawStream, Timestamp};

/// A queue of work that a device runs in order. Clones refer to the same queue.
///
/// A collective finishes only when every rank has launched it. A thread that drives several ranks
/// must launch on all of them before it waits, copies or frees on any.
#[derive(Clone, derive_more::Debug)]
#[debug("Stream({:p} on {device})", self.raw().as_ptr())]
pub struct Stream {
    pub(crate) queue: Arc<dyn Queue>,
    pub(crate) device: Device,
    /// Keeps another binding's stream alive. Declared after `queue`, so as to outlive it.
    pub(super) _owner: Option<Arc<dyn Send + Sync>>,
}

impl Stream {
    /// The handle to launch on. It is valid while this stream lives.
    pub fn raw(&self) -> RawStream {
        self.queue.raw()
    }

    /// Waits for everything launched so far.
    ///
    /// A call that gave up on a peer still finishes: ask
    /// [`Communicator::status`](crate::Communicator::status) afterwards.
    pub fn synchronize(&self) -> Result<()> {
        self.queue.synchronize()
    }

    /// The same, for at most `limit`. Returns whether the work has ended.
    pub fn synchronize_within(&self, limit: Duration) -> Result<bool> {
        self.queue.synchronize_within(limit)
    }

    /// Records what `launches` puts on this stream as a graph, instead of running it.
    pub fn capture(&self, launches: impl FnOnce() -> Result<()>) -> Result<Graph> {
        self.queue.begin_capture()?;
        // A panic must not leave the stream capturing, or no later work on it would run.
        let launched = catch_unwind(AssertUnwindSafe(launches));
        let replay = self.queue.end_capture();
        launched.unwrap_or_else(|panic| resume_unwind(panic))?;
        Ok(Graph(replay?))
    }

    /// Records an event, which is reached when the stream's earlier work has ended.
    pub fn record(&self) -> Result<Event> {
        Ok(Event(self.queue.record_event()?))
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.device == other.device && self.raw() == other.raw()
    }
}

impl Eq for Stream {}

/// Captured launches that can be replayed.
#[derive(Debug)]
pub struct Graph(Box<dyn GraphExec>);

impl Graph {
    /// Queues the captured launches on a stream of the same device.
    ///
    /// # Safety
    /// As for launching each of them now: their communicator and tensors must still be alive.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.launch(stream.raw()) }
    }
}

/// A moment in a stream's work.
#[derive(Debug)]
pub struct Event(Box<dyn Timestamp>);

impl Event {
    /// The device's time since an earlier event. Synchronise the stream first.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        self.0.since(&*earlier.0)
    }
}
