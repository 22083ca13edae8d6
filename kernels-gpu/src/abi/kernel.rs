//! What a kernel is compiled for, and the limits of its grid.

use super::needs::{Adder, Buffers, MAX_DATA_THREADS, Needs};
use super::stages::Stages;
use super::{Constants, WARP_SIZE};

/// The largest world size.
pub const MAX_WORLD: u32 = 72;
/// The most blocks in a grid. Each has a channel: its own part of every rank's workspace.
pub const MAX_CHANNELS: u32 = 256;
/// The most blocks in a cluster: the portable limit.
pub const MAX_CLUSTER_SIZE: u32 = 8;
/// The largest block: the data warps, the control warp and the clearing warp.
pub const MAX_BLOCK_THREADS: u32 = MAX_DATA_THREADS + 2 * WARP_SIZE;
/// The most packs in a row: 65,536 f32.
pub const MAX_ROW_PACKS: u32 = 16_384;
/// The most loads that a thread has in flight for one step. Each holds four registers.
pub const MAX_LOADS: usize = 8;

/// How many tiles a block can work through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rounds {
    /// One tile, for decode: the kernel has no loop, and no fence on its critical path.
    One,
    /// Any number of tiles.
    Many,
}

/// What a kernel's code knows about itself. All of it is constant, so branches on it fold away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// What the kernel's algorithm needs.
    pub needs: Needs,
    /// The number of packs that a thread carries at a time.
    pub packs: u32,
    /// How many tiles a block can work through.
    pub rounds: Rounds,
    /// The stages that the kernel has code for.
    pub stages: Stages,
    /// Whether [`SpanArgs`](super::spans::SpanArgs) is read. False only for the all-reduce of rows.
    pub has_spans: bool,
    /// Whether the kernel takes an [`Operation`](super::spans::Operation) other than the sum.
    pub has_operation: bool,
    /// Whether the element type is the one in [`NumberArgs`](super::numbers::NumberArgs).
    pub has_any_type: bool,
}

impl Kernel {
    /// Whether a [band](super::bands) may have several rows of one share. Of the kernels whose rows
    /// have owners, only the flagged flat ones allow that: a norm takes one row a round, and Lamport
    /// slots hold one.
    pub const fn has_deep_bands(&self) -> bool {
        let has_owners = matches!(self.needs.adder, Adder::RowOwner);
        let is_flagged = matches!(self.needs.buffers, Buffers::Flagged);
        self.needs.has_bands && ((self.has_operation && is_flagged) || !has_owners)
    }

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

/// Whether kernels with these constants use [inboxes](super::layout::private::inbox), not clusters.
pub fn needs_inboxes(constants: Constants) -> bool {
    !constants.generation.has_clusters() && constants.stages.contains(Stages::NORM)
}
