//! Aborting a call that waits, and reviving its communicator for the next measurement.

use std::thread;

use allfuse::bootstrap::Threads;

use crate::{Group, reported};

/// Aborts the first rank. It fails after a fault, when no call would be waiting for the abort.
#[unsafe(no_mangle)]
pub extern "C" fn allfuse_abort(group: &Group) -> bool {
    let monitor = group.0[0].monitor();
    reported(monitor.status()).map(|()| monitor.abort()).is_some()
}

/// Revives every rank, and the graphs that hold its calls.
#[unsafe(no_mangle)]
pub extern "C" fn allfuse_reset(group: &mut Group) -> bool {
    let bootstraps = Threads::group(group.0.len());
    thread::scope(|scope| {
        let ranks = group.0.iter_mut().zip(bootstraps);
        let resets = Vec::from_iter(
            ranks.map(|(rank, mut own)| scope.spawn(move || reported(rank.reset(&mut own)))),
        );
        resets.into_iter().all(|reset| matches!(reset.join(), Ok(Some(()))))
    })
}
