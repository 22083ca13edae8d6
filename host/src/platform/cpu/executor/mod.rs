//! Runs a launch with all its threads as coroutines of the calling host thread.
//!
//! The verifier runs the same threads on a [`machine::Machine`] of its own.

pub(crate) mod block;
pub(crate) mod machine;
mod native;
pub(crate) mod running;
pub(crate) mod stacks;
pub(crate) mod thread;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use allfuse_kernels::abi::{Constants, WARP_SIZE};
use allfuse_kernels::collective;

use self::native::Grid;
use self::running::{Entry, Running, Thread};
pub(super) use self::stacks::StackMapping;
use self::stacks::Stacks;
use super::Defect;
use super::defect::{Unreadable, hang_if_wedged};
use crate::platform::{Arguments, LaunchShape};

/// The longest sleep while every thread waits for another rank, which may need this core.
const LONGEST_BACKOFF: Duration = Duration::from_millis(2);
const FIRST_BACKOFF: Duration = Duration::from_micros(10);

/// A loaded kernel.
#[derive(Clone)]
pub(crate) struct Program {
    pub name: Arc<str>,
    pub constants: Constants,
    pub(super) defect: Option<Defect>,
    entry: Entry<Rc<Grid>>,
}

impl Program {
    pub(super) fn find(name: &str, constants: Constants, defect: Option<Defect>) -> Option<Self> {
        Some(Self { name: name.into(), constants, defect, entry: collective::find(name)? })
    }
}

/// A kernel with valid arguments.
#[derive(Clone)]
pub(crate) struct Launch {
    pub program: Program,
    pub shape: LaunchShape,
    pub args: Arc<dyn Arguments>,
}

impl Launch {
    /// # Safety
    /// The arguments must be valid for the kernel whenever the launch runs.
    pub(super) unsafe fn new(
        program: Program,
        shape: LaunchShape,
        args: Arc<dyn Arguments>,
    ) -> Self {
        Self { program, shape, args }
    }

    pub(super) fn threads(&self) -> usize {
        (self.shape.clusters * self.shape.cluster_size * self.shape.block_threads) as usize
    }
}

impl std::fmt::Debug for Launch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} on {:?}", self.program.name, self.shape)
    }
}

/// Runs one launch at a time, as quickly as it can.
#[derive(Default)]
pub(super) struct Executor {
    stacks: Stacks,
}

impl Executor {
    pub(super) fn add_stacks(&mut self, mapping: StackMapping) {
        self.stacks.add(mapping);
    }

    /// Runs a launch to its end. Every block is resident, as the planner has verified.
    pub(super) fn run(&mut self, launch: &Launch) -> Result<(), String> {
        hang_if_wedged(launch);
        let grid = Rc::new(Grid::new(Unreadable::in_launch(launch)));
        let kernel = (launch.program.entry, launch.program.constants, launch.shape, &launch.args);
        // SAFETY: `Launch::new` answers for the arguments.
        let start = |index| unsafe { Running::start(grid.clone(), kernel, index, &self.stacks) };
        let clusters: Result<Vec<_>, _> = (0..launch.shape.clusters).map(start).collect();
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
            if grid.take_progress() {
                backoff = FIRST_BACKOFF;
            } else if polled {
                std::thread::sleep(backoff);
                backoff = LONGEST_BACKOFF.min(2 * backoff);
            } else {
                return Err(format!("every thread of {launch:?} waits at a barrier"));
            }
        }
        Ok(())
    }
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
    // The votes of a poll that fails again are no progress.
    if went_on && !(was_polling && is_polling(warp)) {
        grid.note_progress();
    }
    is_polling(warp)
}
