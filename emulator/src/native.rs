//! Runs a whole launch as quickly as it can, with its threads taking turns on one host thread.

use std::rc::Rc;
use std::time::Duration;

use allfuse_kernels::abi::WARP_SIZE;

use crate::block::Machine;
use crate::grid::{Grid, Host, Readings};
use crate::running::{Launch, Running, Thread};
use crate::stacks::Stacks;

/// The longest sleep while every thread waits for another rank, which may need this core.
const LONGEST_BACKOFF: Duration = Duration::from_millis(2);
const FIRST_BACKOFF: Duration = Duration::from_micros(50);
/// After sleeping this long, polling warps run although nothing that they polled has changed, to
/// check their deadlines and alarms. Only sleep counts, or on a busy host every pass would check.
const DEADLINE_CHECK: Duration = Duration::from_millis(6);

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

    let warps = launch.clusters * launch.cluster_size * launch.block_threads.div_ceil(WARP_SIZE);
    let mut readings: Vec<_> = (0..warps).map(|_| Readings::default()).collect();
    let (mut backoff, mut slept) = (Duration::ZERO, Duration::ZERO);
    while !clusters.iter().all(Running::has_ended) {
        let checks_deadlines = slept >= DEADLINE_CHECK;
        if checks_deadlines {
            slept = Duration::ZERO;
        }
        // A warp at a time, because its lanes mostly wait for one another.
        let warps =
            clusters.iter_mut().flat_map(|cluster| cluster.threads.chunks_mut(WARP_SIZE as usize));
        let mut polled = false;
        for (warp, readings) in warps.zip(&mut readings) {
            // A poll that would read the same words would fail again, and costs far more than this.
            // SAFETY: the launch is running.
            let skips_poll =
                !checks_deadlines && is_polling(warp) && unsafe { readings.are_unchanged() };
            if !skips_poll {
                readings.clear();
            }
            std::mem::swap(readings, &mut grid.readings.borrow_mut());
            run_warp(warp, &grid, skips_poll);
            std::mem::swap(readings, &mut grid.readings.borrow_mut());
            polled |= is_polling(warp);
        }
        if grid.progress.take() {
            backoff = Duration::ZERO;
        } else if !polled {
            return Err("every thread waits at a barrier".into());
        } else if backoff.is_zero() {
            std::thread::yield_now();
            backoff = FIRST_BACKOFF;
        } else {
            std::thread::sleep(backoff);
            slept += backoff;
            backoff = LONGEST_BACKOFF.min(2 * backoff);
        }
    }
    Ok(())
}

fn is_polling(warp: &[Thread]) -> bool {
    warp.iter().any(Thread::is_polling)
}

/// Runs a warp until none of its lanes gets further.
fn run_warp(warp: &mut [Thread], grid: &Grid, skips_poll: bool) {
    let mut resume = |is_ready: fn(&Thread) -> bool| {
        warp.iter_mut().filter(|lane| is_ready(lane)).map(Thread::resume).count() > 0
    };
    let was_polling = !skips_poll && resume(Thread::is_polling);
    let mut went_on = was_polling;
    while resume(Thread::can_go_on) {
        went_on = true;
    }
    // A warp that polls again has passed the barrier of its vote, which is not progress.
    if went_on && !(was_polling && is_polling(warp)) {
        grid.progress.set(true);
    }
}
