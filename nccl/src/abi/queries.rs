//! NCCL's queries, which still answer after a fault.

use std::ffi::{CStr, c_char};

use super::config::MAGIC;
use super::{Out, guard};
use crate::error::{Code, Error};
use crate::handles::Handle;
use crate::log;
use crate::nvidia::{self, call};

/// The NCCL release whose header this library follows, 2.32.7.
const VERSION: i32 = 23207;

/// What each `ncclResult_t` means, by its value.
const MEANINGS: [&CStr; 9] = [
    c"no error",
    c"unhandled CUDA error (ncclGetLastError has allfuse's reason)",
    c"unhandled system error (ncclGetLastError has allfuse's reason)",
    c"internal error (ncclGetLastError has allfuse's reason)",
    c"invalid argument (ncclGetLastError has allfuse's reason)",
    c"invalid usage (ncclGetLastError has allfuse's reason)",
    c"a remote rank is missing or has given up (ncclGetLastError has allfuse's reason)",
    c"operation in progress",
    c"timeout",
];

/// The start of `ncclCommProperties_t`. All later fields are capabilities of the device API, for which
/// zero means none.
#[repr(C)]
struct Properties {
    size: usize,
    magic: u32,
    version: u32,
    rank: i32,
    ranks: i32,
    /// The GPU's number in CUDA, and in NVML.
    devices: [i32; 2],
}

export! {
    fn ncclGetVersion(version: Out<i32>) {
        version.set("version", VERSION).map(drop)
    }

    fn ncclCommCount(comm: Handle, count: Out<i32>) [comm] {
        count.set("count", comm.get()?.world_size() as i32).map(drop)
    }

    fn ncclCommUserRank(comm: Handle, rank: Out<i32>) [comm] {
        rank.set("rank", comm.get()?.rank() as i32).map(drop)
    }

    fn ncclCommCuDevice(comm: Handle, device: Out<i32>) [comm] {
        device.set("device", comm.get()?.device.ordinal()).map(drop)
    }

    fn ncclCommGetAsyncError(comm: Handle, error: Out<Code>) [comm] {
        let (lifetime, mut theirs) = (comm.lifetime()?, 0);
        let status = || {
            lifetime.status()?;
            let Some(nvidia) = nvidia::loaded() else { return Ok(()) };
            // SAFETY: the handle is one of that library's too, and the query writes one integer.
            unsafe { call!(nvidia, ncclCommGetAsyncError(comm, &raw mut theirs)) }?;
            nvidia::check("communicator", theirs)
        };
        error.set("asyncError", guard("ncclCommGetAsyncError", status)).map(drop)
    }

    fn ncclCommQueryProperties(comm: Handle, properties: *mut Properties) [Handle::NULL] {
        let comm = comm.get()?;
        // SAFETY: the caller's promise. Every version has these fields.
        let Some(known) = unsafe { properties.as_mut() }.filter(|it| it.magic == MAGIC) else {
            return Err(Error::usage("`props` was not made by NCCL_COMM_PROPERTIES_INITIALIZER"));
        };
        (known.rank, known.ranks) = (comm.rank() as i32, comm.world_size() as i32);
        known.devices = [comm.device.ordinal(); 2];
        let capabilities = known.size.saturating_sub(size_of::<Properties>());
        // SAFETY: the struct's `size` says that it has those bytes.
        unsafe { properties.add(1).cast::<u8>().write_bytes(0, capabilities) };
        Ok(())
    }
}

export_twice!(ncclGetErrorString(code: u32) -> *const c_char {
    MEANINGS.get(code as usize).unwrap_or(&c"unknown result code").as_ptr()
});

export_twice!(ncclGetLastError(comm: Handle) -> *const c_char {
    type GetLastError = unsafe extern "C" fn(Handle) -> *const c_char;
    let nvidia = nvidia::loaded().filter(|_| !log::has_error());
    // SAFETY: NVIDIA's function has that signature, and ignores the handle.
    unsafe {
        let theirs = nvidia.and_then(|nvidia| nvidia.function::<GetLastError>("ncclGetLastError").ok());
        theirs.map_or_else(log::last_error, |theirs| theirs(comm))
    }
});
