//! Ranks that are missing, aborted or confused: each ends in a named fault and NaN, never a hang.

mod absence;
mod confusion;
mod sanitized;

use std::thread;
use std::time::Duration;

use allfuse::bootstrap::Threads;
use allfuse::{Config, DType, Error, Fault};
use allfuse_reference::Format::Bf16;
use itertools::Itertools;

use crate::rig::{Group, Job, Machine, Place, Staged};

/// A group of the test's own, which it may leave broken.
fn connect(machine: &Machine, world_size: usize, timeout: Duration) -> Group {
    Group::connect(
        &machine.devices(world_size),
        &machine.configure(Config::new(DType::Bf16)).timeout(timeout),
    )
}

/// Puts the outputs over the inputs, so that only the call can have written a NaN there.
pub fn in_place(job: Job) -> Job {
    match job.problem.norm {
        Some(_) => Job { total: Place::OverResidual, normed: Place::OverInput, ..job },
        None => Job { total: Place::OverInput, ..job },
    }
}

/// Waits for a rank's stream, which must succeed, and returns what the rank reports.
pub fn fault_of(group: &Group, rank: usize) -> Fault {
    group.ranks[rank].stream.synchronize().unwrap();
    match group.ranks[rank].communicator.status() {
        Err(Error::Fault(fault)) => *fault,
        other => panic!("rank {rank} reports {other:?}, not a fault"),
    }
}

#[track_caller]
pub fn assert_nan(staged: &Staged, rank: usize) {
    let outputs = staged.read(rank);
    assert!(outputs.are_all_nan(), "rank {rank} returned numbers: {outputs:?}");
}

pub fn reset(group: &mut Group) {
    let bootstraps = Threads::group(group.size());
    thread::scope(|scope| {
        for (rank, mut bootstrap) in group.ranks.iter_mut().zip_eq(bootstraps) {
            scope.spawn(move || rank.communicator.reset(&mut bootstrap).unwrap());
        }
    });
}

/// Resets every rank, and shows that both buffers work again on every path.
pub fn revive(group: &mut Group) {
    reset(group);
    let jobs = group.on_each_path(&group.job(Bf16, 4, 264, 0));
    // New inputs each time, so that what an earlier call left behind cannot pass.
    for (seed, job) in jobs.iter().chain(jobs.iter().rev()).enumerate() {
        group.run(&Job { plan: job.plan, ..group.job(Bf16, 4, 264, seed) });
    }
}
