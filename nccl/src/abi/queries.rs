//! NCCL's queries, which still answer after a fault.

use std::ffi::{CStr, c_char};

use super::{Out, guard};
use crate::error::Code;
use crate::handles::Handle;
use crate::log;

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

export! {
    fn ncclGetVersion(version: Out<i32>) {
        version.set("version", VERSION).map(drop)
    }

    fn ncclCommCount(comm: Handle, count: Out<i32>) {
        count.set("count", comm.get()?.world_size() as i32).map(drop)
    }

    fn ncclCommUserRank(comm: Handle, rank: Out<i32>) {
        rank.set("rank", comm.get()?.rank() as i32).map(drop)
    }

    fn ncclCommCuDevice(comm: Handle, device: Out<i32>) {
        device.set("device", comm.get()?.device.ordinal()).map(drop)
    }

    fn ncclCommGetAsyncError(comm: Handle, error: Out<Code>) {
        let comm = comm.lifetime()?;
        error.set("asyncError", guard("ncclCommGetAsyncError", || comm.status())).map(drop)
    }
}

export_twice!(ncclGetErrorString(code: u32) -> *const c_char {
    MEANINGS.get(code as usize).unwrap_or(&c"unknown result code").as_ptr()
});

export_twice!(ncclGetLastError(_comm: Handle) -> *const c_char { log::last_error() });
