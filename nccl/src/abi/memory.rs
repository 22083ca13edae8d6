//! Allocation and registration.
//!
//! Calls take any memory at the same speed. So a registration only checks its arguments, and its
//! handle is the buffer's address. NVIDIA's NCCL takes all of these if it is loaded, for its device API.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr::{null_mut, with_exposed_provenance_mut};

use parking_lot::Mutex;

use super::Out;
use crate::backend::{ClientDevice, Owner};
use crate::error::{Error, Result};
use crate::handles::Handle;

type Pointer = *mut c_void;

static ALLOCATIONS: Mutex<BTreeMap<usize, Owner>> = Mutex::new(BTreeMap::new());

export! {
    fn ncclMemAlloc(pointer: Out<Pointer>, bytes: usize) [Handle::NULL] {
        let pointer = pointer.set("ptr", null_mut())?;
        if bytes > 0 {
            let (address, memory) = ClientDevice::current()?.allocate(bytes)?;
            *pointer = with_exposed_provenance_mut(address as usize);
            ALLOCATIONS.lock().insert(pointer.addr(), memory);
        }
        Ok(())
    }

    fn ncclMemFree(pointer: Pointer) [Handle::NULL] {
        // Freeing waits for the GPU, so the memory is dropped only after the lock is released.
        let memory = ALLOCATIONS.lock().remove(&pointer.addr());
        if memory.is_none() && !pointer.is_null() {
            return Err(Error::argument(format!("{pointer:p} is no live result of ncclMemAlloc")));
        }
        Ok(())
    }

    fn ncclCommRegister(comm: Handle, buffer: Pointer, _bytes: usize, handle: Out<Pointer>) [Handle::NULL] {
        register(comm, buffer, handle)
    }

    fn ncclCommWindowRegister(
        comm: Handle, buffer: Pointer, _bytes: usize, window: Out<Pointer>, _flags: i32,
    ) [Handle::NULL] {
        register(comm, buffer, window)
    }

    fn ncclWinGetUserPtr(comm: Handle, window: Pointer, buffer: Out<Pointer>) [Handle::NULL] {
        comm.get().and(buffer.set("outUserPtr", window).map(drop))
    }

    // Deregistering succeeds after a fault, because PyTorch does it just before an abort.
    fn ncclCommDeregister(comm: Handle, _handle: Pointer) [Handle::NULL] {
        comm.get().map(drop)
    }

    fn ncclCommWindowDeregister(comm: Handle, _window: Pointer) [Handle::NULL] {
        comm.get().map(drop)
    }
}

fn register(comm: Handle, buffer: Pointer, handle: Out<Pointer>) -> Result<()> {
    comm.get()?.check_usable()?;
    handle.set("handle", buffer).map(drop)
}
