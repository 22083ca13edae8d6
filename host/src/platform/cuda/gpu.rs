//! A GPU, and what the driver tells about it without a context.

use std::ffi::{CStr, c_char, c_int, c_uint};

use super::driver::*;
use crate::{Error, Result};

/// Arithmetic on bf16, cache policies and `redux` all came with Ampere.
const MIN_COMPUTE_MAJOR: i32 = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Gpu {
    driver: &'static Driver,
    pub(super) raw: CUdevice,
}

impl Gpu {
    /// The number of GPUs that this process sees.
    pub(crate) fn count() -> Result<usize> {
        let driver = Driver::get()?;
        // SAFETY: writes one integer.
        Ok(output(|out| unsafe { driver.cuDeviceGetCount(out) })? as usize)
    }

    pub(super) fn get(ordinal: usize) -> Result<Self> {
        let (driver, count) = (Driver::get()?, Self::count()?);
        if ordinal >= count {
            let reason = format!("there is no GPU {ordinal}: this process sees {count}");
            return Err(Error::UnsupportedDevice { reason });
        }
        // SAFETY: writes one handle.
        let raw = output(|out| unsafe { driver.cuDeviceGet(out, ordinal as c_int) })?;
        Ok(Self { driver, raw })
    }

    /// The GPU with this ordinal. Fails if it cannot run the kernels.
    pub(crate) fn supported(ordinal: usize) -> Result<Self> {
        let gpu = Self::get(ordinal)?;
        let (major, minor) = gpu.compute_capability()?;
        check_compute_capability(&format!("GPU {ordinal} ({})", gpu.name()?), major, minor)?;
        Ok(gpu)
    }

    pub(super) fn name(self) -> Result<String> {
        // SAFETY: writes at most `room` bytes.
        text(|start, room| unsafe { self.driver.cuDeviceGetName(start, room, self.raw) })
    }

    pub(super) fn pci_address(self) -> Result<String> {
        // SAFETY: writes at most `room` bytes.
        text(|start, room| unsafe { self.driver.cuDeviceGetPCIBusId(start, room, self.raw) })
    }

    pub(super) fn uuid(self) -> Result<[u8; 16]> {
        // SAFETY: writes one UUID.
        Ok(output(|out| unsafe { self.driver.cuDeviceGetUuid(out, self.raw) })?.bytes)
    }

    pub(super) fn attribute(self, which: c_uint) -> Result<i32> {
        // SAFETY: writes one integer.
        output(|out| unsafe { self.driver.cuDeviceGetAttribute(out, which, self.raw) })
    }

    pub(super) fn compute_capability(self) -> Result<(i32, i32)> {
        let major = self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok((major, self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?))
    }
}

/// Calls a function that writes a string, and leaves a NUL at the end of its buffer.
fn text(write: impl FnOnce(*mut c_char, c_int) -> Result<()>) -> Result<String> {
    let mut text = [0_u8; 256];
    write(text.as_mut_ptr().cast(), text.len() as c_int - 1)?;
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned())
}

fn check_compute_capability(gpu: &str, major: i32, minor: i32) -> Result<()> {
    if major < MIN_COMPUTE_MAJOR {
        let reason = format!(
            "{gpu} has compute capability {major}.{minor}; \
             allfuse needs {MIN_COMPUTE_MAJOR}.0 (Ampere) or newer"
        );
        return Err(Error::UnsupportedDevice { reason });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::check_compute_capability;

    #[test]
    fn a_gpu_older_than_ampere_is_refused_by_name() {
        let message = check_compute_capability("GPU 1 (Tesla T4)", 7, 5).unwrap_err().to_string();
        assert!(message.contains("GPU 1 (Tesla T4) has compute capability 7.5"), "{message}");
        assert!(message.contains("needs 8.0"), "{message}");
        assert!([8, 9, 12].iter().all(|&major| check_compute_capability("", major, 0).is_ok()));
    }
}
