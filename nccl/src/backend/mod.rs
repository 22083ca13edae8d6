//! What differs between a GPU and the emulator.

mod emulator;
mod gpu;

use std::sync::Arc;

use allfuse::{Backend, Device, DeviceAddress, RawStream};

use crate::error::Result;
use crate::settings;

/// Where a rank runs.
pub(crate) trait Place: Send + Sync {
    /// The CUDA runtime's number for it.
    fn ordinal(&self) -> i32;
    /// The device for a new communicator.
    fn device(&self) -> Device;
    /// `bytes` is not 0.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;
    /// `None` if it ignores the client's streams. A call then returns only when it is done.
    fn streams(&self) -> Option<&dyn Streams>;
}

/// An allocation, freed on drop.
pub(crate) trait Memory: Send + Sync {
    fn address(&self) -> DeviceAddress;
}

/// A client's streams.
///
/// # Safety
/// Each stream is a live one of the device.
pub(crate) trait Streams {
    /// The id of the capture that a stream is in.
    unsafe fn capture(&self, stream: RawStream) -> Result<Option<u64>>;
    /// Has `later` wait for all that `earlier` holds now.
    unsafe fn order(&self, earlier: RawStream, later: RawStream) -> Result<()>;
}

/// The device that is current on this thread.
pub(crate) fn current() -> Result<Arc<dyn Place>> {
    match settings::backend()? {
        Backend::Cpu => numbered(0),
        _ => Ok(Arc::new(gpu::Gpu::current()?)),
    }
}

pub(crate) fn numbered(ordinal: i32) -> Result<Arc<dyn Place>> {
    match settings::backend()? {
        Backend::Cpu => Ok(Arc::new(emulator::Emulator { ordinal })),
        _ => Ok(Arc::new(gpu::Gpu::primary(ordinal)?)),
    }
}
