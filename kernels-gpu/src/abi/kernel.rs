//! What a kernel is compiled for, and the limits of its grid.

use super::needs::{MAX_DATA_THREADS, Needs};
use super::stages::Stages;
use super::{Constants, WARP_SIZE};

/// The most ranks.
pub const MAX_WORLD: u32 = 72;
/// The most blocks in a grid. Each has a channel: its own part of every rank's workspace.
pub const MAX_CHANNELS: u32 = 256;
/// The most blocks in a cluster: the portable limit.
pub const MAX_CLUSTER_SIZE: u32 = 8;
/// The most threads of a block: those that carry data, the control warp and the clearing warp.
pub const MAX_BLOCK_THREADS: u32 = MAX_DATA_THREADS + 2 * WARP_SIZE;
/// The most packs in a row: 65,536 f32.
pub const MAX_ROW_PACKS: u32 = 16_384;
/// The most loads that a thread has in flight for one step, and so the registers it spends.
pub const MAX_LOADS: usize = 8;

/// How many tiles a block can work through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rounds {
    /// For decode: no loop, and no fence on the call's path.
    One,
    /// Any number.
    Many,
}

/// What the code of a kernel knows about itself. All of it is constant, so tests on it fold away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// What its algorithm needs.
    pub needs: Needs,
    /// The number of packs that a thread carries at a time.
    pub packs: u32,
    /// How many tiles a block can work through.
    pub rounds: Rounds,
    /// The stages that it has code for.
    pub stages: Stages,
    /// Whether it reads [`SpanArgs`](super::spans::SpanArgs), as all but the all-reduce of rows do.
    pub has_spans: bool,
    /// Whether it takes an [`Operation`](super::spans::Operation) other than the sum.
    pub has_operation: bool,
}

impl Kernel {
    /// The number of threads in a block.
    pub const fn block_threads(&self, data_threads: u32) -> u32 {
        let helper_warps = match self.rounds {
            Rounds::One => 2,
            Rounds::Many => 1,
        };
        data_threads + helper_warps * WARP_SIZE
    }
}

/// Whether the kernels that are loaded with these constants must be launched in clusters.
pub fn runs_in_clusters(constants: Constants) -> bool {
    constants.stages.contains(Stages::NORM) && constants.generation.has_clusters()
}

/// Whether they need [inboxes](super::layout::private::inbox) in place of clusters.
pub fn needs_inboxes(constants: Constants) -> bool {
    !constants.generation.has_clusters() && constants.stages.contains(Stages::NORM)
}
