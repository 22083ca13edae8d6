//! The functions that allfuse lacks. Without these exports, some clients would not load.
//!
//! The stubs declare no arguments: they read none, and in Linux's C ABIs the caller cleans up.

use super::guard;
use crate::error::{Code, Error};
use crate::group;

macro_rules! missing {
    ($($what:literal: $($name:ident)*;)*) => {$($(
        export_twice!($name() -> Code { refuse(stringify!($name), $what) });
    )*)*};
}

/// Exports stubs of functions that return no `ncclResult_t`.
macro_rules! missing_without_code {
    ($($what:literal -> $result:ty = $value:expr => $($name:ident)*;)*) => {$($(
        export_twice!($name() -> $result {
            refuse(stringify!($name), $what);
            $value
        });
    )*)*};
}

missing! {
    "point-to-point messages": ncclSend ncclRecv;
    "one-sided messages": ncclPutSignal ncclSignal ncclWaitSignal;
    "all-to-all": ncclAlltoAll ncclAlltoAllConfig;
    "gather to one rank": ncclGather ncclGatherConfig;
    "scatter from one rank": ncclScatter ncclScatterConfig;
    "settings for a single call":
        ncclAllReduceConfig ncclAllGatherConfig ncclReduceScatterConfig ncclReduceConfig
        ncclBroadcastConfig;
    "custom reductions": ncclRedOpCreatePreMulSum ncclRedOpDestroy;
    "set-up from several ids": ncclCommInitRankScalable;
    "way to revoke, shrink or grow a communicator":
        ncclCommRevoke ncclCommShrink ncclCommGrow ncclCommGetUniqueId;
    "suspension or memory statistics through NCCL's ABI":
        ncclCommSuspend ncclCommResume ncclCommMemStats;
    "simulation of groups": ncclGroupSimulateEnd;
    "network sockets to encrypt": ncclSetEncryption;
    "NCCL parameters":
        ncclParamBind ncclParamGet ncclParamGetStr ncclParamGetParameter
        ncclParamGetAllParameterKeys ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64
        ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64;
    // All but the first are of `nccl_device.h`. PyTorch and nccl-tests link against some.
    "device API":
        ncclWinGetUserPtr ncclCommQueryProperties ncclDevCommCreate ncclDevCommDestroy
        ncclGetLsaDevicePointer ncclGetLsaMultimemDevicePointer ncclGetMultimemDevicePointer
        ncclGetPeerDevicePointer ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo
        ncclGetPeerDeviceLeInfo ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement
        ncclGinOutboxCreateRequirement ncclLLA2ACreateRequirement ncclLsaBarrierCreateRequirement;
}

missing_without_code! {
    "NCCL parameters" -> () = () => ncclParamDumpAll;
    "NCCL log to reset" -> () = () => ncclResetDebugInit ncclResetDebugInitInternal;
    "device API" -> i32 = -1 => ncclLLA2ACalcSlots ncclTeamRankToLsa ncclTeamRankToWorld;
    "device API" -> Team = Team([0; 3]) =>
        ncclTeamWorld ncclTeamLsa ncclTeamRail ncclTeamCft ncclTeamCftMultimem;
}

/// `ncclTeam_t`: a number of ranks, a rank and a stride.
#[repr(C)]
struct Team([i32; 3]);

fn refuse(function: &str, what: &str) -> Code {
    guard(function, || group::abandon(Error::usage(format!("allfuse has no {what}"))))
}
