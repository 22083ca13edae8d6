//! What a library that runs inside another program needs of that program's context and streams.

use std::sync::Arc;

use super::capture::Capture;
use super::context::Context;
use super::driver::*;
use crate::{RawStream, Result};

impl Context {
    /// The context that is current on this thread. Without one it is GPU 0's, as in the CUDA runtime.
    ///
    /// # Safety
    /// The current context must outlive the result, unless it is a primary one.
    pub(crate) unsafe fn of_thread() -> Result<Arc<Self>> {
        let driver = Driver::get()?;
        // SAFETY: writes one handle.
        let raw = output(|raw| unsafe { driver.cuCtxGetCurrent(raw) })?;
        if raw.is_null() {
            return Self::primary(0);
        }
        // SAFETY: writes one integer.
        let ordinal = output(|ordinal| unsafe { driver.cuCtxGetDevice(ordinal) })?;
        // A primary context that has been reset answers no other question until it is retained.
        let primary = Self::primary(ordinal as usize)?;
        // SAFETY: the caller's promise.
        if primary.raw == raw { Ok(primary) } else { unsafe { Self::current() } }
    }

    /// The CUDA runtime's number for the GPU.
    pub(crate) fn ordinal(&self) -> i32 {
        self.gpu.raw
    }

    /// Runs `work` with this context current, and leaves the thread's context as it was.
    pub(crate) fn while_current<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        self.enter_to_launch(|_| Ok(work()))
    }

    /// The id of the capture that `stream` is in, if any.
    ///
    /// # Safety
    /// `stream` is a live stream of this context.
    pub(crate) unsafe fn capture_of(&self, stream: RawStream) -> Result<Option<u64>> {
        // SAFETY: the caller's promise.
        let capture = |driver: &Driver| unsafe { Capture::of(driver, stream.as_ptr().cast()) };
        Ok(self.enter_to_launch(capture)?.map(|capture| capture.id))
    }
}
