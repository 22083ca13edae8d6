//! Host memory that processes can share: `memfd` for allocations, `mmap` for addresses.
//!
//! The memory has no name, so only a holder of its descriptor can map it. It takes nothing from
//! `/dev/shm`, and the kernel frees it with its last descriptor and mapping.

use std::ffi::c_void;
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr::null_mut;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

use super::sharing::{Handle, Handles, Held, Memory};
use crate::{Error, Result};

/// The unit of sizes and addresses, which is a multiple of every CPU's page size.
pub(crate) const GRANULARITY: usize = 64 << 10;

/// Exports and imports the memory that [`allocate`] returns.
pub(crate) struct Memfd;

impl Handles for Memfd {
    fn export_descriptor(&self, memory: &Memory) -> Result<OwnedFd> {
        // SAFETY: `hold` made `memory`, which keeps the descriptor open for as long as it lives.
        let descriptor = unsafe { BorrowedFd::borrow_raw(memory.get().0 as RawFd) };
        descriptor.try_clone_to_owned().map_err(Error::system("duplicating a descriptor"))
    }

    fn import_descriptor(&self, descriptor: OwnedFd) -> Result<Memory> {
        Ok(hold(descriptor))
    }
}

pub(crate) fn allocate(bytes: usize) -> Result<Memory> {
    let file = empty_file()?;
    file.set_len(bytes as u64).map_err(Error::system("sizing shared memory"))?;
    Ok(hold(file.into()))
}

pub(super) fn empty_file() -> Result<File> {
    Ok(memfd_create("allfuse", MemfdFlags::CLOEXEC).map_err(Error::system("memfd_create"))?.into())
}

pub(super) fn hold(descriptor: OwnedFd) -> Memory {
    Held::infallible(Handle(descriptor.as_raw_fd() as u64), move || drop(descriptor))
}

/// Reserves a range of addresses with no memory behind them, and returns its start.
pub(crate) fn reserve(bytes: usize) -> Result<Held<u64>> {
    // SAFETY: the kernel picks unused addresses.
    let address = unsafe { map_nothing(null_mut(), bytes, MapFlags::empty()) }?;
    Ok(Held::new(address, move || {
        // SAFETY: the range is ours, and outlives the mappings in it.
        unsafe { munmap(address as *mut c_void, bytes) }.map_err(Error::system("munmap"))
    }))
}

/// Lets this process read and write `memory` at `address`. The mapping keeps the memory alive.
///
/// # Safety
/// `memory` must come from this module. The range must be unmapped, and within a reservation that
/// outlives the result.
pub(crate) unsafe fn map(memory: &Memory, address: u64, bytes: usize) -> Result<Held<()>> {
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
    // SAFETY: the caller has reserved the range, and `memory` keeps its descriptor open.
    unsafe {
        let descriptor = BorrowedFd::borrow_raw(memory.get().0 as RawFd);
        mmap(address as *mut c_void, bytes, access, flags, descriptor, 0)
    }
    .map_err(Error::system("mapping shared memory"))?;
    Ok(Held::new((), move || {
        // SAFETY: replaces our own mapping. Unmapping would give up the addresses too.
        unsafe { map_nothing(address as *mut c_void, bytes, MapFlags::FIXED) }.map(drop)
    }))
}

/// Leaves a mapping out of forked children, which would keep its memory after this process died.
///
/// # Safety
/// No child may use the range.
pub(crate) unsafe fn keep_from_children(address: u64, bytes: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { madvise(address as *mut c_void, bytes, Advice::LinuxDontFork) }
        .map_err(Error::system("madvise"))
}

/// Maps inaccessible pages that take no memory.
///
/// # Safety
/// With `MapFlags::FIXED`, nothing may still use the range.
unsafe fn map_nothing(address: *mut c_void, bytes: usize, flags: MapFlags) -> Result<u64> {
    let flags = flags | MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: the caller's promise.
    let address = unsafe { mmap_anonymous(address, bytes, ProtFlags::empty(), flags) };
    Ok(address.map_err(Error::system("reserving addresses"))? as u64)
}
