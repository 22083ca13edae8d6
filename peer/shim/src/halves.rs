//! A call in two halves.

use allfuse::{DeviceAddress, Flight};

use crate::{Group, HarnessCall, reported};

/// Begins one rank's call.
///
/// # Safety
/// As for [`allfuse::Communicator::begin`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn allfuse_begin<'a>(
    group: &'a Group,
    call: &HarnessCall,
    scratch: DeviceAddress,
    bytes: u64,
) -> Option<Box<Flight<'a>>> {
    let (communicator, ours) =
        (&group.ranks[call.rank as usize], call.in_library(group.ranks.len()));
    // SAFETY: this function has the same requirements as `begin`.
    reported(unsafe { communicator.begin(&ours, scratch..scratch + bytes, call.stream()) })
        .map(Box::new)
}

/// Finishes a call, and frees its flight.
#[unsafe(no_mangle)]
pub extern "C" fn allfuse_finish(flight: Box<Flight<'_>>) -> bool {
    reported(flight.finish()).is_some()
}
