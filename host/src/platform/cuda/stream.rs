//! Streams, graphs and events.

use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::context::Context;
use super::driver::*;
use crate::deadline::poll_until;
use crate::platform::{Access, GraphExec, Lane, Queue, Signal, Timestamp, same_kind};
use crate::{DeviceAddress, RawStream, Result};

/// A driver handle that is destroyed on drop.
#[derive(Debug)]
pub(super) struct Owned<T> {
    pub raw: *mut T,
    destroy: Destroy<T>,
    context: Arc<Context>,
}

type Destroy<T> = unsafe fn(&Driver, *mut T) -> Result<()>;

// SAFETY: the driver lets any thread use these handles.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: the driver serialises calls on one event.
unsafe impl Sync for Owned<CUevent_st> {}

impl<T> Owned<T> {
    fn new(context: &Arc<Context>, raw: *mut T, destroy: Destroy<T>) -> Self {
        Self { raw, destroy, context: Arc::clone(context) }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours. The driver puts off the release until queued work is done.
        log_failure(self.context.enter(|driver| unsafe { (self.destroy)(driver, self.raw) }));
    }
}

pub(super) fn new_event(context: &Arc<Context>, flags: u32) -> Result<Owned<CUevent_st>> {
    // SAFETY: writes one handle.
    let event = context.query(|driver, out| unsafe { driver.cuEventCreate(out, flags) })?;
    Ok(Owned::new(context, event, Driver::cuEventDestroy))
}

pub(super) struct Stream(Owned<CUstream_st>);

// SAFETY: the driver serialises calls on one stream.
unsafe impl Sync for Stream {}

impl Stream {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self(Owned::new(context, context.create_stream()?, Driver::cuStreamDestroy)))
    }

    /// # Safety
    /// `raw` is a stream of this context that outlives the result.
    pub(super) unsafe fn borrow(context: &Arc<Context>, raw: RawStream) -> Self {
        Self(Owned::new(context, raw.as_ptr().cast(), |_, _| Ok(())))
    }

    /// A new event with these flags, recorded on this stream.
    pub(super) fn record(&self, flags: u32) -> Result<Owned<CUevent_st>> {
        let event = new_event(&self.0.context, flags)?;
        // SAFETY: the event and the stream are live.
        self.with(|driver, stream| unsafe { driver.cuEventRecord(event.raw, stream) })?;
        Ok(event)
    }

    fn with<T>(&self, work: impl FnOnce(&Driver, CUstream) -> Result<T>) -> Result<T> {
        self.0.context.enter(|driver| work(driver, self.0.raw))
    }
}

impl Queue for Stream {
    fn raw(&self) -> RawStream {
        RawStream::new(self.0.raw)
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.with(|driver, stream| unsafe { driver.cuStreamSynchronize(stream) })
    }

    fn synchronize_within(&self, limit: Duration) -> Result<bool> {
        // SAFETY: the stream is live.
        let is_idle =
            || self.with(|driver, stream| has_ended(unsafe { driver.cuStreamQuery(stream) }));
        poll_until(limit, is_idle)
    }

    unsafe fn write(&self, to: DeviceAddress, bytes: &[u8]) -> Result<()> {
        // Waiting first fails under capture, where the copy would outlive `bytes`. It also keeps
        // the copy from waiting inside the driver, which could hold up other threads' launches.
        self.synchronize()?;
        // SAFETY: the caller's promise; `bytes` outlives the copy.
        self.with(|driver, stream| unsafe {
            driver.cuMemcpyHtoDAsync(to, bytes.as_ptr().cast(), bytes.len(), stream)
        })?;
        self.synchronize()
    }

    unsafe fn read(&self, from: DeviceAddress, bytes: &mut [u8]) -> Result<()> {
        self.synchronize()?;
        // SAFETY: the caller's promise; `bytes` outlives the copy.
        self.with(|driver, stream| unsafe {
            driver.cuMemcpyDtoHAsync(bytes.as_mut_ptr().cast(), from, bytes.len(), stream)
        })?;
        self.synchronize()
    }

    unsafe fn fill(&self, to: DeviceAddress, word: u32, words: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.with(|driver, stream| unsafe { driver.cuMemsetD32Async(to, word, words, stream) })?;
        self.synchronize()
    }

    unsafe fn store_later(&self, to: DeviceAddress, word: u32) -> Result<()> {
        // SAFETY: the caller's promise.
        self.with(|driver, stream| unsafe { driver.cuMemsetD32Async(to, word, 1, stream) })
    }

    fn begin_capture(&self) -> Result<()> {
        // SAFETY: the stream is live. Relaxed, so that other ranks' threads may go on meanwhile.
        self.with(|driver, stream| unsafe {
            driver.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED)
        })
    }

    fn end_capture(&self) -> Result<Box<dyn GraphExec>> {
        let context = &self.0.context;
        // SAFETY: each handle is live, and owned as soon as it exists.
        self.with(|driver, stream| unsafe {
            let graph = output(|out| driver.cuStreamEndCapture(stream, out))?;
            let graph = Owned::new(context, graph, Driver::cuGraphDestroy);
            let executable = output(|out| driver.cuGraphInstantiateWithFlags(out, graph.raw, 0))?;
            let executable = Owned::new(context, executable, Driver::cuGraphExecDestroy);
            // Upload now, or the first launch would, while the peers' kernels are already waiting.
            driver.cuGraphUpload(executable.raw, stream)?;
            Ok(Box::new(executable) as _)
        })
    }

    fn record_event(&self) -> Result<Box<dyn Timestamp>> {
        Ok(Box::new(self.record(0)?))
    }
}

impl Lane for Stream {
    unsafe fn copy(&self, to: DeviceAddress, from: DeviceAddress, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        let copy = |driver: &Driver| unsafe { driver.cuMemcpyAsync(to, from, bytes, self.0.raw) };
        self.0.context.enter_to_launch(copy)
    }

    unsafe fn access(&self, accesses: &[Access]) -> Result<()> {
        let mut operations: ArrayVec<_, 255> = accesses.iter().copied().map(operation).collect();
        // SAFETY: the caller's promise. The driver copies the operations.
        self.0.context.enter_to_launch(|driver| unsafe {
            driver.cuStreamBatchMemOp(self.0.raw, accesses.len() as u32, operations.as_mut_ptr(), 0)
        })
    }
}

fn operation(access: Access) -> CUstreamBatchMemOpParams {
    let (wait, write) = (CU_STREAM_MEM_OP_WAIT_VALUE_64, CU_STREAM_MEM_OP_WRITE_VALUE_32);
    let (kind, address, value, flags) = match access {
        Access::Await(at, least) => (wait, at, least, CU_STREAM_WAIT_VALUE_GEQ),
        Access::Store(at, word) => (write, at, word, CU_STREAM_WRITE_VALUE_DEFAULT),
    };
    CUstreamBatchMemOpParams { pad: [kind.into(), address, value.into(), flags.into(), 0, 0] }
}

impl Signal for Owned<CUevent_st> {
    unsafe fn record(&mut self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise, and the event is live.
        self.context.enter_to_launch(|driver| unsafe {
            driver.cuEventRecord(self.raw, stream.as_ptr().cast())
        })
    }

    unsafe fn hold(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise, and the event is live.
        self.context.enter_to_launch(|driver| unsafe {
            driver.cuStreamWaitEvent(stream.as_ptr().cast(), self.raw, 0)
        })
    }
}

impl GraphExec for Owned<CUgraphExec_st> {
    unsafe fn launch(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context.enter_to_launch(|driver| unsafe {
            driver.cuGraphLaunch(self.raw, stream.as_ptr().cast())
        })
    }
}

impl Timestamp for Owned<CUevent_st> {
    fn since(&self, earlier: &dyn Timestamp) -> Result<Duration> {
        let earlier = same_kind::<Self>(earlier)?;
        // SAFETY: both events are live.
        let milliseconds = self.context.query(|driver, out| unsafe {
            driver.cuEventElapsedTime(out, earlier.raw, self.raw)
        })?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}
