//! Runs one launch at a time, with all its threads as coroutines of the calling host thread.

mod block;
mod stacks;
mod thread;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use allfuse_kernels::hardware::WARP_SIZE;
use corosensei::{Coroutine, CoroutineResult};

use self::block::{Cluster, Grid, Wait};
use self::stacks::{Stack, Stacks};
use self::thread::{Emulated, Place};
use crate::platform::{Arguments, LaunchShape};

/// The longest sleep while every thread waits for another rank, which may need this core.
const LONGEST_NAP: Duration = Duration::from_millis(2);
const FIRST_NAP: Duration = Duration::from_micros(10);

pub(super) type Entry = allfuse_kernels::catalog::Entry<Emulated>;

/// A kernel with valid arguments.
#[derive(Clone)]
pub(super) struct Launch {
    entry: Entry,
    shape: LaunchShape,
    args: Arc<dyn Arguments>,
}

impl Launch {
    /// # Safety
    /// The arguments must be valid for the kernel whenever the launch runs.
    pub(super) unsafe fn new(entry: Entry, shape: LaunchShape, args: Arc<dyn Arguments>) -> Self {
        Self { entry, shape, args }
    }
}

impl std::fmt::Debug for Launch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.shape.fmt(f)
    }
}

#[derive(Default)]
pub(super) struct Executor {
    stacks: Stacks,
}

impl Executor {
    /// Runs a launch to its end. Every block is resident, as the planner has verified.
    pub(super) fn run(&mut self, launch: &Launch) -> Result<(), String> {
        let LaunchShape { clusters, cluster_size, block_threads, .. } = launch.shape;
        let stacks = self.stacks.take((clusters * cluster_size * block_threads) as usize);
        let mut stacks = stacks.map_err(|error| format!("no memory for the threads: {error}"))?;

        let grid = Rc::new(Grid::default());
        let mut threads = Vec::new();
        for cluster_idx in 0..clusters {
            let cluster = Rc::new(Cluster::new(&grid, cluster_idx, launch.shape));
            for (index, stack) in (0..cluster_size * block_threads).zip(&mut stacks) {
                let (block, thread_idx) = (index / block_threads, index % block_threads);
                threads.push(Running::start(launch, stack, Rc::clone(&cluster), block, thread_idx));
            }
        }

        let mut nap = FIRST_NAP;
        while threads.iter().any(|thread| thread.wait.is_some()) {
            let mut polled = false;
            // A warp at a time, because its lanes mostly wait for one another.
            for warp in threads.chunks_mut(WARP_SIZE as usize) {
                polled |= run_warp(warp, &grid);
            }
            if grid.take_progress() {
                nap = FIRST_NAP;
            } else if polled {
                std::thread::sleep(nap);
                nap = LONGEST_NAP.min(2 * nap);
            } else {
                return Err("every thread of a kernel waits at a barrier".into());
            }
        }
        Ok(())
    }
}

/// Runs a warp until none of its lanes gets further. Returns whether any is polling.
fn run_warp(warp: &mut [Running], grid: &Grid) -> bool {
    let mut polls = true;
    loop {
        let mut resumed = false;
        for lane in warp.iter_mut() {
            if lane.wait.is_some_and(|wait| wait.is_over() || (polls && wait.is_poll())) {
                lane.resume(grid);
                resumed = true;
            }
        }
        if !resumed {
            return warp.iter().any(|lane| lane.wait.is_some_and(Wait::is_poll));
        }
        polls = false;
    }
}

struct Running {
    coroutine: Coroutine<(), Wait, (), Stack>,
    /// `None` once it has exited.
    wait: Option<Wait>,
}

impl Running {
    fn start(
        launch: &Launch,
        stack: Stack,
        cluster: Rc<Cluster>,
        block: u32,
        thread_idx: u32,
    ) -> Self {
        let (entry, args) = (launch.entry, launch.args.as_ref().as_ptr());
        let coroutine = Coroutine::with_stack(stack, move |yielder, ()| {
            let place = Place::new(yielder, &cluster, block, thread_idx);
            // SAFETY: `place` and the launch outlive the kernel, and `Launch::new` vouches for it.
            unsafe { entry(Emulated::new(&place), args) };
            place.exit();
        });
        Self { coroutine, wait: Some(Wait::Nothing) }
    }

    fn resume(&mut self, grid: &Grid) {
        self.wait = match self.coroutine.resume(()) {
            CoroutineResult::Yield(wait) => Some(wait),
            CoroutineResult::Return(()) => None,
        };
        if !self.wait.is_some_and(Wait::is_poll) {
            grid.note_progress();
        }
    }
}
