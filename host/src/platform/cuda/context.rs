//! The CUDA context that a rank runs in: the caller's, a GPU's primary one, or a share of a GPU.

use std::ptr::null_mut;
use std::sync::Arc;

use bytemuck::Zeroable;

use super::driver::{self, *};
use super::gpu::Gpu;
use crate::{Error, Result};

/// A GPU splits in multiples of this many SMs without giving up clusters of eight blocks.
const SM_GRANULE: u32 = 8;
/// The first CUDA version whose driver creates streams in green contexts.
const SPLITS_SINCE: i32 = 12050;

/// A context on a GPU that can run the kernels.
#[derive(Debug)]
pub(crate) struct Context {
    pub(super) driver: &'static Driver,
    pub(super) gpu: Gpu,
    pub(super) raw: CUcontext,
    ownership: Ownership,
}

#[derive(Debug)]
enum Ownership {
    Borrowed,
    Primary,
    Green { green: CUgreenCtx, primary: Arc<Context> },
}

// SAFETY: a context handle may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: the driver serialises calls on one context. It does not promise that for a green one,
// which `Device::for_ranks` therefore tells users to keep to one thread at a time.
unsafe impl Sync for Context {}

impl Context {
    /// The primary context of a GPU.
    pub(crate) fn primary(ordinal: usize) -> Result<Arc<Self>> {
        let driver = Driver::get()?;
        let gpu = Gpu::supported(ordinal)?;
        // SAFETY: the device is valid, and `Drop` releases the context.
        let raw = output(|raw| unsafe { driver.cuDevicePrimaryCtxRetain(raw, gpu.raw) })?;
        Ok(Arc::new(Self { driver, gpu, raw, ownership: Ownership::Primary }))
    }

    /// The context that is current on this thread.
    ///
    /// # Safety
    /// The current context must outlive the result.
    pub(crate) unsafe fn current() -> Result<Arc<Self>> {
        let driver = Driver::get()?;
        // SAFETY: writes one handle.
        let raw = output(|raw| unsafe { driver.cuCtxGetCurrent(raw) })?;
        if raw.is_null() {
            let reason = "no CUDA context is current on this thread".into();
            return Err(Error::UnsupportedDevice { reason });
        }
        // SAFETY: writes one integer.
        let ordinal = output(|ordinal| unsafe { driver.cuCtxGetDevice(ordinal) })?;
        let gpu = Gpu::supported(ordinal as usize)?;
        let context = Self { driver, gpu, raw, ownership: Ownership::Borrowed };
        let all_sms = gpu.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        // Kernels compile on several threads, and a green context may be current on only one.
        if context.sm_count()? < all_sms as u32 {
            let reason =
                "the current context is a green one, with only some of its GPU's SMs".into();
            return Err(Error::UnsupportedDevice { reason });
        }
        Ok(Arc::new(context))
    }

    /// Splits the GPU into green contexts with equal, disjoint sets of SMs.
    ///
    /// Ranks wait for one another inside their kernels, so they must all be running. On plain
    /// streams one rank's queued blocks could fill the GPU and keep another's out.
    pub(crate) fn split(self: &Arc<Self>, shares: usize) -> Result<Vec<Arc<Self>>> {
        if driver::version()? < SPLITS_SINCE {
            let reason = "ranks can share a GPU only with a driver for CUDA 12.5 or newer".into();
            return Err(Error::UnsupportedDevice { reason });
        }
        let whole = self.sm_resource()?;
        let granules = whole.sm[0] / SM_GRANULE;
        // The hardware groups SMs unevenly, so try smaller shares until the driver grants one.
        for sms in (1..=granules / shares as u32).rev().map(|granules| granules * SM_GRANULE) {
            let mut parts = vec![CUdevResource::zeroed(); shares];
            let mut count = shares as u32;
            let (first, driver) = (parts.as_mut_ptr(), self.driver);
            // SAFETY: `parts` has room for `count` results.
            unsafe {
                driver.cuDevSmResourceSplitByCount(first, &mut count, &whole, null_mut(), 0, sms)
            }?;
            if count as usize == shares {
                return parts.iter_mut().map(|part| self.green(part)).collect();
            }
        }
        let reason = format!(
            "{shares} ranks cannot share a GPU of {} SMs: each needs a group of {SM_GRANULE}",
            whole.sm[0]
        );
        Err(Error::UnsupportedDevice { reason })
    }

    fn green(self: &Arc<Self>, sms: &mut CUdevResource) -> Result<Arc<Self>> {
        let Self { driver, gpu, .. } = **self;
        // SAFETY: `sms` came from splitting this device.
        let green = unsafe {
            let description = output(|out| driver.cuDevResourceGenerateDesc(out, sms, 1))?;
            let flags = CU_GREEN_CTX_DEFAULT_STREAM;
            output(|out| driver.cuGreenCtxCreate(out, description, gpu.raw, flags))?
        };
        let ownership = Ownership::Green { green, primary: Arc::clone(self) };
        let mut context = Self { driver, gpu, raw: null_mut(), ownership };
        // SAFETY: `green` is live.
        unsafe { driver.cuCtxFromGreenCtx(&mut context.raw, green) }?;
        Ok(Arc::new(context))
    }

    /// The primary context if this is a green one, or else this context. Unlike a green context,
    /// the result may be current on several threads.
    pub(super) fn whole(self: &Arc<Self>) -> &Arc<Self> {
        match &self.ownership {
            Ownership::Green { primary, .. } => primary,
            _ => self,
        }
    }

    /// Whether this is one of the parts that [`Self::split`] makes.
    pub(super) fn is_share(&self) -> bool {
        matches!(self.ownership, Ownership::Green { .. })
    }

    /// Whether the context is the caller's, who may destroy it once the device is gone.
    pub(super) fn is_borrowed(&self) -> bool {
        matches!(self.ownership, Ownership::Borrowed)
    }

    /// An id that is unique in the process. A primary context gets a new one when it is reset.
    pub(crate) fn id(&self) -> Result<u64> {
        // SAFETY: the context is live.
        output(|id| unsafe { self.driver.cuCtxGetId(self.raw, id) })
    }

    /// The number of SMs that this context may use.
    pub(super) fn sm_count(&self) -> Result<u32> {
        Ok(self.sm_resource()?.sm[0])
    }

    fn sm_resource(&self) -> Result<CUdevResource> {
        // SAFETY: the context is live.
        output(|out| unsafe {
            self.driver.cuCtxGetDevResource(self.raw, out, CU_DEV_RESOURCE_TYPE_SM)
        })
    }

    /// A new stream that does not synchronise with the default one. The caller destroys it.
    pub(super) fn create_stream(&self) -> Result<CUstream> {
        // SAFETY: the context is live and current.
        self.query(|driver, stream| unsafe {
            match self.ownership {
                Ownership::Green { green, .. } => {
                    driver.cuGreenCtxStreamCreate(stream, green, CU_STREAM_NON_BLOCKING, 0)
                }
                _ => driver.cuStreamCreate(stream, CU_STREAM_NON_BLOCKING),
            }
        })
    }

    /// Makes a driver call that writes one value, with this context current.
    pub(super) fn query<T: Zeroable>(
        &self,
        call: impl FnOnce(&Driver, *mut T) -> Result<()>,
    ) -> Result<T> {
        self.enter(|driver| output(|out| call(driver, out)))
    }

    /// Runs `work` with this context current, and leaves the thread's context as it was.
    ///
    /// By default the driver ends every thread's capture when one thread allocates or waits, in case
    /// the two are related. Ours never are, so `work` runs in the relaxed mode.
    pub(super) fn enter<T>(&self, work: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: swaps one integer with the thread's.
        let mut swap_mode = || unsafe { self.driver.cuThreadExchangeStreamCaptureMode(&mut mode) };
        swap_mode()?;
        let result = self.enter_to_launch(work);
        swap_mode().and(result)
    }

    /// As [`enter`](Self::enter), but keeps the capture mode. Every mode must allow `work`.
    pub(super) fn enter_to_launch<T>(&self, work: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        let driver = self.driver;
        // SAFETY: writes one handle.
        if output(|current| unsafe { driver.cuCtxGetCurrent(current) })? == self.raw {
            return work(driver);
        }
        // SAFETY: the context is live.
        unsafe { driver.cuCtxPushCurrent(self.raw) }?;
        let result = work(driver);
        // SAFETY: pops what was pushed above.
        output(|popped| unsafe { driver.cuCtxPopCurrent(popped) })?;
        result
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: gives back what the constructor took, after everything that held this context.
        driver::log_failure(unsafe {
            match self.ownership {
                Ownership::Borrowed => Ok(()),
                Ownership::Primary => self.driver.cuDevicePrimaryCtxRelease(self.gpu.raw),
                Ownership::Green { green, .. } => self.driver.cuGreenCtxDestroy(green),
            }
        });
    }
}
