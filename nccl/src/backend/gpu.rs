//! A GPU, in the client's own context.

use std::ptr::null_mut;

use allfuse::{CudaDriver, Device, DeviceAddress, RawStream};
use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUevent_flags, CUresult, CUstreamCaptureStatus,
};

use super::{Owner, Streams};
use crate::error::{Code, Error, Result};

/// Calls a function of the driver, and names it in the error.
macro_rules! driver {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), sys::$function($($argument),*))
    };
}

#[derive(Clone)]
pub(crate) struct Gpu {
    raw: CUcontext,
    pub(super) ordinal: CUdevice,
    /// Keeps `raw` alive if that is a primary context.
    pub(super) device: Device,
}

// SAFETY: the driver lets any thread use a context that is not green, and `Device` refuses those.
unsafe impl Send for Gpu {}
// SAFETY: as for `Send`.
unsafe impl Sync for Gpu {}

impl Gpu {
    /// The current context. Without one it is GPU 0, as in the CUDA runtime.
    pub(super) fn current() -> Result<Self> {
        // Probe first, because cudarc would panic without a driver.
        CudaDriver::probe()?;
        let (raw, mut ordinal) = (current_context()?, 0);
        if raw.is_null() {
            return Self::primary(0);
        }
        // SAFETY: writes one integer.
        unsafe { driver!(cuCtxGetDevice(&mut ordinal)) }?;
        let primary = Self::primary(ordinal)?;
        if primary.raw == raw {
            return Ok(primary);
        }
        // SAFETY: NCCL too demands that a context outlive its communicators and its memory.
        let device = unsafe { Device::current_cuda() }?;
        Ok(Self { raw, ordinal, device })
    }

    pub(super) fn primary(ordinal: CUdevice) -> Result<Self> {
        let (device, mut raw) = (Device::cuda(ordinal as usize)?, null_mut());
        // SAFETY: the GPU exists, and `device` still holds the context after the release.
        unsafe {
            driver!(cuDevicePrimaryCtxRetain(&mut raw, ordinal))?;
            driver!(cuDevicePrimaryCtxRelease_v2(ordinal))?;
        }
        Ok(Self { raw, ordinal, device })
    }

    /// Runs `work` in this context, which gives a default stream its meaning, and leaves the
    /// thread's context as it was.
    pub(super) fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if current_context()? == self.raw {
            return work();
        }
        // SAFETY: the context is live.
        unsafe { driver!(cuCtxPushCurrent_v2(self.raw)) }?;
        let outcome = work();
        // SAFETY: pops what was pushed above.
        unsafe { driver!(cuCtxPopCurrent_v2(&mut null_mut())) }.and(outcome)
    }

    pub(super) fn context_id(&self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the context is live, and the query writes one integer.
        unsafe { driver!(cuCtxGetId(self.raw, &mut id)) }.map(|()| id)
    }

    pub(super) fn allocate(&self, bytes: usize) -> Result<(DeviceAddress, Owner)> {
        let mut address = 0;
        // SAFETY: writes one address.
        self.enter(|| unsafe { driver!(cuMemAlloc_v2(&mut address, bytes)) })?;
        // SAFETY: frees what was allocated, once. If the driver refuses, the memory is only leaked.
        let free = move |gpu: Self| _ = gpu.enter(|| unsafe { driver!(cuMemFree_v2(address)) });
        Ok((address, Box::new(scopeguard::guard(self.clone(), free))))
    }
}

impl Streams for Gpu {
    unsafe fn capture(&self, stream: RawStream) -> Result<Option<u64>> {
        let none = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (stream, mut capture) = (stream.as_ptr().cast(), (none, 0));
        let (status, id) = (&raw mut capture.0, &raw mut capture.1);
        let (graph, nodes, edges, count) = (null_mut(), null_mut(), null_mut(), null_mut());
        // SAFETY: the caller's promise. The null outputs are optional.
        self.enter(|| unsafe {
            driver!(cuStreamGetCaptureInfo_v3(stream, status, id, graph, nodes, edges, count))
        })?;
        let (status, id) = capture;
        Ok((status != none).then_some(id))
    }

    unsafe fn order(&self, earlier: RawStream, later: RawStream) -> Result<()> {
        let (mut event, flags) = (null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the caller's promise. A wait outlives its event.
        self.enter(|| unsafe {
            driver!(cuEventCreate(&mut event, flags))?;
            let ordered = driver!(cuEventRecord(event, earlier.as_ptr().cast()))
                .and_then(|()| driver!(cuStreamWaitEvent(later.as_ptr().cast(), event, 0)));
            ordered.and(driver!(cuEventDestroy_v2(event)))
        })
    }
}

fn current_context() -> Result<CUcontext> {
    let mut context = null_mut();
    // SAFETY: writes one handle.
    unsafe { driver!(cuCtxGetCurrent(&mut context)) }.map(|()| context)
}

fn check(function: &str, result: CUresult) -> Result<()> {
    let failure = |error| Error::new(Code::UnhandledCudaError, format!("{function}: {error}"));
    result.result().map_err(failure)
}
