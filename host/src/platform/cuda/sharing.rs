//! Shared memory on CUDA: the driver's virtual memory management, pinning and multicast.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use bytemuck::Zeroable;
use parking_lot::ReentrantMutex;
use rustix::io::{FdFlags, fcntl_setfd};

use super::context::Context;
use super::driver::*;
use super::topology;
use crate::platform::sharing::{
    FabricHandle, Handle, HandleKind, Handles, Held, Identity, Interconnect, Memory, Sharing,
    Window,
};
use crate::{Error, Result};

/// Held for each change to an allocation's mappings. Driver 580 crashes if two threads unmap one
/// allocation at once, as ranks of a process do when they are dropped together.
static MAPPINGS: ReentrantMutex<()> = ReentrantMutex::new(());

fn one_at_a_time<T>(change: impl FnOnce() -> T) -> T {
    let _held = MAPPINGS.lock();
    change()
}

/// Shares memory between GPUs.
pub(super) struct CudaSharing {
    pub context: Arc<Context>,
}

impl CudaSharing {
    fn device(&self) -> CUdevice {
        self.context.gpu.raw
    }

    fn location(&self) -> CUmemLocation {
        CUmemLocation { r#type: CU_MEM_LOCATION_TYPE_DEVICE, id: self.device() }
    }

    fn properties(&self, kind: HandleKind) -> CUmemAllocationProp {
        CUmemAllocationProp {
            r#type: CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: handle_type(kind),
            location: self.location(),
            ..Zeroable::zeroed()
        }
    }

    /// Owns the allocation handle that `create` writes.
    fn memory(&self, create: impl FnOnce(&Driver, *mut u64) -> Result<()>) -> Result<Memory> {
        let (handle, driver) = (self.context.query(create)?, self.context.driver);
        // SAFETY: releases the handle once. It belongs to no context, which matters: another rank
        // of this process may be the last to hold it, after our context is gone.
        let release = move || unsafe { driver.cuMemRelease(handle) };
        Ok(Held::new(Handle(handle), move || one_at_a_time(release)))
    }

    /// Runs `release` in this rank's context when the result is dropped.
    fn hold<T: Copy>(
        &self,
        value: T,
        release: impl FnOnce(&Driver) -> Result<()> + Send + Sync + 'static,
    ) -> Held<T> {
        let context = Arc::clone(&self.context);
        Held::new(value, move || context.enter(release))
    }
}

impl Handles for CudaSharing {
    fn export_descriptor(&self, memory: &Memory) -> Result<OwnedFd> {
        let kind = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        // SAFETY: for this handle type the driver writes an `int`: a new descriptor, ours to close.
        let descriptor = unsafe {
            OwnedFd::from_raw_fd(self.context.query(|driver, out: *mut c_int| {
                driver.cuMemExportToShareableHandle(out.cast(), memory.get().0, kind, 0)
            })?)
        };
        // A child process that inherited it would pin the GPU memory.
        fcntl_setfd(&descriptor, FdFlags::CLOEXEC).map_err(Error::system("fcntl"))?;
        Ok(descriptor)
    }

    fn import_descriptor(&self, descriptor: OwnedFd) -> Result<Memory> {
        let kind = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        let number = descriptor.as_raw_fd() as usize as *mut c_void;
        // SAFETY: a descriptor is passed as the pointer's value, and stays ours to close.
        self.memory(|driver, out| unsafe {
            driver.cuMemImportFromShareableHandle(out, number, kind)
        })
    }

    fn export_fabric(&self, memory: &Memory) -> Result<FabricHandle> {
        let kind = CU_MEM_HANDLE_TYPE_FABRIC;
        // SAFETY: for this handle type the driver writes a `CUmemFabricHandle`.
        let handle = self.context.query(|driver, out: *mut CUmemFabricHandle| unsafe {
            driver.cuMemExportToShareableHandle(out.cast(), memory.get().0, kind, 0)
        })?;
        Ok(bytemuck::cast(handle.data))
    }

    fn import_fabric(&self, handle: &FabricHandle) -> Result<Memory> {
        let mut handle = CUmemFabricHandle { data: bytemuck::cast(*handle) };
        let (handle, kind) = ((&raw mut handle).cast(), CU_MEM_HANDLE_TYPE_FABRIC);
        // SAFETY: a fabric handle is passed by address.
        self.memory(|driver, out| unsafe {
            driver.cuMemImportFromShareableHandle(out, handle, kind)
        })
    }
}

impl Sharing for CudaSharing {
    fn identity(&self) -> Result<Identity> {
        let gpu = self.context.gpu;
        let has = |which| gpu.attribute(which).map(|value| value != 0);
        Ok(Identity {
            pci_address: Some(gpu.pci_address()?),
            has_multicast: has(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED)?,
            has_watchdog: has(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)?,
            ..Identity::of_this_process(Some(gpu.uuid()?))?
        })
    }

    fn interconnect(&self, peer: &Identity) -> Result<Interconnect> {
        topology::interconnect(&self.context, peer)
    }

    fn bridges_two_peers_well(&self) -> bool {
        topology::has_amd_cpu()
    }

    fn granularity(&self) -> Result<usize> {
        coarsest(|kind| {
            let (properties, which) = (self.properties(kind), CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
            // SAFETY: writes one integer.
            self.context.query(|driver, out| unsafe {
                driver.cuMemGetAllocationGranularity(out, &properties, which)
            })
        })
    }

    fn allocate(&self, bytes: usize, kind: HandleKind) -> Result<Memory> {
        // SAFETY: writes one handle.
        self.memory(|driver, out| unsafe {
            driver.cuMemCreate(out, bytes, &self.properties(kind), 0)
        })
    }

    fn reserve(&self, bytes: usize, granularity: usize) -> Result<Held<u64>> {
        // SAFETY: writes one address.
        let address = self.context.query(|driver, out| unsafe {
            driver.cuMemAddressReserve(out, bytes, granularity, 0, 0)
        })?;
        // SAFETY: frees the range that was reserved, which outlives the mappings in it.
        let free = move |driver: &Driver| unsafe { driver.cuMemAddressFree(address, bytes) };
        Ok(self.hold(address, move |driver| one_at_a_time(|| free(driver))))
    }

    unsafe fn map(&self, memory: &Memory, address: u64, bytes: usize) -> Result<Held<()>> {
        let flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = CUmemAccessDesc { location: self.location(), flags };
        // SAFETY: the caller has reserved the range; the same range is opened and later unmapped.
        self.context.enter(|driver| unsafe {
            let _held = MAPPINGS.lock();
            driver.cuMemMap(address, bytes, 0, memory.get().0, 0)?;
            let unmap = move |driver: &Driver| one_at_a_time(|| driver.cuMemUnmap(address, bytes));
            let mapping = self.hold((), unmap);
            driver.cuMemSetAccess(address, bytes, &access, 1)?;
            Ok(mapping)
        })
    }

    unsafe fn pin(&self, address: u64, bytes: usize) -> Result<Held<()>> {
        // Another rank's thread may be the one to unpin, and must not enter a green context.
        let (whole, pointer) = (Arc::clone(self.context.whole()), address as *mut c_void);
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller keeps the range mapped until the same address is unregistered.
        whole.enter(|driver| unsafe { driver.cuMemHostRegister(pointer, bytes, flags) })?;
        let pinned = Held::new((), move || unpin(&whole, address));
        // SAFETY: writes one address.
        let on_device = self
            .context
            .whole()
            .query(|driver, out| unsafe { driver.cuMemHostGetDevicePointer(out, pointer, 0) })?;
        // Captured graphs hold the address, and one that the driver chose could change on resuming.
        if on_device != address {
            let reason = "the GPU cannot reach pinned memory at its host address".into();
            return Err(Error::Unavailable { reason });
        }
        Ok(pinned)
    }

    fn waits_to_unpin(&self) -> bool {
        true
    }

    fn multicast_granularity(&self, devices: usize, bytes: usize) -> Result<usize> {
        // The recommended granularity can be hundreds of MiB, many times the whole workspace.
        let which = CU_MULTICAST_GRANULARITY_MINIMUM;
        coarsest(|kind| {
            let properties = multicast_properties(devices, bytes, kind);
            // SAFETY: writes one integer.
            self.context.query(|driver, out| unsafe {
                driver.cuMulticastGetGranularity(out, &properties, which)
            })
        })
    }

    fn create_multicast(&self, devices: usize, bytes: usize, kind: HandleKind) -> Result<Memory> {
        let properties = multicast_properties(devices, bytes, kind);
        // SAFETY: writes one handle.
        self.memory(|driver, out| unsafe { driver.cuMulticastCreate(out, &properties) })
    }

    fn join_multicast(&self, object: &Memory) -> Result<()> {
        let (object, device) = (object.get().0, self.device());
        // SAFETY: both handles are live.
        self.context.enter(|driver| unsafe { driver.cuMulticastAddDevice(object, device) })
    }

    unsafe fn bind(&self, object: &Memory, memory: &Memory, bytes: usize) -> Result<Held<()>> {
        let (object, memory, device) = (object.get().0, memory.get().0, self.device());
        let driver = self.context.driver;
        // SAFETY: both handles are live.
        let bind = || unsafe { driver.cuMulticastBindMem(object, 0, memory, 0, bytes, 0) };
        self.context.enter(|_| bind())?;
        // SAFETY: the caller keeps the object alive, and unbinding repeats the offset and size. It
        // names the device, and so enters no context.
        Ok(Held::new((), move || unsafe { driver.cuMulticastUnbind(object, device, 0, bytes) }))
    }

    unsafe fn map_multicast(
        &self,
        object: &Memory,
        address: u64,
        members: Window,
    ) -> Result<Held<()>> {
        // SAFETY: the caller's promise.
        unsafe { self.map(object, address, members.stride as usize) }
    }
}

/// A caller's context may be gone by now, which has unpinned its memory. Any context can unpin, so
/// the GPU's primary one stands in for it.
fn unpin(context: &Arc<Context>, address: u64) -> Result<()> {
    let context = match context.is_borrowed() {
        true => &Context::primary(context.gpu.raw as usize)?,
        false => context,
    };
    // SAFETY: the range is still mapped, so nobody else can have registered that address.
    match context.enter(|driver| unsafe { driver.cuMemHostUnregister(address as *mut c_void) }) {
        Err(Error::Driver { code: CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, .. }) => Ok(()),
        outcome => outcome,
    }
}

fn handle_type(kind: HandleKind) -> c_uint {
    match kind {
        HandleKind::InProcess => CU_MEM_HANDLE_TYPE_NONE,
        HandleKind::Fabric => CU_MEM_HANDLE_TYPE_FABRIC,
        HandleKind::Descriptor => CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
    }
}

fn multicast_properties(devices: usize, size: usize, kind: HandleKind) -> CUmulticastObjectProp {
    CUmulticastObjectProp {
        numDevices: devices as c_uint,
        size,
        handleTypes: handle_type(kind).into(),
        flags: 0,
    }
}

/// The coarsest granularity of any kind of handle that the driver supports, so that addresses can
/// be reserved before the kind is chosen.
fn coarsest(granularity: impl Fn(HandleKind) -> Result<usize>) -> Result<usize> {
    let exportable = [HandleKind::Fabric, HandleKind::Descriptor].map(&granularity);
    match (granularity(HandleKind::InProcess), exportable.into_iter().flatten().max()) {
        (plain, Some(exportable)) => Ok(plain.unwrap_or(0).max(exportable)),
        (plain, None) => plain,
    }
}
