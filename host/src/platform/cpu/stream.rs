//! Streams, graphs and events: a host thread for each stream runs its tasks in order.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::copy_nonoverlapping;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use allfuse_emulator::{StackMapping, Stacks};
use parking_lot::{Mutex, RwLock};

use super::calls::Calls;
use super::executor::Launch;
use super::lane::{self, pointer};
use crate::deadline::Deadline;
use crate::platform::{Access, GraphExec, Lane, Queue, Timestamp, same_kind};
use crate::{DeviceAddress, Error, RawStream, Result, threads};

#[derive(Clone, Debug)]
pub(crate) enum Task {
    Launch(Launch),
    Stacks(StackMapping),
    Timestamp(Arc<OnceLock<Instant>>),
    Access(Access),
    Copy {
        to: DeviceAddress,
        from: DeviceAddress,
        bytes: usize,
    },
    /// The record of an event and a wait for it. They become a `Timestamp` and a `Wait` whenever they
    /// are queued to run, so that each replay of a graph has a record of its own.
    QueueRecord(Arc<Mark>),
    QueueWait(Arc<Mark>),
    Wait(Arc<OnceLock<Instant>>),
    /// The start of a call. It becomes a `BeginCall` whenever it is queued to run, so that each replay
    /// of a graph gets a new number.
    QueueCall(Arc<Calls>),
    /// The number is how many of the rank's calls were queued before this one.
    BeginCall(Arc<Calls>, u64),
    EndCall(Arc<Calls>),
    /// Answers whether every kernel so far ran to its end.
    Report(Sender<Result<(), String>>),
}

/// The moment at which a stream last reached an event's record, or will.
pub(crate) type Mark = Mutex<Arc<OnceLock<Instant>>>;

/// The tasks that are being captured, each after its stream if that is not the capture's first.
/// `None` once the capture has ended.
pub(super) type Capture = Mutex<Option<Vec<(Option<Arc<Stream>>, Task)>>>;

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
        let ((capture, stacks), siblings) = (Default::default(), self.clone());
        let stream = Arc::new(Stream { tasks: tasks.clone(), capture, siblings, stacks });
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
    /// The latest capture that the stream was part of, and the stream itself if it only joined that.
    capture: Mutex<(Arc<Capture>, Weak<Stream>)>,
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
        let (capture, joiner) = self.capture.lock().clone();
        if let Some(captured) = &mut *capture.lock() {
            return captured.push((joiner.upgrade(), task));
        }
        let task = match task {
            Task::QueueCall(calls) => Task::BeginCall(Arc::clone(&calls), calls.queue()),
            Task::QueueRecord(mark) => {
                *mark.lock() = Arc::default();
                Task::Timestamp(Arc::clone(&mark.lock()))
            }
            Task::QueueWait(mark) => Task::Wait(Arc::clone(&mark.lock())),
            task => task,
        };
        self.tasks.send(task).expect("the worker outlives its stream");
    }

    /// The capture that the stream is part of now.
    pub(super) fn capture(&self) -> Option<Arc<Capture>> {
        Some(Arc::clone(&self.capture.lock().0)).filter(|capture| capture.lock().is_some())
    }

    pub(super) fn is_capturing(&self) -> bool {
        self.capture().is_some()
    }

    /// Makes the stream part of another's capture, unless it is capturing already.
    pub(super) fn join(self: &Arc<Self>, capture: &Arc<Capture>) {
        if !self.is_capturing() {
            *self.capture.lock() = (Arc::clone(capture), Arc::downgrade(self));
        }
    }

    /// Ends a capture, and returns what it holds.
    pub(crate) fn take_captured(&self) -> Vec<(Option<Arc<Stream>>, Task)> {
        self.capture.lock().0.lock().take().unwrap_or_default()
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
            // SAFETY: the promise of whoever queued it.
            Task::Access(access) => unsafe { lane::access(access) },
            // SAFETY: as above.
            Task::Copy { to, from, bytes } => unsafe { lane::copy(to, from, bytes) },
            Task::Wait(moment) => _ = moment.wait(),
            Task::QueueCall(_) | Task::QueueRecord(_) | Task::QueueWait(_) => {
                unreachable!("`submit` has replaced it")
            }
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
        self.submit(Task::Access(Access::Store(to, word)));
        Ok(())
    }

    fn begin_capture(&self) -> Result<()> {
        if self.is_capturing() {
            return Err(Error::StreamMisuse { reason: "the stream is being captured already" });
        }
        *self.capture.lock() = (Arc::new(Mutex::new(Some(Vec::new()))), Weak::new());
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

impl Lane for Stream {
    unsafe fn copy(&self, to: DeviceAddress, from: DeviceAddress, bytes: usize) -> Result<()> {
        self.submit(Task::Copy { to, from, bytes });
        Ok(())
    }

    unsafe fn access(&self, accesses: &[Access]) -> Result<()> {
        accesses.iter().for_each(|&access| self.submit(Task::Access(access)));
        Ok(())
    }
}

#[derive(Debug)]
struct Graph {
    tasks: Vec<(Option<Arc<Stream>>, Task)>,
    streams: Streams,
}

impl GraphExec for Graph {
    unsafe fn launch(&self, stream: RawStream) -> Result<()> {
        let stream = self.streams.find(stream)?;
        for (_, task) in &self.tasks {
            if let Task::Launch(launch) = task {
                stream.reserve_stacks(launch.threads())?;
            }
        }
        for (joiner, task) in &self.tasks {
            joiner.as_ref().unwrap_or(&stream).submit(task.clone());
        }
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
