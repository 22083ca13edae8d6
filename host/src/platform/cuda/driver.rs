//! The driver functions, structs and constants that we declare by hand.
//!
//! `cust`'s bindings date from CUDA 11.4: they lack the newer functions, and need a toolkit to build.
//! Functions are looked up at run time, so that an old driver is an error that names it instead of a
//! program that fails to start.

#![allow(non_snake_case, non_camel_case_types, reason = "the names are those of cuda.h")]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use super::library::Library;
use crate::{Error, Result};

/// The CUDA version whose signatures we ask for. It is the oldest that has every function below.
const CUDA_VERSION: c_int = 12050;

const CUDA_ERROR_DEINITIALIZED: c_int = 4;
pub(super) const CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED: c_int = 713;
const CUDA_ERROR_NOT_FOUND: c_int = 500;
const CUDA_ERROR_NOT_READY: c_int = 600;
pub(super) const CU_DEV_RESOURCE_TYPE_SM: c_uint = 1;
pub(super) const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: c_uint = 75;
pub(super) const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: c_uint = 76;
pub(super) const CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT: c_uint = 17;
pub(super) const CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: c_uint = 38;
pub(super) const CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED: c_uint = 132;
pub(super) const CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: c_uint = 16;
pub(super) const CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED: c_uint = 3;
pub(super) const CU_EVENT_DISABLE_TIMING: c_uint = 2;
pub(super) const CU_EVENT_WAIT_EXTERNAL: c_uint = 1;
pub(super) const CU_GRAPH_USER_OBJECT_MOVE: c_uint = 1;
pub(super) const CU_GREEN_CTX_DEFAULT_STREAM: c_uint = 1;
pub(super) const CU_JIT_ERROR_LOG_BUFFER: c_uint = 5;
pub(super) const CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES: c_uint = 6;
pub(super) const CU_JIT_INPUT_PTX: c_uint = 1;
pub(super) const CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: c_uint = 4;
pub(super) const CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: c_uint = 6;
pub(super) const CU_MEM_ACCESS_FLAGS_PROT_READWRITE: c_uint = 3;
pub(super) const CU_MEM_ALLOC_GRANULARITY_RECOMMENDED: c_uint = 1;
pub(super) const CU_MEM_ALLOCATION_TYPE_PINNED: c_uint = 1;
pub(super) const CU_MEM_HANDLE_TYPE_NONE: c_uint = 0;
pub(super) const CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: c_uint = 1;
pub(super) const CU_MEM_HANDLE_TYPE_FABRIC: c_uint = 8;
pub(super) const CU_MEM_LOCATION_TYPE_DEVICE: c_uint = 1;
pub(super) const CU_MEMHOSTALLOC_PORTABLE: c_uint = 1;
pub(super) const CU_MEMHOSTALLOC_DEVICEMAP: c_uint = 2;
pub(super) const CU_MEMHOSTREGISTER_PORTABLE: c_uint = 1;
pub(super) const CU_MEMHOSTREGISTER_DEVICEMAP: c_uint = 2;
pub(super) const CU_MULTICAST_GRANULARITY_MINIMUM: c_uint = 0;
pub(super) const CU_STREAM_ADD_CAPTURE_DEPENDENCIES: c_uint = 0;
pub(super) const CU_STREAM_CAPTURE_MODE_RELAXED: c_uint = 2;
pub(super) const CU_STREAM_CAPTURE_STATUS_ACTIVE: c_uint = 1;
pub(super) const CU_STREAM_CAPTURE_STATUS_NONE: c_uint = 0;
pub(super) const CU_STREAM_MEM_OP_WAIT_VALUE_64: c_uint = 4;
pub(super) const CU_STREAM_MEM_OP_WRITE_VALUE_32: c_uint = 2;
pub(super) const CU_STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const CU_STREAM_WAIT_VALUE_GEQ: c_uint = 0;
pub(super) const CU_STREAM_WRITE_VALUE_DEFAULT: c_uint = 0;
pub(super) const CU_USER_OBJECT_NO_DESTRUCTOR_SYNC: c_uint = 1;

pub(super) type CUcontext = *mut c_void;
pub(super) type CUdevice = c_int;
pub(super) type CUdeviceptr = u64;
pub(super) type CUevent = *mut CUevent_st;
pub(super) type CUfunction = *mut c_void;
pub(super) type CUgraph = *mut c_void;
pub(super) type CUgraphExec = *mut CUgraphExec_st;
pub(super) type CUgraphNode = *mut c_void;
pub(super) type CUgreenCtx = *mut c_void;
pub(super) type CUhostFn = *mut c_void;
pub(super) type CUdevResourceDesc = *mut c_void;
pub(super) type CUlinkState = *mut c_void;
pub(super) type CUmemGenericAllocationHandle = u64;
pub(super) type CUmodule = *mut c_void;
pub(super) type CUstream = *mut CUstream_st;
pub(super) type CUuserObject = *mut c_void;

// What handles point to, for the handles that need distinct types to implement traits.
#[derive(Debug)]
pub(super) enum CUevent_st {}
pub(super) enum CUgraphEdgeData {}
#[derive(Debug)]
pub(super) enum CUgraphExec_st {}
#[derive(Debug)]
pub(super) enum CUstream_st {}

#[repr(C)]
#[derive(Clone, Copy, bytemuck::Zeroable)]
pub(super) struct CUdevResource {
    pub r#type: c_uint,
    _internal_padding: [c_uint; 23],
    /// A union, whose first word is `sm.smCount`.
    pub sm: [c_uint; 12],
}

#[repr(C, align(8))]
pub(super) struct CUlaunchAttribute {
    pub id: c_uint,
    pub pad: c_uint,
    /// A union of 64 bytes.
    pub value: [c_uint; 16],
}

#[repr(C)]
pub(super) struct CUlaunchConfig {
    pub gridDimX: c_uint,
    pub gridDimY: c_uint,
    pub gridDimZ: c_uint,
    pub blockDimX: c_uint,
    pub blockDimY: c_uint,
    pub blockDimZ: c_uint,
    pub sharedMemBytes: c_uint,
    pub hStream: CUstream,
    pub attrs: *mut CUlaunchAttribute,
    pub numAttrs: c_uint,
}

#[repr(C)]
pub(super) struct CUmemAccessDesc {
    pub location: CUmemLocation,
    pub flags: c_uint,
}

#[repr(C)]
#[derive(bytemuck::Zeroable)]
pub(super) struct CUmemAllocationProp {
    pub r#type: c_uint,
    pub requestedHandleTypes: c_uint,
    pub location: CUmemLocation,
    pub win32HandleMetaData: *mut c_void,
    /// A struct of options that we leave off.
    pub allocFlags: [u16; 4],
}

#[repr(C)]
#[derive(bytemuck::Zeroable)]
pub(super) struct CUmemFabricHandle {
    pub data: [u8; 64],
}

#[repr(C)]
#[derive(bytemuck::Zeroable)]
pub(super) struct CUmemLocation {
    pub r#type: c_uint,
    pub id: c_int,
}

#[repr(C)]
pub(super) struct CUmulticastObjectProp {
    pub numDevices: c_uint,
    pub size: usize,
    pub handleTypes: u64,
    pub flags: u64,
}

#[repr(C)]
pub(super) struct CUstreamBatchMemOpParams {
    /// A union. A wait and a write start with the operation, the address, the value and the flags.
    pub pad: [u64; 6],
}

#[repr(C)]
#[derive(bytemuck::Zeroable)]
pub(super) struct CUuuid {
    pub bytes: [u8; 16],
}

/// Declares `Driver`, with one method per function that turns its `CUresult` into our error.
macro_rules! driver_functions {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?);)*) => {
        /// The functions of an initialised driver. One that it lacks fails only when it is called.
        #[derive(Debug)]
        pub(super) struct Driver {
            pub(super) library: &'static Library,
            $($name: Option<unsafe extern "C" fn($($type),*) -> c_int>,)*
        }

        #[cfg_attr(feature = "cuda", allow(dead_code, reason = "`cust` loads the modules"))]
        impl Driver {
            fn look_up_all(library: &'static Library) -> Self {
                // A driver refuses to be asked for a later version than its own.
                let version = library.version().min(CUDA_VERSION);
                Self {library, $(
                    // SAFETY: the declaration is the function's signature at `CUDA_VERSION`.
                    $name: unsafe {
                        std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($type),*) -> c_int>>(
                            library.look_up(concat!(stringify!($name), "\0"), version),
                        )
                    },
                )*}
            }

            $(
                /// # Safety
                /// As the driver's documentation demands.
                #[allow(clippy::too_many_arguments, reason = "they are those of cuda.h")]
                pub(super) unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                    let Some(function) = self.$name else { return Err(lacking(stringify!($name))) };
                    // SAFETY: the caller's promise.
                    self.library.check(stringify!($name), unsafe { function($($argument),*) })
                }
            )*
        }
    };
}

driver_functions! {
    fn cuCtxGetCurrent(context: *mut CUcontext);
    fn cuCtxGetDevice(device: *mut CUdevice);
    fn cuCtxGetId(context: CUcontext, id: *mut u64);
    fn cuCtxPushCurrent(context: CUcontext);
    fn cuCtxSynchronize();
    fn cuCtxPopCurrent(context: *mut CUcontext);
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    fn cuDevicePrimaryCtxRelease(device: CUdevice);

    fn cuCtxFromGreenCtx(context: *mut CUcontext, green: CUgreenCtx);
    fn cuCtxGetDevResource(context: CUcontext, resource: *mut CUdevResource, kind: c_uint);
    fn cuDevResourceGenerateDesc(description: *mut CUdevResourceDesc, resources: *mut CUdevResource, count: c_uint);
    fn cuDevSmResourceSplitByCount(parts: *mut CUdevResource, count: *mut c_uint, whole: *const CUdevResource, remainder: *mut CUdevResource, flags: c_uint, min_sms: c_uint);
    fn cuGreenCtxCreate(green: *mut CUgreenCtx, description: CUdevResourceDesc, device: CUdevice, flags: c_uint);
    fn cuGreenCtxDestroy(green: CUgreenCtx);
    fn cuGreenCtxStreamCreate(stream: *mut CUstream, green: CUgreenCtx, flags: c_uint, priority: c_int);

    fn cuMemAlloc(address: *mut CUdeviceptr, bytes: usize);
    fn cuMemFree(address: CUdeviceptr);
    fn cuMemHostAlloc(pointer: *mut *mut c_void, bytes: usize, flags: c_uint);
    fn cuMemHostGetDevicePointer(address: *mut CUdeviceptr, pointer: *mut c_void, flags: c_uint);
    fn cuMemHostRegister(pointer: *mut c_void, bytes: usize, flags: c_uint);
    fn cuMemHostUnregister(pointer: *mut c_void);
    fn cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream);
    fn cuMemcpyDtoHAsync(to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream);
    fn cuMemcpyHtoDAsync(to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream);
    fn cuMemsetD32Async(to: CUdeviceptr, word: c_uint, words: usize, stream: CUstream);

    fn cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice);
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    fn cuDeviceGetAttribute(value: *mut c_int, which: c_uint, device: CUdevice);
    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGetName(name: *mut c_char, bytes: c_int, device: CUdevice);
    fn cuDeviceGetP2PAttribute(value: *mut c_int, which: c_uint, from: CUdevice, to: CUdevice);
    fn cuDeviceGetPCIBusId(address: *mut c_char, bytes: c_int, device: CUdevice);
    fn cuDeviceGetUuid(uuid: *mut CUuuid, device: CUdevice);
    fn cuMemAddressFree(address: CUdeviceptr, bytes: usize);
    fn cuMemAddressReserve(address: *mut CUdeviceptr, bytes: usize, alignment: usize, hint: CUdeviceptr, flags: u64);
    fn cuMemCreate(memory: *mut CUmemGenericAllocationHandle, bytes: usize, properties: *const CUmemAllocationProp, flags: u64);
    fn cuMemExportToShareableHandle(shareable: *mut c_void, memory: CUmemGenericAllocationHandle, kind: c_uint, flags: u64);
    fn cuMemGetAllocationGranularity(granularity: *mut usize, properties: *const CUmemAllocationProp, which: c_uint);
    fn cuMemImportFromShareableHandle(memory: *mut CUmemGenericAllocationHandle, shareable: *mut c_void, kind: c_uint);
    fn cuMemMap(address: CUdeviceptr, bytes: usize, offset: usize, memory: CUmemGenericAllocationHandle, flags: u64);
    fn cuMemRelease(memory: CUmemGenericAllocationHandle);
    fn cuMemSetAccess(address: CUdeviceptr, bytes: usize, access: *const CUmemAccessDesc, count: usize);
    fn cuMemUnmap(address: CUdeviceptr, bytes: usize);

    fn cuMulticastAddDevice(object: CUmemGenericAllocationHandle, device: CUdevice);
    fn cuMulticastBindMem(object: CUmemGenericAllocationHandle, object_offset: usize, memory: CUmemGenericAllocationHandle, memory_offset: usize, bytes: usize, flags: u64);
    fn cuMulticastCreate(object: *mut CUmemGenericAllocationHandle, properties: *const CUmulticastObjectProp);
    fn cuMulticastGetGranularity(granularity: *mut usize, properties: *const CUmulticastObjectProp, which: c_uint);
    fn cuMulticastUnbind(object: CUmemGenericAllocationHandle, device: CUdevice, offset: usize, bytes: usize);

    fn cuStreamBatchMemOp(stream: CUstream, count: c_uint, operations: *mut CUstreamBatchMemOpParams, flags: c_uint);
    fn cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    fn cuStreamDestroy(stream: CUstream);
    fn cuStreamGetId(stream: CUstream, id: *mut u64);
    fn cuStreamQuery(stream: CUstream);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    fn cuEventCreate(event: *mut CUevent, flags: c_uint);
    fn cuEventDestroy(event: CUevent);
    fn cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
    fn cuEventQuery(event: CUevent);
    fn cuEventRecord(event: CUevent, stream: CUstream);

    fn cuStreamBeginCapture(stream: CUstream, mode: c_uint);
    fn cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    fn cuStreamGetCaptureInfo(stream: CUstream, status: *mut c_uint, id: *mut u64, graph: *mut CUgraph, nodes: *mut *const CUgraphNode, edges: *mut *const CUgraphEdgeData, count: *mut usize);
    fn cuStreamUpdateCaptureDependencies(stream: CUstream, nodes: *mut CUgraphNode, edges: *const CUgraphEdgeData, count: usize, flags: c_uint);
    fn cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);
    fn cuGraphAddDependencies(graph: CUgraph, from: *const CUgraphNode, to: *const CUgraphNode, edges: *const CUgraphEdgeData, count: usize);
    fn cuGraphAddEventRecordNode(node: *mut CUgraphNode, graph: CUgraph, dependencies: *const CUgraphNode, count: usize, event: CUevent);
    fn cuGraphRemoveDependencies(graph: CUgraph, from: *const CUgraphNode, to: *const CUgraphNode, edges: *const CUgraphEdgeData, count: usize);
    fn cuGraphRetainUserObject(graph: CUgraph, object: CUuserObject, count: c_uint, flags: c_uint);
    fn cuUserObjectCreate(object: *mut CUuserObject, pointer: *mut c_void, destroy: CUhostFn, count: c_uint, flags: c_uint);
    fn cuGraphDestroy(graph: CUgraph);
    fn cuGraphExecDestroy(executable: CUgraphExec);
    fn cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    fn cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
    fn cuGraphUpload(executable: CUgraphExec, stream: CUstream);

    fn cuLinkAddData(linker: CUlinkState, kind: c_uint, data: *mut c_void, bytes: usize, name: *const c_char, count: c_uint, options: *mut c_uint, values: *mut *mut c_void);
    fn cuLinkComplete(linker: CUlinkState, cubin: *mut *mut c_void, bytes: *mut usize);
    fn cuLinkCreate(count: c_uint, options: *mut c_uint, values: *mut *mut c_void, linker: *mut CUlinkState);
    fn cuLinkDestroy(linker: CUlinkState);

    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void);

    fn cuFuncLoad(function: CUfunction);
    fn cuLaunchKernelEx(config: *const CUlaunchConfig, function: CUfunction, parameters: *mut *mut c_void, extra: *mut *mut c_void);
    fn cuOccupancyMaxActiveClusters(clusters: *mut c_int, function: CUfunction, config: *const CUlaunchConfig);
    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: *mut c_int, function: CUfunction, threads: c_int, shared_bytes: usize);
}

impl Driver {
    /// Initialises the driver on first use.
    pub(super) fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
        let library = Library::get()?;
        let driver = DRIVER
            .get_or_init(|| check_version(library.version()).map(|()| Self::look_up_all(library)));
        driver.as_ref().map_err(|reason| Error::UnsupportedDevice { reason: reason.clone() })
    }
}

/// The newest CUDA version that the driver supports, as 1000 * major + 10 * minor.
pub(crate) fn version() -> Result<c_int> {
    Ok(Library::get()?.version())
}

fn check_version(version: c_int) -> Result<(), String> {
    /// CUDA 12.4 lacks only `cuGreenCtxStreamCreate`, which ranks that share a GPU need. Every
    /// other function has the same signature there.
    const OLDEST: c_int = 12040;
    let dotted = |version| format!("{}.{}", version / 1000, version % 1000 / 10);
    if version < OLDEST {
        let (found, needed) = (dotted(version), dotted(OLDEST));
        return Err(format!("the driver supports CUDA {found}; allfuse needs {needed} or newer"));
    }
    Ok(())
}

/// Whether the work that a query asked about has ended.
pub(super) fn has_ended(query: Result<()>) -> Result<bool> {
    match query {
        Err(Error::Driver { code: CUDA_ERROR_NOT_READY, .. }) => Ok(false),
        other => other.map(|()| true),
    }
}

#[cold]
fn lacking(operation: &'static str) -> Error {
    let description = "the driver lacks this function".into();
    Error::Driver { operation, code: CUDA_ERROR_NOT_FOUND, description }
}

/// Calls a function that returns its result through a pointer.
pub(super) fn output<T: bytemuck::Zeroable>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = T::zeroed();
    call(&mut value).map(|()| value)
}

/// Logs a failure to release something: `Drop` cannot return it and must not panic.
pub(super) fn log_failure(release: Result<()>) {
    match release {
        // The process is ending, and the driver has released everything.
        Ok(()) | Err(Error::Driver { code: CUDA_ERROR_DEINITIALIZED, .. }) => {}
        Err(error) => tracing::warn!(%error, "could not release a CUDA resource"),
    }
}

#[cfg(test)]
mod tests {
    use super::check_version;

    #[test]
    fn an_old_driver_is_refused_with_both_versions() {
        let reason = check_version(12020).unwrap_err();
        assert_eq!(reason, "the driver supports CUDA 12.2; allfuse needs 12.4 or newer");
        assert_eq!([12040, 13000].map(check_version), [Ok(()), Ok(())]);
    }
}
