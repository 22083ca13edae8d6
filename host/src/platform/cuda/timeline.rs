//! A rank's calls across streams and graphs, by events.
//!
//! When a graph is launched, the driver records each of its event nodes, and binds each of its
//! waits to that event's latest record. So events can track and order replays too.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::null;
use std::sync::Arc;

use super::capture::Capture;
use super::context::Context;
use super::driver::*;
use super::stream::{Owned, Stream, new_event};
use crate::platform::{Order, Shared, Timeline};
use crate::{RawStream, Result, threads};

type Event = Arc<Owned<CUevent_st>>;

pub(super) struct CudaTimeline {
    context: Arc<Context>,
    /// With [`Order::OfIssue`], the event that every call first waits for and then records.
    latest: Option<Event>,
    /// The id of the last eager call's stream. Unlike a handle, an id is never reused.
    last_stream: Option<u64>,
    graphs: Vec<Graph>,
    needed_by_replays: Shared,
}

/// A graph that holds calls of the rank. The nodes are of use only while it is being captured.
struct Graph {
    capture: u64,
    /// The graph and its executables hold clones, so the count tells whether any is alive.
    held: Arc<Held>,
    /// The node that records `held.event` after `last_call`. It is a side branch, so the next
    /// kernel keeps its programmatic dependency on the call.
    record: CUgraphNode,
    last_call: Vec<CUgraphNode>,
    last_stream: CUstream,
}

struct Held {
    event: Event,
    context: Arc<Context>,
    context_id: u64,
    _needed_by_replays: Shared,
}

impl Held {
    /// A graph can outlive its context: the caller's may be gone by now, and a primary one may have
    /// been reset. In those cases `held` is leaked, and its event ends with the context.
    fn release(held: ManuallyDrop<Self>) {
        if !held.context.is_borrowed() && held.context.id().is_ok_and(|id| id == held.context_id) {
            drop(ManuallyDrop::into_inner(held));
        }
    }
}

// SAFETY: the driver lets any thread use these handles.
unsafe impl Send for CudaTimeline {}

impl CudaTimeline {
    pub(super) fn new(
        context: &Arc<Context>,
        order: Order,
        needed_by_replays: Shared,
    ) -> Result<Self> {
        // A graph may be the first to wait for the event, and needs a record to bind that wait to.
        let first_record = || Stream::new(context)?.record(CU_EVENT_DISABLE_TIMING);
        let latest = (order == Order::OfIssue).then(first_record).transpose()?.map(Arc::new);
        let context = Arc::clone(context);
        Ok(Self { context, latest, last_stream: None, graphs: Vec::new(), needed_by_replays })
    }

    /// # Safety
    /// `stream` is a live stream of the current context.
    unsafe fn add_eager(
        &mut self,
        stream: CUstream,
        call: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (driver, Some(latest)) = (self.context.driver, &self.latest) else { return call() };
        // SAFETY: the caller's promise, and the event is live.
        unsafe {
            let id = output(|id| driver.cuStreamGetId(stream, id))?;
            if self.last_stream != Some(id) || !self.graphs.is_empty() {
                driver.cuStreamWaitEvent(stream, latest.raw, 0)?;
            }
            self.last_stream = Some(id);
            // Record even after a failure, since the call may have queued one of its kernels.
            call().and(driver.cuEventRecord(latest.raw, stream))
        }
    }

    /// # Safety
    /// As for `add_eager`, and `capture` is that stream's.
    unsafe fn add_captured(
        &mut self,
        stream: CUstream,
        capture: Capture,
        call: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let driver = self.context.driver;
        let index = match self.index_of(&capture) {
            Some(index) => index,
            // SAFETY: the caller's promise.
            None => unsafe { self.begin_graph(stream, &capture) }?,
        };
        let Graph { record, last_call, last_stream, .. } = &mut self.graphs[index];
        // SAFETY: the caller's promise. The nodes are of the graph that is being captured.
        unsafe {
            if std::mem::replace(last_stream, stream) != stream && self.latest.is_some() {
                let mut nodes = last_call.clone();
                nodes.retain(|node| !capture.frontier.contains(node));
                let (first, count) = (nodes.as_mut_ptr(), nodes.len());
                let flags = CU_STREAM_ADD_CAPTURE_DEPENDENCIES;
                driver.cuStreamUpdateCaptureDependencies(stream, first, null(), count, flags)?;
            }
            call()?;
            let this_call = Capture::of(driver, stream)?.map_or(Vec::new(), |now| now.frontier);
            for node in &std::mem::replace(last_call, this_call) {
                driver.cuGraphRemoveDependencies(capture.graph, node, record, null(), 1)?;
            }
            let precede_record =
                |node| driver.cuGraphAddDependencies(capture.graph, node, record, null(), 1);
            last_call.iter().map(std::ptr::from_ref).try_for_each(precede_record)
        }
    }

    /// Readies a graph for its first call of this rank, and returns its index.
    ///
    /// # Safety
    /// As for `add_captured`.
    unsafe fn begin_graph(&mut self, stream: CUstream, capture: &Capture) -> Result<usize> {
        self.forget_destroyed_graphs();
        let driver = self.context.driver;
        let own_event = || new_event(&self.context, CU_EVENT_DISABLE_TIMING).map(Arc::new);
        let event = self.latest.clone().map_or_else(own_event, Ok)?;
        let held = Arc::new(Held {
            event,
            context: Arc::clone(self.context.whole()),
            context_id: self.context.whole().id()?,
            _needed_by_replays: Arc::clone(&self.needed_by_replays),
        });
        // SAFETY: the caller's promise. The graph holds the event for as long as it can be launched.
        let record = unsafe {
            give_to_graph(driver, capture.graph, Arc::clone(&held))?;
            if self.latest.is_some() {
                driver.cuStreamWaitEvent(stream, held.event.raw, CU_EVENT_WAIT_EXTERNAL)?;
            }
            output(|node| {
                driver.cuGraphAddEventRecordNode(node, capture.graph, null(), 0, held.event.raw)
            })?
        };
        let (capture, last_call) = (capture.id, Vec::new());
        self.graphs.push(Graph { capture, held, record, last_call, last_stream: stream });
        Ok(self.graphs.len() - 1)
    }

    fn index_of(&self, capture: &Capture) -> Option<usize> {
        self.graphs.iter().position(|graph| graph.capture == capture.id)
    }

    /// This hides no running replay: the driver holds a graph's objects until its last has ended.
    fn forget_destroyed_graphs(&mut self) {
        self.graphs.retain(|graph| Arc::strong_count(&graph.held) > 1);
    }
}

impl Timeline for CudaTimeline {
    unsafe fn add(
        &mut self,
        stream: RawStream,
        call: &mut dyn FnMut(bool) -> Result<()>,
    ) -> Result<()> {
        let stream = stream.as_ptr().cast();
        // SAFETY: the caller's promise. The context gives a default stream its meaning.
        Arc::clone(&self.context).enter_to_launch(|driver| unsafe {
            match Capture::of(driver, stream)? {
                None => self.add_eager(stream, || call(false)),
                Some(capture) => self.add_captured(stream, capture, || call(true)),
            }
        })
    }

    unsafe fn capture_of(&self, stream: RawStream) -> Result<Option<u64>> {
        // SAFETY: the caller's promise.
        unsafe { self.context.capture_of(stream) }
    }

    fn has_graphs(&self) -> bool {
        self.graphs.iter().any(|graph| Arc::strong_count(&graph.held) > 1)
    }

    fn is_idle(&mut self) -> Result<bool> {
        self.forget_destroyed_graphs();
        let of_graphs = self.graphs.iter().map(|graph| &graph.held.event);
        self.context.enter(|driver| {
            self.latest.iter().chain(of_graphs).try_fold(true, |is_idle, event| {
                // SAFETY: the event is live.
                Ok(is_idle && has_ended(unsafe { driver.cuEventQuery(event.raw) })?)
            })
        })
    }
}

/// Has the graph, its clones and its executables keep `held` alive.
///
/// # Safety
/// `graph` is live.
unsafe fn give_to_graph(driver: &Driver, graph: CUgraph, held: Arc<Held>) -> Result<()> {
    unsafe extern "C" fn release(held: *mut c_void) {
        // SAFETY: the driver calls this once, with the pointer below.
        let last = Arc::into_inner(unsafe { Arc::from_raw(held.cast::<Held>()) });
        // This callback may not call the driver, so a thread does, or else `held` leaks.
        if let Some(held) = last.map(ManuallyDrop::new) {
            let _ = threads::spawn("release", move || Held::release(held));
        }
    }
    let (held, release) = (Arc::into_raw(held).cast_mut().cast(), release as CUhostFn);
    // SAFETY: the caller's promise. The object's one reference moves to the graph.
    unsafe {
        let flags = CU_USER_OBJECT_NO_DESTRUCTOR_SYNC;
        let object = output(|out| driver.cuUserObjectCreate(out, held, release, 1, flags))?;
        driver.cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE)
    }
}
