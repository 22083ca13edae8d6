//! Copies and accesses to words, as a stream's worker runs them.

use std::ptr::{copy_nonoverlapping, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::DeviceAddress;
use crate::deadline::poll_until;
use crate::platform::Access;

/// # Safety
/// As for [`Lane::copy`](crate::platform::Lane::copy).
pub(super) unsafe fn copy(to: DeviceAddress, from: DeviceAddress, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe { copy_nonoverlapping(pointer::<u8>(from), pointer(to), bytes) };
}

/// # Safety
/// As for [`Lane::access`](crate::platform::Lane::access).
pub(super) unsafe fn access(access: Access) {
    // SAFETY: the caller's promise.
    let word = |at| unsafe { AtomicU32::from_ptr(pointer(at)) };
    // Acquire: pairs with another stream's `Store`, or with the host's cancelling.
    let load = |at| word(at).load(Ordering::Acquire);
    match access {
        Access::Await(at, least) => {
            _ = poll_until(Duration::MAX, || Ok(load(at) >= least || load(at + 4) != 0));
        }
        // Release: pairs with the load of another stream's `Await`.
        Access::Store(at, value) => word(at).store(value, Ordering::Release),
    }
}

pub(super) fn pointer<T>(address: DeviceAddress) -> *mut T {
    with_exposed_provenance_mut(address as usize)
}
