//! What tells one kernel from another.

use super::stages::Stages;
use super::workspace::{MAX_TILE_PACKS, STAGING_PACKS};
use crate::hardware::{Constants, ElementKind, Generation, WARP_SIZE};

/// The most ranks.
pub const MAX_WORLD: u32 = 72;
/// The most blocks in a grid. Each has a channel: its own part of every rank's workspace.
pub const MAX_CHANNELS: u32 = 256;
/// The most blocks in a cluster: the portable limit.
pub const MAX_CLUSTER_SIZE: u32 = 8;
/// The most threads of a block that carry data.
pub const MAX_DATA_THREADS: u32 = 512;
/// The most threads of a block: those, the control warp and the clearing warp.
pub const MAX_BLOCK_THREADS: u32 = MAX_DATA_THREADS + 2 * WARP_SIZE;
/// The most packs in a row: 65,536 f32.
pub const MAX_ROW_PACKS: u32 = 16_384;
/// The most loads that a thread has in flight for one step, and so the registers it spends.
pub const MAX_LOADS: usize = 8;

/// The way that packs travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Path {
    /// Through Lamport slots, in one hop.
    OneShot,
    /// Through Lamport slots, in two hops.
    TwoShot,
    /// Read from the peers' staging buffers.
    PostedOneStage,
    /// The same, with the adding shared out.
    PostedTwoStage,
    /// Read from the peers' rings or registered inputs, in a pipeline.
    PullOneStage,
    /// The same, with the adding shared out.
    PullTwoStage,
    /// Read from the peers' buffers, once their flags are up.
    FlaggedOneStage,
    /// The same, with the adding shared out.
    FlaggedTwoStage,
    /// Flagged, and read by each row's owner alone.
    Scatter,
    /// The same, and then the owner's result is read by all.
    Sharded,
    /// Flagged, and not added.
    Gather,
    /// Flagged, one pack for each row.
    Summary,
    /// A scatter of one round, through Lamport slots.
    PushedScatter,
    /// A gather of one round, through Lamport slots.
    PushedGather,
    /// A summary of one round, through Lamport slots.
    PushedSummary,
}

impl Path {
    /// Every path.
    pub const ALL: [Self; 15] = {
        let [a, b, c, d, e, f, g, h] = Self::ALL_REDUCES;
        let [i, j, k, l] = [Self::Scatter, Self::Sharded, Self::Gather, Self::Summary];
        let [m, n, o] = [Self::PushedScatter, Self::PushedGather, Self::PushedSummary];
        [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o]
    };

    /// The paths of an all-reduce.
    pub const ALL_REDUCES: [Self; 8] = [
        Self::OneShot,
        Self::TwoShot,
        Self::PostedOneStage,
        Self::PostedTwoStage,
        Self::PullOneStage,
        Self::PullTwoStage,
        Self::FlaggedOneStage,
        Self::FlaggedTwoStage,
    ];

    /// Whether it stores to the peers' Lamport slots.
    pub const fn pushes(self) -> bool {
        self.broadcasts() || matches!(self, Self::PushedScatter)
    }

    /// Whether it stores one pack to the slots of all peers, which a multicast can do.
    pub const fn broadcasts(self) -> bool {
        matches!(self, Self::OneShot | Self::TwoShot | Self::PushedGather | Self::PushedSummary)
    }

    /// Whether it goes through the staging buffers.
    pub const fn is_posted(self) -> bool {
        matches!(self, Self::PostedOneStage | Self::PostedTwoStage)
    }

    /// Whether it goes through the flagged buffers, which are all that host memory has.
    pub const fn is_flagged(self) -> bool {
        !(self.pushes() || self.is_posted() || self.reads_in_place())
    }

    /// The most packs in a tile that is copied.
    pub const fn longest_tile(self) -> u32 {
        match self {
            Self::PostedOneStage | Self::PostedTwoStage => STAGING_PACKS,
            // On older GPUs a larger block would leave it too few registers.
            Self::PushedGather => MAX_DATA_THREADS / 2,
            _ => MAX_TILE_PACKS,
        }
    }

    /// Whether each row is added by one rank.
    pub const fn has_owners(self) -> bool {
        matches!(self, Self::Scatter | Self::Sharded | Self::PushedScatter)
    }

    /// Whether peers read a registered input where it lies. Other paths copy it like any input.
    pub const fn reads_in_place(self) -> bool {
        matches!(self, Self::PullOneStage | Self::PullTwoStage)
    }

    /// Whether every rank adds all of every tile.
    pub const fn is_one_stage(self) -> bool {
        matches!(
            self,
            Self::OneShot | Self::PostedOneStage | Self::PullOneStage | Self::FlaggedOneStage
        )
    }

    /// Whether it is for long tensors, which should leave the L2 cache to the exchange. Short ones
    /// stay in it, for the next kernel.
    pub const fn streams(self) -> bool {
        self.reads_in_place()
            || matches!(self, Self::PostedTwoStage | Self::Scatter | Self::Sharded | Self::Gather)
    }
}

/// How many tiles a block can work through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rounds {
    /// For decode: no loop, and no fence on the call's path.
    One,
    /// Any number.
    Many,
}

/// The calls that a kernel is built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fusions {
    /// Any set of [`Stages`].
    Any,
    /// The same but the plain all-reduce, which has no rows of its own and so no wide ones.
    Rows,
    /// The plain all-reduce, which has registers to spare.
    None,
    /// The norm in any form, but no experts and no quantiser.
    Norm,
    /// Reductions of tensors of any length, at any address.
    Flat,
    /// Bytes that are only moved.
    Joined,
    /// The norm of rows that are spread over the ranks.
    SplitNorm,
    /// The largest element of such rows.
    Argmax,
}

impl Fusions {
    /// The stages that it has code for.
    pub const fn stages(self) -> Stages {
        match self {
            Self::Any | Self::Rows => Stages::ANY,
            Self::Norm => {
                Stages::union(&[Stages::BIAS, Stages::STRIDED, Stages::NORM, Stages::NORM_FORMS])
            }
            Self::SplitNorm => Stages::union(&[
                Stages::STRIDED,
                Stages::NORM,
                Stages::F32_WEIGHTS,
                Stages::ROUND_BEFORE_WEIGHT,
            ]),
            Self::None | Self::Flat | Self::Joined | Self::Argmax => Stages::NONE,
        }
    }
}

/// A row of the [table of kernels](crate::collective::KERNELS).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// Its entry point is `<element type>__<name>`.
    pub name: &'static str,
    /// Its algorithm.
    pub path: Path,
    /// The number of packs that a thread carries at a time.
    pub packs: u32,
    /// How many tiles a block can work through.
    pub rounds: Rounds,
    /// The calls that it is built for.
    pub fusions: Fusions,
    /// The stages that it has code for: see [`stages_of`].
    pub stages: Stages,
    /// The element types that it is built for.
    pub elements: &'static [ElementKind],
}

impl Kernel {
    /// Whether it is for another collective than the all-reduce of rows.
    pub const fn has_spans(&self) -> bool {
        self.path.has_owners()
            || !matches!(self.fusions, Fusions::Any | Fusions::Rows | Fusions::None)
    }

    /// The number of threads in a block.
    pub const fn block_threads(&self, data_threads: u32) -> u32 {
        let helper_warps = match self.rounds {
            Rounds::One => 2,
            Rounds::Many => 1,
        };
        data_threads + helper_warps * WARP_SIZE
    }

    /// Its launch bound, which decides how many registers a thread may have. For older GPUs the
    /// assembler needs more of them, so there it is no more than the longest tile takes.
    pub fn most_threads(&self, generation: Generation) -> u32 {
        let longest_tile = self.path.longest_tile();
        match generation < Generation::HOPPER {
            true => self.block_threads(MAX_DATA_THREADS.min(longest_tile / self.packs)),
            false => MAX_BLOCK_THREADS,
        }
    }

    /// How many of its largest blocks an SM must hold. With two, the next call can start beside this
    /// one. Only the basic one-shot on two ranks gets by with so few registers.
    pub fn blocks_per_sm(&self, constants: Constants) -> u32 {
        let is_basic = !self.has_spans() && !Stages(constants.stages).has_more_than_norm();
        let is_lean = is_basic && self.path == Path::OneShot && self.rounds == Rounds::One;
        let is_hopper = constants.generation == Generation::HOPPER;
        if is_lean && is_hopper && self.packs == 2 && constants.world_size == 2 { 2 } else { 1 }
    }
}

/// The stages that a kernel has code for. A staging buffer has no room for sums in f32.
pub const fn stages_of(path: Path, fusions: Fusions) -> Stages {
    match path {
        Path::PostedTwoStage => fusions.stages().without(Stages::F32_RESIDUAL),
        _ => fusions.stages(),
    }
}

/// Whether the kernels that are loaded with these constants must be launched in clusters.
pub fn runs_in_clusters(constants: Constants) -> bool {
    Stages(constants.stages).has(Stages::NORM) && constants.generation.has_clusters()
}

/// Whether they need [inboxes](super::layout::private::inbox) instead.
pub fn needs_inboxes(constants: Constants) -> bool {
    !constants.generation.has_clusters() && Stages(constants.stages).has(Stages::NORM)
}
