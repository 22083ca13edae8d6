//! The driver's PTX compiler, called directly because `cust`'s wrapper cannot return its log.

use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut, without_provenance_mut};

use super::driver::*;
use crate::{Error, Result};

const LOG_BYTES: usize = 4096;

/// Compiles a kernel for the current context's GPU. `ptx` ends in a NUL.
pub(super) fn compile(driver: &Driver, kernel: &str, ptx: &str) -> Result<Vec<u8>> {
    let mut log = [0_u8; LOG_BYTES + 1];
    let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values: [*mut c_void; 2] = [log.as_mut_ptr().cast(), without_provenance_mut(LOG_BYTES)];
    // SAFETY: the options, their values and the log outlive the linker, which writes to the last
    // two. It only reads the PTX, and owns the machine code until it is destroyed.
    let compiled = unsafe {
        let linker =
            output(|out| driver.cuLinkCreate(2, options.as_mut_ptr(), values.as_mut_ptr(), out))?;
        let (text, len) = (ptx.as_ptr().cast_mut().cast(), ptx.len());
        let (mut cubin, mut bytes) = (null_mut(), 0);
        let compiled = driver
            .cuLinkAddData(linker, CU_JIT_INPUT_PTX, text, len, null(), 0, null_mut(), null_mut())
            .and_then(|()| driver.cuLinkComplete(linker, &mut cubin, &mut bytes))
            .map(|()| std::slice::from_raw_parts(cubin.cast::<u8>(), bytes).to_vec());
        log_failure(driver.cuLinkDestroy(linker));
        compiled
    };
    compiled.map_err(|error| explain(error, kernel, &log))
}

fn explain(error: Error, kernel: &str, log: &[u8]) -> Error {
    let Error::Driver { code, description, .. } = error else { return error };
    let log = CStr::from_bytes_until_nul(log).unwrap_or_default().to_string_lossy();
    let description = match log.trim() {
        "" => format!("{description} in {kernel}"),
        log => format!("{description} in {kernel}: {log}"),
    };
    Error::Driver { operation: "compiling the PTX", code, description }
}

#[cfg(all(test, any(feature = "cuda", feature = "cuda-dynamic")))]
mod tests {
    use super::super::Context;

    #[gpu_test::gpu_test]
    fn gpu_a_failed_compile_shows_the_drivers_log() {
        let ptx = ".version 8.0\n.target sm_90\n.address_size 64\n\
                   .visible .entry broken() { frobnicate; ret; }\n\0";
        let context = Context::primary(0).unwrap();
        let compiled = context.enter(|driver| super::compile(driver, "broken", ptx));
        let message = compiled.unwrap_err().to_string();
        assert!(message.contains("in broken: ") && message.contains("frobnicate"), "{message}");
    }
}
