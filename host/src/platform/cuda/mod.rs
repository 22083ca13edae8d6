//! The CUDA back end.

mod capture;
mod client;
mod context;
mod driver;
mod gpu;
mod kernel;
mod library;
mod linker;
mod module;
mod ptx;
mod sharing;
mod stream;
mod timeline;
mod topology;

use std::collections::BTreeMap;
use std::sync::Arc;

use allfuse_kernels::abi::Generation;
pub(crate) use context::Context;
pub(crate) use driver::version;
use driver::*;
pub(crate) use gpu::Gpu;
use parking_lot::Mutex;
use sharing::CudaSharing;

use super::sharing::{Held, Sharing};
use super::{
    Class, Entry, Kernel, Memory, Order, Platform, Pool, Queue, Shared, Signal, Tenancy, Timeline,
};
use crate::{Backend, DeviceAddress, Error, RawStream, Result};

/// A CUDA context as a rank's device.
pub(crate) struct Cuda {
    context: Arc<Context>,
    name: String,
    sm_count: u32,
    gpu_sm_count: u32,
    generation: Generation,
    kept: &'static Kept,
    /// Shared with the context's other devices, unless this is a green context with SMs of its own.
    tenancy: Arc<Tenancy>,
}

/// What all the devices of a context and of its green parts share. Only the context's end frees it,
/// since the driver frees nothing without waiting for every running kernel.
#[derive(Default)]
struct Kept {
    kernels: kernel::Kernels,
    pool: Pool,
    tenancy: Arc<Tenancy>,
}

impl Kept {
    fn of(context: &Arc<Context>) -> Result<&'static Self> {
        static BY_CONTEXT: Mutex<BTreeMap<u64, &Kept>> = Mutex::new(BTreeMap::new());
        let id = context.whole().id()?;
        Ok(BY_CONTEXT.lock().entry(id).or_insert_with(|| Box::leak(Box::default())))
    }
}

impl Cuda {
    /// Gives each GPU an equal run of consecutive ranks, and splits a GPU that gets several.
    pub(crate) fn for_ranks(world_size: usize) -> Result<Vec<Self>> {
        let gpus = Gpu::count()?;
        if gpus == 0 {
            return Err(Error::UnsupportedDevice { reason: "this process sees none".into() });
        }
        let per_gpu = world_size.div_ceil(gpus);
        let mut ranks = Vec::new();
        for ordinal in 0..world_size.div_ceil(per_gpu) {
            let gpu = Context::primary(ordinal)?;
            let contexts = if per_gpu == 1 { vec![gpu] } else { gpu.split(per_gpu)? };
            for context in contexts {
                ranks.push(Self::new(context)?);
            }
        }
        ranks.truncate(world_size);
        Ok(ranks)
    }

    pub(crate) fn new(context: Arc<Context>) -> Result<Self> {
        let name = context.gpu.name()?;
        let (major, minor) = context.gpu.compute_capability()?;
        let (sm_count, generation) = (context.sm_count()?, Generation((10 * major + minor) as u32));
        let gpu_sm_count = context.gpu.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32;
        let kept = Kept::of(&context)?;
        let tenancy = if context.is_share() { Arc::default() } else { Arc::clone(&kept.tenancy) };
        Ok(Self { name, sm_count, gpu_sm_count, generation, context, kept, tenancy })
    }
}

impl Platform for Cuda {
    fn backend(&self) -> Backend {
        Backend::Cuda
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn sm_count(&self) -> u32 {
        self.sm_count
    }

    fn gpu_sm_count(&self) -> u32 {
        self.gpu_sm_count
    }

    fn generation(&self) -> Generation {
        self.generation
    }

    fn has_own_sms(&self) -> bool {
        self.context.is_share()
    }

    fn l2_bytes(&self) -> Result<usize> {
        Ok(self.context.gpu.attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize)
    }

    fn sharing(&self) -> Arc<dyn Sharing> {
        Arc::new(CudaSharing { context: Arc::clone(&self.context) })
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        let context = Arc::clone(&self.context);
        // SAFETY: writes one address.
        let address = context.query(|driver, out| unsafe { driver.cuMemAlloc(out, bytes) })?;
        Ok(Box::new(Held::infallible(address, move || {
            // SAFETY: frees what was allocated, once.
            log_failure(context.enter(|driver| unsafe { driver.cuMemFree(address) }));
        })))
    }

    /// Allocates in the whole context, which outlives its parts. Only its end frees the memory.
    fn allocate_for_pool(&self, class: Class) -> Result<Box<dyn Memory>> {
        let flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: either call writes one address. With unified addressing a host pointer is valid
        // on the device too.
        let address = self.context.whole().enter(|driver| unsafe {
            match class {
                Class::Device(bytes) => output(|out| driver.cuMemAlloc(out, bytes)),
                Class::Host(bytes) => output(|out| driver.cuMemHostAlloc(out, bytes, flags))
                    .map(|pointer| pointer.expose_provenance() as DeviceAddress),
            }
        })?;
        Ok(Box::new(Held::new(address, || Ok(()))))
    }

    fn pool(&self) -> &Pool {
        &self.kept.pool
    }

    fn own_context(&self) -> Option<Shared> {
        (!self.context.is_borrowed()).then(|| Arc::clone(self.context.whole()) as _)
    }

    fn tenancy(&self) -> &Arc<Tenancy> {
        &self.tenancy
    }

    fn create_queue(&self) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(stream::Stream::new(&self.context)?))
    }

    unsafe fn borrow_queue(&self, raw: RawStream) -> Result<Arc<dyn Queue>> {
        // SAFETY: the caller's promise.
        Ok(Arc::new(unsafe { stream::Stream::borrow(&self.context, raw) }))
    }

    fn timeline(&self, order: Order, needed_by_replays: Shared) -> Result<Box<dyn Timeline>> {
        Ok(Box::new(timeline::CudaTimeline::new(&self.context, order, needed_by_replays)?))
    }

    fn signal(&self) -> Result<Box<dyn Signal>> {
        Ok(Box::new(stream::new_event(&self.context, CU_EVENT_DISABLE_TIMING)?))
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the call has no arguments.
        self.context.enter(|driver| unsafe { driver.cuCtxSynchronize() })
    }

    fn kernels_checksum(&self) -> u32 {
        *ptx::CHECKSUM
    }

    fn compile(&self, entries: &[Entry]) -> Result<()> {
        ptx::compile_all(&self.context, entries).map(drop)
    }

    fn waits_to_load(&self, entries: &[Entry]) -> bool {
        !self.kept.kernels.are_loaded(entries)
    }

    fn load(&self, entries: &[Entry]) -> Result<Vec<Box<dyn Kernel>>> {
        self.kept.kernels.load(&self.context, entries)
    }
}
