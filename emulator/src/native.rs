//! Runs a whole launch as quickly as it can, with its threads taking turns on one host thread.

use std::rc::Rc;
use std::time::Duration;

use allfuse_kernels::abi::WARP_SIZE;

use crate::block::Machine;
use crate::grid::{Grid, Host};
use crate::running::{Launch, Running, Thread};
use crate::stacks::Stacks;

/// The longest sleep while every thread waits for another rank, which may need this core.
const LONGEST_BACKOFF: Duration = Duration::from_millis(2);
const FIRST_BACKOFF: Duration = Duration::from_micros(10);

/// Runs a launch to its end on the calling thread, with every block resident. Fails if there is no
/// memory for the stacks, or the threads deadlock.
///
/// # Safety
/// The arguments must be this kernel's, and their addresses valid for as long as it runs.
pub unsafe fn run(launch: &Launch, host: Host, stacks: &Stacks) -> Result<(), String> {
    let grid = Rc::new(Grid::new(host));
    // SAFETY: the caller's promise.
    let start =
        |index| unsafe { Running::start(Machine::Native(grid.clone()), launch, index, stacks) };
    let clusters: Result<Vec<_>, _> = (0..launch.clusters).map(start).collect();
    let mut clusters = clusters.map_err(|error| format!("no memory for threads: {error}"))?;

    let mut backoff = FIRST_BACKOFF;
    while !clusters.iter().all(Running::has_ended) {
        let mut polled = false;
        for cluster in &mut clusters {
            // A warp at a time, because its lanes mostly wait for one another.
            for warp in cluster.threads.chunks_mut(WARP_SIZE as usize) {
                polled |= run_warp(warp, &grid);
            }
        }
        if grid.progress.take() {
            backoff = FIRST_BACKOFF;
        } else if polled {
            std::thread::sleep(backoff);
            backoff = LONGEST_BACKOFF.min(2 * backoff);
        } else {
            return Err("every thread waits at a barrier".into());
        }
    }
    Ok(())
}

/// Runs a warp until none of its lanes gets further. Returns whether any is polling.
fn run_warp(warp: &mut [Thread], grid: &Grid) -> bool {
    let is_polling = |warp: &[Thread]| warp.iter().any(Thread::is_polling);
    let mut resume = |is_ready: fn(&Thread) -> bool| {
        warp.iter_mut().filter(|lane| is_ready(lane)).map(Thread::resume).count() > 0
    };
    let was_polling = resume(Thread::is_polling);
    let mut went_on = was_polling;
    while resume(Thread::can_go_on) {
        went_on = true;
    }
    // A warp that polls again has passed the barrier of its vote, which is not progress.
    if went_on && !(was_polling && is_polling(warp)) {
        grid.progress.set(true);
    }
    is_polling(warp)
}
