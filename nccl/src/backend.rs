//! What differs between a GPU and the emulator.

use allfuse::{Backend, ClientContext, CpuOptions, Device, DeviceAddress, RawStream};
use memmap2::MmapOptions;

use crate::error::{Error, Result};
use crate::settings;

/// The device that a client has chosen for a rank.
#[derive(Clone)]
pub(crate) enum ClientDevice {
    Gpu(ClientContext),
    /// The emulator's buffers are host memory. Its number is kept for `ncclCommCuDevice`.
    Emulator(i32),
}

/// Frees an allocation when it is dropped.
pub(crate) type Owner = Box<dyn Send + Sync>;

impl ClientDevice {
    /// The device that is current on this thread.
    pub(crate) fn current() -> Result<Self> {
        match settings::backend()? {
            Backend::Cpu => Ok(Self::Emulator(0)),
            // SAFETY: NCCL too demands that a context outlive its communicators and its memory.
            _ => Ok(Self::Gpu(unsafe { ClientContext::current() }?)),
        }
    }

    pub(crate) fn numbered(ordinal: i32) -> Result<Self> {
        match settings::backend()? {
            Backend::Cpu => Ok(Self::Emulator(ordinal)),
            _ => Ok(Self::Gpu(ClientContext::primary(ordinal as usize)?)),
        }
    }

    /// The CUDA runtime's number for the device.
    pub(crate) fn ordinal(&self) -> i32 {
        match self {
            Self::Gpu(gpu) => gpu.ordinal(),
            Self::Emulator(ordinal) => *ordinal,
        }
    }

    /// allfuse's device, for a new communicator.
    pub(crate) fn open(&self) -> Device {
        match self {
            Self::Gpu(gpu) => gpu.device().clone(),
            Self::Emulator(_) => Device::cpu(CpuOptions::new()),
        }
    }

    /// A number that no other context has, nor this one after `cudaDeviceReset`.
    pub(crate) fn context_id(&self) -> Result<u64> {
        if let Self::Gpu(gpu) = self { Ok(gpu.id()?) } else { Ok(0) }
    }

    /// Runs `work` with the device current on this thread.
    pub(crate) fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Self::Gpu(gpu) = self { gpu.enter(work)? } else { work() }
    }

    /// `bytes` must not be 0.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<(DeviceAddress, Owner)> {
        if let Self::Gpu(gpu) = self {
            return Ok(gpu.allocate(bytes)?);
        }
        let memory = MmapOptions::new().len(bytes).map_anon();
        let mut memory = memory.map_err(Error::system("allocating memory"))?;
        Ok((memory.as_mut_ptr().expose_provenance() as DeviceAddress, Box::new(memory)))
    }

    /// `None` for the emulator, which ignores the client's streams and returns once a call is done.
    pub(crate) fn streams(&self) -> Option<&dyn Streams> {
        if let Self::Gpu(gpu) = self { Some(gpu) } else { None }
    }
}

/// Operations on a client's streams.
///
/// # Safety
/// Each stream must be a live one of the device.
pub(crate) trait Streams {
    /// The id of the capture that `stream` is in, if any.
    unsafe fn capture(&self, stream: RawStream) -> Result<Option<u64>>;
    /// Makes `later` wait for all the work that `earlier` holds now.
    unsafe fn order(&self, earlier: RawStream, later: RawStream) -> Result<()>;
}

impl Streams for ClientContext {
    unsafe fn capture(&self, stream: RawStream) -> Result<Option<u64>> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.capture_of(stream) }?)
    }

    unsafe fn order(&self, earlier: RawStream, later: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { ClientContext::order(self, earlier, later) }?)
    }
}
