//! The context of a program that makes its own driver calls.

use std::sync::Arc;

use super::Device;
use crate::platform::cuda::{Context, Cuda};
use crate::{DeviceAddress, RawStream, Result};

/// A client's CUDA context.
///
/// Public only for this project's NCCL library. Any release may change it.
#[derive(Clone, Debug)]
pub struct ClientContext {
    context: Arc<Context>,
    device: Device,
}

impl ClientContext {
    /// The context that is current on this thread, or else the primary one of GPU 0.
    ///
    /// # Safety
    /// The current context must outlive the result and all that is made from it, unless it is a primary one.
    pub unsafe fn current() -> Result<Self> {
        // SAFETY: the caller's promise.
        Self::of(unsafe { Context::of_thread() }?)
    }

    /// The primary context of a GPU.
    pub fn primary(ordinal: usize) -> Result<Self> {
        Self::of(Context::primary(ordinal)?)
    }

    fn of(context: Arc<Context>) -> Result<Self> {
        Ok(Self { device: Device(Arc::new(Cuda::new(Arc::clone(&context))?)), context })
    }

    /// The context as a rank's device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The CUDA runtime's number for the GPU.
    pub fn ordinal(&self) -> i32 {
        self.context.ordinal()
    }

    /// A number that no other context has, nor this one after `cudaDeviceReset`.
    pub fn id(&self) -> Result<u64> {
        self.context.id()
    }

    /// Runs `work` with the context current, and leaves the thread's context as it was.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        self.context.while_current(work)
    }

    /// New device memory, and what frees it when it is dropped.
    pub fn allocate(&self, bytes: usize) -> Result<(DeviceAddress, Box<dyn Send + Sync>)> {
        let memory = self.device.0.allocate(bytes)?;
        Ok((memory.address(), Box::new(memory)))
    }

    /// The id of the capture that `stream` is in, if any.
    ///
    /// # Safety
    /// `stream` is a live stream of the context.
    pub unsafe fn capture_of(&self, stream: RawStream) -> Result<Option<u64>> {
        // SAFETY: the caller's promise.
        unsafe { self.context.capture_of(stream) }
    }

    /// Makes `later` wait for all the work that `earlier` holds now.
    ///
    /// # Safety
    /// Both are live streams of the context.
    pub unsafe fn order(&self, earlier: RawStream, later: RawStream) -> Result<()> {
        let mut signal = self.device.0.signal()?;
        // SAFETY: the caller's promise. A wait outlives its event.
        unsafe { signal.record(earlier).and_then(|()| signal.hold(later)) }
    }
}
