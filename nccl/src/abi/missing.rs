//! The functions that allfuse lacks. They go to NVIDIA's NCCL if that is loaded, and else fail. Without
//! these exports, some clients would not load.
//!
//! None takes a float, or more than [`Words`]. In Linux's C ABIs a function may then take more words than
//! its caller gave, and pass them all on.

use std::ffi::c_void;

use super::guard;
use crate::error::{Code, Error, Result};
use crate::handles::Handle;
use crate::nvidia::{self, call};
use crate::{group, log};

/// The signature that stands for any of these functions.
type Words<R> = unsafe extern "C" fn(
    usize,
    usize,
    usize,
    usize,
    usize,
    usize,
    usize,
    usize,
    usize,
    usize,
    usize,
    usize,
) -> R;

/// `$refuse` makes the failure, and `$value` what a function returns after it.
macro_rules! missing {
    ($($refuse:ident $what:literal -> $result:ty = $value:expr => $($name:ident)*;)*) => {$($(
        export_twice!($name(
            a: usize, b: usize, c: usize, d: usize, e: usize, f: usize,
            g: usize, h: usize, i: usize, j: usize, k: usize, l: usize
        ) -> $result {
            // SAFETY: the signature holds all of that function's arguments.
            match nvidia::loaded().map(|nvidia| unsafe { nvidia.function::<Words<$result>>(stringify!($name)) }) {
                Some(Ok(theirs)) => {
                    log::forget_error();
                    // SAFETY: the caller's promise.
                    unsafe { theirs(a, b, c, d, e, f, g, h, i, j, k, l) }
                }
                _ => {
                    guard(stringify!($name), || $refuse($what));
                    $value
                }
            }
        });
    )*)*};
}

const REFUSED: i32 = Code::InvalidUsage as i32;
const SHRINK_ABORT: i32 = 1;

missing! {
    refuse "one-sided messages" -> i32 = REFUSED => ncclPutSignal ncclSignal ncclWaitSignal;
    refuse "way to grow a communicator" -> i32 = REFUSED => ncclCommGrow ncclCommGetUniqueId;
    refuse "network sockets to encrypt" -> i32 = REFUSED => ncclSetEncryption;
    decline "NCCL parameters" -> i32 = REFUSED =>
        ncclParamBind ncclParamGet ncclParamGetStr ncclParamGetParameter
        ncclParamGetAllParameterKeys ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64
        ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64;
    decline "NCCL parameters" -> () = () => ncclParamDumpAll;
    decline "NCCL log to reset" -> () = () => ncclResetDebugInit ncclResetDebugInitInternal;
    // These are of `nccl_device.h`. PyTorch and nccl-tests link against some.
    refuse "device API" -> i32 = REFUSED =>
        ncclDevCommCreate ncclDevCommDestroy ncclGinBarrierCreateRequirement
        ncclGinInboxA2ACreateRequirement ncclGinOutboxCreateRequirement ncclLLA2ACreateRequirement
        ncclLsaBarrierCreateRequirement;
    decline "device API" -> i32 = REFUSED =>
        ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetMultimemDevicePointer
        ncclGetPeerDevicePointer ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo
        ncclGetPeerDeviceLeInfo;
    decline "device API" -> i32 = -1 => ncclLLA2ACalcSlots ncclTeamRankToLsa ncclTeamRankToWorld;
    decline "device API" -> Team = Team([0; 3]) =>
        ncclTeamWorld ncclTeamLsa ncclTeamRail ncclTeamCft ncclTeamCftMultimem;
}

export! {
    // It ends a group, so ours must end with NVIDIA's.
    fn ncclGroupSimulateEnd(info: *mut c_void) {
        let Some(nvidia) = nvidia::loaded() else { return refuse("simulation of groups") };
        group::discard();
        // SAFETY: the caller's promise.
        unsafe { call!(nvidia, ncclGroupSimulateEnd(info)) }
    }

    fn ncclCommRevoke(comm: Handle, flags: i32) {
        let Some(nvidia) = nvidia::loaded() else { return refuse("way to revoke a communicator") };
        retire(comm);
        // SAFETY: the caller's promise.
        unsafe { call!(nvidia, ncclCommRevoke(comm, flags)) }
    }

    fn ncclCommShrink(
        comm: Handle, excluded: *mut i32, count: i32, child: *mut Handle, config: *mut c_void, flags: i32,
    ) {
        let Some(nvidia) = nvidia::loaded() else { return refuse("way to shrink a communicator") };
        if flags & SHRINK_ABORT != 0 {
            retire(comm);
        }
        // SAFETY: the caller's promise.
        unsafe { call!(nvidia, ncclCommShrink(comm, excluded, count, child, config, flags)) }
    }
}

/// Ends the waits of allfuse's calls, and leaves the communicator to NVIDIA's NCCL from now on.
fn retire(comm: Handle) {
    if let Ok(lifetime) = comm.lifetime()
        && let Some(ours) = lifetime.comm()
    {
        ours.abort();
        lifetime.leave_to_nvidia();
    }
}

/// `ncclTeam_t`: a number of ranks, a rank and a stride.
#[repr(C)]
struct Team([i32; 3]);

fn refuse(what: &str) -> Result<()> {
    group::abandon(lack_of(what))
}

/// For a query, after which a client goes on without the feature. Nothing is printed, and no group fails.
fn decline(what: &str) -> Result<()> {
    Err(Error { is_silent: true, ..lack_of(what) })
}

fn lack_of(what: &str) -> Error {
    Error::usage(format!("allfuse has no {what}; with ALLFUSE_NCCL, NVIDIA's library has that"))
}
