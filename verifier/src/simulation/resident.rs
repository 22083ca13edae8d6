//! A running cluster, and which of its threads sleep.

use std::ops::Range;

use allfuse_kernels::abi::{Pack, WARP_SIZE};

use crate::model::address_map::Location;
use crate::model::memory::LaunchId;
use crate::model::stepper::{Kernel, SteppedCluster};

/// A polling thread wakes when something that it read changes, or after a backoff to check its
/// deadline.
const FIRST_BACKOFF_NS: u64 = 20_000;
const LONGEST_BACKOFF_NS: u64 = 200_000_000;

pub(super) fn lanes_of(warp: usize) -> Range<usize> {
    warp * WARP_SIZE as usize..(warp + 1) * WARP_SIZE as usize
}

pub(super) struct Resident {
    pub threads: SteppedCluster,
    pub launch: LaunchId,
    pub cluster: u32,
    pub asleep: Vec<bool>,
    /// What each thread has seen in its current poll.
    pub polled: Vec<Vec<(Location, Pack)>>,
    pub warps: Vec<Warp>,
    /// When each block's stall ends.
    stalled_until: Vec<u64>,
}

#[derive(Clone, Default)]
pub(super) struct Warp {
    pub is_scheduled: bool,
    /// How many backoffs have ended since the warp last stored anything. Each is longer than the last.
    pub backoffs: u32,
    pub backoff_ends_ns: Option<u64>,
}

impl Resident {
    pub(super) fn new(kernel: &Kernel, launch: LaunchId, cluster: u32) -> Self {
        let threads = SteppedCluster::new(kernel, launch, cluster);
        Self {
            launch,
            cluster,
            asleep: vec![false; threads.thread_count()],
            polled: vec![Vec::new(); threads.thread_count()],
            warps: vec![Warp::default(); threads.thread_count() / WARP_SIZE as usize],
            stalled_until: vec![0; kernel.launch.cluster_size as usize],
            threads,
        }
    }

    pub(super) fn rank(&self) -> usize {
        self.launch.rank.into()
    }

    pub(super) fn can_run(&self, thread: usize) -> bool {
        !self.asleep[thread] && self.threads.can_act(thread)
    }

    /// The end of the stall of this warp's block.
    pub(super) fn stalled_until(&mut self, warp: usize) -> &mut u64 {
        let block = warp * self.stalled_until.len() / self.warps.len();
        &mut self.stalled_until[block]
    }
}

impl Warp {
    /// Returns the length of a new backoff, unless the current one ends sooner.
    pub(super) fn begin_backoff(&mut self, now_ns: u64) -> Option<u64> {
        let backoff_ns = LONGEST_BACKOFF_NS.min(FIRST_BACKOFF_NS << (3 * self.backoffs.min(8)));
        if self.backoff_ends_ns.is_some_and(|end| end <= now_ns + backoff_ns) {
            return None;
        }
        self.backoff_ends_ns = Some(now_ns + backoff_ns);
        Some(backoff_ns)
    }
}
