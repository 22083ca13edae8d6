//! Where a rank runs, and just enough of a runtime to use either back end without other bindings.

mod buffer;
mod client;
mod stream;

use std::sync::Arc;

pub use buffer::Buffer;
pub use client::ClientContext;
pub use stream::{Event, Graph, Stream};

use crate::Result;
use crate::platform::Platform;
use crate::platform::cpu::Cpu;
use crate::platform::cuda::{Context, Cuda};
pub use crate::platform::{Backend, CpuOptions, RawStream};

/// A CUDA context, or an emulated GPU. Clones refer to the same device.
///
/// No function of this crate changes which context is current on the calling thread. A device is
/// displayed as its name and its number of SMs.
#[derive(Clone, derive_more::Debug, derive_more::Display)]
#[debug("Device({self})")]
#[display("{}, {} SMs", _0.name(), _0.sm_count())]
pub struct Device(pub(crate) Arc<dyn Platform>);

impl Device {
    /// An emulated GPU.
    pub fn cpu(options: CpuOptions) -> Self {
        Self(Arc::new(Cpu::new(options)))
    }

    /// The primary context of a GPU, which cudarc, candle and the CUDA runtime also use.
    ///
    /// Without a GPU, a driver or one of the CUDA features, the error says which is missing.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Ok(Self(Arc::new(Cuda::new(Context::primary(ordinal)?)?)))
    }

    /// The CUDA context that is current on this thread. It must not be a green context.
    ///
    /// # Safety
    /// The context must outlive this device and everything made from it.
    pub unsafe fn current_cuda() -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(Self(Arc::new(Cuda::new(unsafe { Context::current() }?)?)))
    }

    /// One device for each of `world_size` ranks in this process.
    ///
    /// With enough GPUs each rank gets its own. Otherwise ranks share GPUs, each in a green context
    /// of at least 8 SMs: set `CUDA_DEVICE_MAX_CONNECTIONS=32` before the driver starts, or their
    /// streams may queue behind one another. The driver lets only one thread at a time use such a
    /// context, so keep each rank's streams and buffers with its thread.
    pub fn for_ranks(backend: Backend, world_size: usize) -> Result<Vec<Self>> {
        crate::config::check_world_size(world_size)?;
        match backend {
            Backend::Cpu => Ok((0..world_size).map(|_| Self::cpu(CpuOptions::new())).collect()),
            Backend::Cuda => {
                let platforms = Cuda::for_ranks(world_size)?.into_iter();
                Ok(platforms.map(|platform| Self(Arc::new(platform))).collect())
            }
        }
    }

    /// The kind of this device.
    pub fn backend(&self) -> Backend {
        self.0.backend()
    }

    /// A new stream, independent of all others.
    pub fn stream(&self) -> Result<Stream> {
        Ok(Stream { queue: self.0.create_queue()?, device: self.clone(), _owner: None })
    }

    /// Wraps a stream of another CUDA binding, for [`typed`](crate::typed) calls. Dropping the
    /// result does not destroy the stream.
    ///
    /// # Safety
    /// `raw` must be a stream of this device that outlives the result, its clones and its buffers.
    /// If it is CUDA's per-thread stream, all of them must stay on this thread.
    pub unsafe fn borrow_stream(&self, raw: RawStream) -> Result<Stream> {
        // SAFETY: the caller's promise.
        let queue = unsafe { self.0.borrow_queue(raw) }?;
        Ok(Stream { queue, device: self.clone(), _owner: None })
    }

    /// As [`borrow_stream`](Self::borrow_stream), where the result keeps the stream's `owner`, and
    /// so can be handed to safe code.
    ///
    /// # Safety
    /// `raw` must be a stream of this device for as long as `owner` lives. CUDA's per-thread stream
    /// orders a tensor's uses only within each thread, as it does in the binding.
    pub unsafe fn hold_stream(
        &self,
        raw: RawStream,
        owner: impl Send + Sync + 'static,
    ) -> Result<Stream> {
        // SAFETY: the caller's promise, and every clone of the result holds the owner.
        Ok(Stream { _owner: Some(Arc::new(owner)), ..unsafe { self.borrow_stream(raw) }? })
    }
}

/// A device equals only its clones.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}
