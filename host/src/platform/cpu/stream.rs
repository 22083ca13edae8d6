//! Streams, graphs and events: a host thread for each stream runs its tasks in order.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{copy_nonoverlapping, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use allfuse_emulator::{StackMapping, Stacks};
use parking_lot::{Mutex, RwLock};

use super::calls::Calls;
use super::executor::Launch;
use crate::deadline::Deadline;
use crate::platform::{GraphExec, Queue, Timestamp, same_kind};
use crate::{DeviceAddress, Error, RawStream, Result, threads};

#[derive(Clone, Debug)]
pub(crate) enum Task {
    Launch(Launch),
    Stacks(StackMapping),
    Timestamp(Arc<OnceLock<Instant>>),
    Store(DeviceAddress, u32),
    /// The start of a call. It becomes a `BeginCall` whenever it is queued to run, so that each replay
    /// of a graph gets a new number.
    QueueCall(Arc<Calls>),
    /// The number is how many of the rank's calls were queued before this one.
    BeginCall(Arc<Calls>, u64),
    EndCall(Arc<Calls>),
    /// Answers whether every kernel so far ran to its end.
    Report(Sender<Result<(), String>>),
}

/// The streams of one device.
#[derive(Clone, Debug, Default)]
pub(crate) struct Streams {
    members: Arc<Mutex<HashMap<RawStream, Member>>>,
    /// Why the first kernel to crash did so.
    crash: Arc<OnceLock<String>>,
    /// Each launch holds this for reading.
    pub(super) launching: Arc<RwLock<()>>,
}

/// A stream's entry. It stays until the last kernel has ended, so that `synchronize` also waits for
/// a stream that is being dropped.
#[derive(Debug)]
struct Member {
    stream: Weak<Stream>,
    tasks: Sender<Task>,
}

impl Streams {
    pub(crate) fn create(&self) -> Result<Arc<Stream>> {
        let (tasks, inbox) = channel();
        let crash = Arc::clone(&self.crash);
        threads::spawn("cpu", move || work(inbox, &crash))?;
        let (captured, siblings) = (Mutex::new(None), self.clone());
        let stacks = Mutex::new(0);
        let stream = Arc::new(Stream { tasks: tasks.clone(), captured, siblings, stacks });
        // Set-up's self-test must not fail for lack of stacks, or the peers would wait for this rank.
        stream.reserve_stacks(StackMapping::STACKS)?;
        self.members.lock().insert(stream.raw(), Member { stream: Arc::downgrade(&stream), tasks });
        Ok(stream)
    }

    pub(super) fn find(&self, raw: RawStream) -> Result<Arc<Stream>> {
        let stream = self.members.lock().get(&raw).and_then(|member| member.stream.upgrade());
        let reason = "the CPU back end takes only streams made by the same device";
        stream.ok_or(Error::StreamMisuse { reason })
    }

    /// Fails once a kernel has crashed, as every call in a GPU's context does.
    pub(super) fn check(&self) -> Result<()> {
        self.crash.get().map_or(Ok(()), |cause| Err(Error::Emulation { cause: cause.clone() }))
    }

    /// What CUDA's driver does for each kernel that it loads.
    pub(super) fn synchronize_and_block_launches(&self) -> Result<()> {
        let _blocked = self.launching.write();
        self.synchronize()
    }

    pub(super) fn synchronize(&self) -> Result<()> {
        let queues: Vec<_> =
            self.members.lock().values().map(|member| member.tasks.clone()).collect();
        queues.iter().map(drain).fold(Ok(()), Result::and)
    }
}

#[derive(Debug)]
pub(crate) struct Stream {
    tasks: Sender<Task>,
    captured: Mutex<Option<Vec<Task>>>,
    siblings: Streams,
    /// How many coroutine stacks the worker has been sent.
    stacks: Mutex<usize>,
}

impl Stream {
    /// Maps a launch's stacks on the caller's thread, so that a lack of memory refuses the launch. A
    /// failure on the worker would go unnoticed until the other ranks had reached their deadline.
    pub(super) fn reserve_stacks(&self, threads: usize) -> Result<()> {
        let mut stacks = self.stacks.lock();
        while *stacks < threads {
            let mapping = StackMapping::new().map_err(Error::system("mapping emulated threads"))?;
            self.tasks.send(Task::Stacks(mapping)).expect("the worker outlives its stream");
            *stacks += StackMapping::STACKS;
        }
        Ok(())
    }

    pub(super) fn submit(&self, task: Task) {
        let send = |task| self.tasks.send(task).expect("the worker outlives its stream");
        match (&mut *self.captured.lock(), task) {
            (Some(captured), task) => captured.push(task),
            (None, Task::QueueCall(calls)) => {
                send(Task::BeginCall(Arc::clone(&calls), calls.queue()))
            }
            (None, task) => send(task),
        }
    }

    pub(super) fn is_capturing(&self) -> bool {
        self.captured.lock().is_some()
    }

    /// Ends a capture, and returns what it holds.
    pub(crate) fn take_captured(&self) -> Vec<Task> {
        self.captured.lock().take().unwrap_or_default()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // Once the stream is gone, nobody could wait for its kernels before freeing their memory.
        let _ = drain(&self.tasks);
        self.siblings.members.lock().remove(&self.raw());
    }
}

fn drain(tasks: &Sender<Task>) -> Result<()> {
    drain_within(tasks, Duration::MAX).map(drop)
}

/// Returns whether the tasks so far have ended in time.
fn drain_within(tasks: &Sender<Task>, limit: Duration) -> Result<bool> {
    let (report, answer) = channel();
    tasks.send(Task::Report(report)).expect("the worker outlives its senders");
    let mut deadline = Deadline::after(limit);
    let outcome =
        std::iter::from_fn(|| deadline.next_wait()).find_map(|wait| answer.recv_timeout(wait).ok());
    outcome.transpose().map(|ended| ended.is_some()).map_err(|cause| Error::Emulation { cause })
}

/// As on a GPU, a crashed kernel fails everything after it.
fn work(inbox: Receiver<Task>, crash: &OnceLock<String>) {
    let stacks = Stacks::default();
    let mut outcome = Ok(());
    for task in inbox {
        match task {
            Task::Launch(launch) if outcome.is_ok() => {
                let run = catch_unwind(AssertUnwindSafe(|| launch.run(&stacks)));
                outcome = run.unwrap_or_else(|_| Err("a kernel panicked".into()));
                outcome.clone().unwrap_or_else(|cause| _ = crash.set(cause));
            }
            Task::Launch(_) => {}
            // SAFETY: `reserve_stacks` sends each mapping once, and no graph holds one.
            Task::Stacks(mapping) => unsafe { stacks.add(mapping) },
            Task::Timestamp(moment) => _ = moment.set(Instant::now()),
            Task::Store(to, word) => {
                // SAFETY: the promise of `store_later`. Relaxed: the order of tasks publishes it.
                unsafe { AtomicU32::from_ptr(pointer(to)) }.store(word, Ordering::Relaxed);
            }
            Task::QueueCall(_) => unreachable!("`submit` has replaced it"),
            Task::BeginCall(calls, earlier) => calls.begin(earlier),
            Task::EndCall(calls) => calls.end(),
            Task::Report(answer) => _ = answer.send(outcome.clone()),
        }
    }
}

impl Queue for Stream {
    fn raw(&self) -> RawStream {
        RawStream(std::ptr::from_ref(self).addr())
    }

    fn synchronize(&self) -> Result<()> {
        if self.is_capturing() {
            return Err(Error::StreamMisuse {
                reason: "a stream cannot be waited for in a capture",
            });
        }
        drain(&self.tasks)
    }

    fn synchronize_within(&self, limit: Duration) -> Result<bool> {
        drain_within(&self.tasks, limit)
    }

    unsafe fn write(&self, to: DeviceAddress, bytes: &[u8]) -> Result<()> {
        self.synchronize()?;
        // SAFETY: the caller's promise.
        unsafe { copy_nonoverlapping(bytes.as_ptr(), pointer(to), bytes.len()) };
        Ok(())
    }

    unsafe fn read(&self, from: DeviceAddress, bytes: &mut [u8]) -> Result<()> {
        self.synchronize()?;
        // SAFETY: the caller's promise.
        unsafe { copy_nonoverlapping(pointer(from), bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    unsafe fn fill(&self, to: DeviceAddress, word: u32, words: usize) -> Result<()> {
        self.synchronize()?;
        // SAFETY: the caller's promise.
        let memory = unsafe { std::slice::from_raw_parts_mut(pointer(to), words) };
        // Unlike `fill`, copying is quick even without optimisation.
        let source = [word; 1024];
        memory.chunks_mut(source.len()).for_each(|to| to.copy_from_slice(&source[..to.len()]));
        Ok(())
    }

    unsafe fn store_later(&self, to: DeviceAddress, word: u32) -> Result<()> {
        self.submit(Task::Store(to, word));
        Ok(())
    }

    fn begin_capture(&self) -> Result<()> {
        let mut captured = self.captured.lock();
        if captured.is_some() {
            return Err(Error::StreamMisuse { reason: "the stream is being captured already" });
        }
        *captured = Some(Vec::new());
        Ok(())
    }

    fn end_capture(&self) -> Result<Box<dyn GraphExec>> {
        Ok(Box::new(Graph { tasks: self.take_captured(), streams: self.siblings.clone() }))
    }

    fn record_event(&self) -> Result<Box<dyn Timestamp>> {
        let moment = Arc::default();
        self.submit(Task::Timestamp(Arc::clone(&moment)));
        Ok(Box::new(Event(moment)))
    }
}

fn pointer<T>(address: DeviceAddress) -> *mut T {
    with_exposed_provenance_mut(address as usize)
}

#[derive(Debug)]
struct Graph {
    tasks: Vec<Task>,
    streams: Streams,
}

impl GraphExec for Graph {
    unsafe fn launch(&self, stream: RawStream) -> Result<()> {
        let stream = self.streams.find(stream)?;
        for task in &self.tasks {
            if let Task::Launch(launch) = task {
                stream.reserve_stacks(launch.threads())?;
            }
        }
        self.tasks.iter().for_each(|task| stream.submit(task.clone()));
        Ok(())
    }
}

#[derive(Debug)]
struct Event(Arc<OnceLock<Instant>>);

impl Timestamp for Event {
    fn since(&self, earlier: &dyn Timestamp) -> Result<Duration> {
        let moments = self.0.get().zip(same_kind::<Self>(earlier)?.0.get());
        let reason = "the stream has not reached the event yet";
        let (later, earlier) = moments.ok_or(Error::StreamMisuse { reason })?;
        Ok(later.saturating_duration_since(*earlier))
    }
}
