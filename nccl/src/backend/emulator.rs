//! The emulator: buffers are host memory, the client's streams are ignored, and a call returns when
//! it is done.

use allfuse::{CpuOptions, Device, DeviceAddress};
use memmap2::{MmapOptions, MmapRaw};

use super::{Memory, Place, Streams};
use crate::error::{Error, Result};

pub(super) struct Emulator {
    /// Only to be told back.
    pub ordinal: i32,
}

impl Place for Emulator {
    fn ordinal(&self) -> i32 {
        self.ordinal
    }

    fn device(&self) -> Device {
        Device::cpu(CpuOptions::new())
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        let memory = MmapOptions::new().len(bytes).map_anon();
        Ok(Box::new(MmapRaw::from(memory.map_err(Error::system("allocating memory"))?)))
    }

    fn streams(&self) -> Option<&dyn Streams> {
        None
    }
}

impl Memory for MmapRaw {
    fn address(&self) -> DeviceAddress {
        self.as_mut_ptr().expose_provenance() as DeviceAddress
    }
}
