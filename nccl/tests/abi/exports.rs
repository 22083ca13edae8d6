//! The names that clients link against.

use std::ffi::CStr;

use libloading::os::unix::{Library, RTLD_NOW};

use crate::support::*;

/// With the next two, the functions of NCCL 2.32.7's `nccl.h`, less their prefix.
const WORKING: &str = "\
    GetVersion GetUniqueId CommInitRank CommInitRankConfig CommInitAll CommSplit CommFinalize \
    CommDestroy CommAbort CommCount CommUserRank CommCuDevice CommGetAsyncError GetErrorString \
    GetLastError GroupStart GroupEnd AllReduce Reduce ReduceScatter AllGather Broadcast Bcast \
    MemAlloc MemFree CommRegister CommDeregister CommWindowRegister CommWindowDeregister \
    Send Recv AlltoAll Gather Scatter RedOpCreatePreMulSum RedOpDestroy CommInitRankScalable \
    AllGatherConfig AllReduceConfig AlltoAllConfig BroadcastConfig GatherConfig ReduceConfig \
    ReduceScatterConfig ScatterConfig CommSuspend CommResume CommMemStats WinGetUserPtr";
const MISSING: &str = "\
    CommGetUniqueId CommGrow CommRevoke CommShrink GroupSimulateEnd ParamBind ParamGet \
    ParamGetAllParameterKeys ParamGetI16 ParamGetI32 ParamGetI64 ParamGetI8 ParamGetParameter \
    ParamGetStr ParamGetU16 ParamGetU32 ParamGetU64 ParamGetU8 PutSignal SetEncryption Signal \
    WaitSignal";
const MISSING_WITHOUT_CODE: &str = "ParamDumpAll ResetDebugInit";

#[test]
fn every_function_is_exported_under_nccls_soname() {
    in_a_client(&[], || unsafe {
        assert_eq!(answer(0, |version| ncclGetVersion(version)), 23207);
        // No file has this name, so only the soname of the loaded library can match.
        let library = Library::open(Some("libnccl.so.2"), RTLD_NOW).unwrap();
        let find = |name: String| *library.get::<extern "C" fn() -> ncclResult_t>(name).unwrap();
        let ours = *culib().get::<extern "C" fn() -> ncclResult_t>("ncclSend").unwrap();
        assert!(std::ptr::fn_addr_eq(find("ncclSend".into()), ours));

        for prefix in ["nccl", "pnccl"] {
            for name in
                [WORKING, MISSING_WITHOUT_CODE].into_iter().flat_map(|names| names.split(' '))
            {
                find(format!("{prefix}{name}"));
            }
            for name in MISSING.split(' ') {
                let result = find(format!("{prefix}{name}"))();
                fails(result, ncclInvalidUsage, &format!("nccl{name}: allfuse has no "));
            }
        }
        let meaning = |code| CStr::from_ptr(ncclGetErrorString(code)).to_str().unwrap();
        assert!(meaning(ncclInvalidUsage).starts_with("invalid usage"));
        assert_eq!(meaning(ncclNumResults), "unknown result code");
    });
}
