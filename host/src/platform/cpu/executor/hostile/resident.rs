//! A running cluster, and which of its threads sleep.

use std::ops::Range;

use allfuse_kernels::hardware::WARP_SIZE;
use allfuse_kernels::pack::Pack;

use super::atlas::Line;
use super::memory::LaunchId;
use super::puppet::{Kernel, Troupe};

/// A poller wakes when a line that it read changes, and after a nap, to look at the clock.
const FIRST_NAP_NS: u64 = 20_000;
const LONGEST_NAP_NS: u64 = 200_000_000;

pub(super) fn lanes_of(warp: usize) -> Range<usize> {
    warp * WARP_SIZE as usize..(warp + 1) * WARP_SIZE as usize
}

pub(super) struct Resident {
    pub troupe: Troupe,
    pub launch: LaunchId,
    pub cluster: u32,
    pub asleep: Vec<bool>,
    /// What each thread has seen in its current poll.
    pub polled: Vec<Vec<(Line, Pack)>>,
    pub warps: Vec<Warp>,
    /// For each block.
    stalled_until: Vec<u64>,
}

#[derive(Clone, Default)]
pub(super) struct Warp {
    pub is_scheduled: bool,
    /// The naps since it last stored anything.
    pub naps: u32,
    pub nap_ends_ns: Option<u64>,
}

impl Resident {
    pub(super) fn new(kernel: &Kernel, launch: LaunchId, cluster: u32) -> Self {
        let troupe = Troupe::new(kernel, launch, cluster);
        Self {
            launch,
            cluster,
            asleep: vec![false; troupe.threads()],
            polled: vec![Vec::new(); troupe.threads()],
            warps: vec![Warp::default(); troupe.threads() / WARP_SIZE as usize],
            stalled_until: vec![0; kernel.shape.cluster_size as usize],
            troupe,
        }
    }

    pub(super) fn rank(&self) -> usize {
        self.launch.rank.into()
    }

    pub(super) fn can_run(&self, thread: usize) -> bool {
        !self.asleep[thread] && self.troupe.can_act(thread)
    }

    /// The end of the stall of this warp's block.
    pub(super) fn stalled_until(&mut self, warp: usize) -> &mut u64 {
        let block = warp * self.stalled_until.len() / self.warps.len();
        &mut self.stalled_until[block]
    }
}

impl Warp {
    /// Returns the length of a new nap, unless the current one ends sooner.
    pub(super) fn begin_nap(&mut self, now_ns: u64) -> Option<u64> {
        let nap_ns = LONGEST_NAP_NS.min(FIRST_NAP_NS << (3 * self.naps.min(8)));
        if self.nap_ends_ns.is_some_and(|end| end <= now_ns + nap_ns) {
            return None;
        }
        self.nap_ends_ns = Some(now_ns + nap_ns);
        Some(nap_ns)
    }
}
