//! The launch planner: which kernel runs a call, on how many threads.
//!
//! A plan depends only on the call and on limits that all ranks have agreed, so they all make the
//! same one. No plan changes a result's bits.

mod block_size;
mod broadcast;
mod candidates;
mod choice;
mod limits;
mod link;
mod model;
mod module;
mod table;
mod variant;
mod waiting;

use std::fmt;

use allfuse_kernels::abi::args::Tiling;
pub(crate) use allfuse_kernels::abi::kernel::Path;
use allfuse_kernels::abi::kernel::{MAX_CLUSTER_SIZE, MAX_DATA_THREADS};
use allfuse_kernels::abi::stages::Stages;
use allfuse_kernels::abi::workspace::{longest_registered_tile, longest_tile_of_f32_sums};
use allfuse_kernels::hardware::{PACK_BYTES, WARP_SIZE};
pub(crate) use broadcast::Multicast;
pub(crate) use limits::{Limits, Residency, Sms};
pub(crate) use link::Link;
pub(crate) use module::Module;
pub(crate) use table::{Bucket, Table, Timed};
pub(crate) use variant::{Variant, path_name};

use crate::call::Choice;
use crate::platform::LaunchShape;
use crate::{Arch, Broadcast, Call, Collective, Error, Pattern, Result, Shape, Strategy};

pub(crate) const MAX_WARPS: u32 = MAX_DATA_THREADS / WARP_SIZE;

/// How a call is launched: its strategy and the shape of its grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub(crate) variant: Variant,
    /// The warps of a block that carry data.
    warps: u32,
    cluster_size: u32,
    clusters: u32,
    pub(crate) is_multicast: bool,
}

impl Plan {
    pub(crate) const BITS: u32 = 22;

    /// The strategy, which is never [`Strategy::Auto`]. Through host memory and in the other
    /// [`Collective`]s it tells the number of hops, except that a long flat all-reduce or reduce with
    /// peer access is a [`Strategy::Pull`].
    pub fn strategy(&self) -> Strategy {
        variant::strategy_of(self.variant.path())
    }

    /// How it sends one pack to all ranks. A pull sends none, and counts as unicast.
    pub fn broadcast(&self) -> Broadcast {
        if self.is_multicast { Broadcast::Multicast } else { Broadcast::Unicast }
    }

    /// The number of blocks in the grid. All are resident at once.
    pub fn blocks(&self) -> usize {
        (self.clusters * self.cluster_size) as usize
    }

    /// The number of blocks that share a row.
    pub fn cluster_size(&self) -> usize {
        self.cluster_size as usize
    }

    /// The number of threads in a block, those that carry no data included.
    pub fn threads_per_block(&self) -> usize {
        self.block_threads() as usize
    }

    /// The number of 16-byte packs that a thread carries at a time.
    pub fn packs_per_thread(&self) -> usize {
        self.variant.packs() as usize
    }

    pub(crate) fn launch_shape(&self, pdl: bool) -> LaunchShape {
        let Self { clusters, cluster_size, .. } = *self;
        LaunchShape { clusters, cluster_size, block_threads: self.block_threads(), pdl }
    }

    /// The plan in [`Self::BITS`] bits, for a call's header.
    pub(crate) fn to_bits(self) -> u32 {
        let Self { variant, warps, cluster_size, clusters, is_multicast } = self;
        let grid =
            (warps - 1) | (cluster_size - 1) << 4 | clusters << 7 | u32::from(is_multicast) << 16;
        variant.index() as u32 | grid << Variant::BITS
    }

    pub(crate) fn from_bits(bits: u32) -> Option<Self> {
        let field = |first: u32, end: u32| ((bits >> Variant::BITS) % (1 << end)) >> first;
        Some(Self {
            variant: Variant::from_index((bits % (1 << Variant::BITS)) as usize)?,
            warps: field(0, 4) + 1,
            cluster_size: field(4, 7) + 1,
            clusters: field(7, 16),
            is_multicast: field(16, 17) != 0,
        })
    }

    fn block_threads(&self) -> u32 {
        self.variant.kernel().block_threads(self.warps * WARP_SIZE)
    }

    pub(crate) fn tile_packs(&self) -> u32 {
        self.warps * self.variant.warp_packs()
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { variant, cluster_size, clusters, .. } = self;
        let (threads, packs) = (self.threads_per_block(), variant.packs());
        let path = path_name(variant.path());
        write!(f, "{path} on {clusters}x{cluster_size} blocks of {threads} threads x{packs}")
    }
}

/// Where a registered input lies, which is the same on every rank.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub page: u32,
    /// From the start of a rank's workspace.
    pub offset: u32,
}

/// What planning needs to know of a call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    pub module: Module,
    /// A flat tensor counts as rows of one pack.
    tokens: u32,
    row_packs: u32,
    /// The tokens are of one share, if each rank has its own tiles of a flat tensor.
    shares: u32,
    pub registered: Option<Place>,
    /// Whether an output replaces a registered input, which one-stage peers would still be reading.
    pub overwrites_registered: bool,
}

impl Work {
    /// The call is supported.
    pub(crate) fn of(call: &Call, world_size: usize, registered: Option<Place>) -> Self {
        let (collective, Shape { tokens, dtype, .. }) = (call.collective, call.shape);
        let segments = call.segments(world_size);
        let (tokens, row_packs, shares) = match collective {
            Collective::ReduceScatter if call.is_flat() => {
                (segments.packs_each(), 1, segments.count)
            }
            _ if call.is_flat() => (segments.count * segments.packs_each(), 1, 1),
            // Ranks differ in their widths, and each sends one pack.
            Collective::Argmax => (tokens, 1, 1),
            _ => (tokens, call.shape.row_bytes() / PACK_BYTES as usize, 1),
        };
        // With no rows only headers are exchanged, which the simplest kernels can do.
        let pattern = match call.pattern() {
            pattern if tokens > 0 => pattern,
            pattern if collective != Collective::AllReduce && pattern.0.has(Stages::NORM) => {
                Pattern::fused()
            }
            _ => Pattern::all_reduce(),
        };
        Self {
            module: Module { collective, dtype, pattern },
            tokens: tokens as u32,
            row_packs: if tokens > 0 { row_packs as u32 } else { 0 },
            shares: shares as u32,
            registered,
            overwrites_registered: registered.is_some() && call.overwrites_input(),
        }
    }

    /// How a plan for this work deals it to blocks.
    pub(crate) fn tiling(&self, plan: Plan) -> Tiling {
        let (rows, row_packs, last_row_packs) = if self.module.has_rows() {
            (self.tokens.max(1), self.row_packs, self.row_packs)
        } else {
            // In a plain sum rows do not matter, so each tile is made one.
            let tile = plan.tile_packs();
            let rows = self.packs().div_ceil(tile.into()).max(1);
            let last = (self.packs() - (rows - 1) * u64::from(tile)) as u32;
            (rows as u32 * self.shares, tile, last)
        };
        let Plan { clusters, cluster_size, warps, .. } = plan;
        let data_threads = warps * WARP_SIZE;
        let per_element = 1.0 / (row_packs * self.module.dtype.per_pack() as u32) as f32;
        Tiling {
            rows,
            row_packs,
            last_row_packs,
            clusters,
            cluster_size,
            data_threads,
            per_element,
        }
    }

    /// The number of tiles that a block of the plan works through.
    fn rounds(&self, plan: Plan) -> u32 {
        self.tiling(plan).rows.div_ceil(plan.clusters)
    }

    fn allows(&self, path: Path) -> bool {
        !(self.overwrites_registered && path == Path::PullOneStage)
    }

    /// Whether a path is what was asked for. To pull a registered input is to leave it where it is.
    fn is_served(&self, strategy: Strategy, path: Path) -> bool {
        match strategy {
            Strategy::Auto => true,
            Strategy::Pull if path.is_flagged() => true,
            Strategy::Pull if self.registered.is_some() => path.reads_in_place(),
            _ => variant::strategy_of(path) == strategy,
        }
    }

    fn packs(&self) -> u64 {
        u64::from(self.tokens) * u64::from(self.row_packs)
    }

    /// What a rank has for its peers. Of a split norm's row that is one pack.
    fn bytes(&self) -> u64 {
        let is_summed_up = self.module.collective == Collective::SplitNorm;
        u64::from(PACK_BYTES) * if is_summed_up { self.tokens.into() } else { self.packs() }
    }

    fn runs_per_row(&self) -> u32 {
        self.row_packs.div_ceil(WARP_SIZE)
    }
}

impl Limits {
    /// The plan that a call runs with.
    pub(crate) fn plan(&self, work: Work, choice: Choice) -> Result<Plan> {
        let plan = match choice {
            Choice::Strategy(strategy) => {
                self.look_up(work, strategy).or_else(|| self.choose(work, strategy))
            }
            Choice::Plan(plan) => {
                self.fit(work, plan.variant, plan.warps).filter(|&fit| fit == plan)
            }
        };
        plan.ok_or_else(|| Error::UnsupportedPlan {
            reason: match choice {
                Choice::Strategy(strategy) if !self.has_strategy(work, strategy) => {
                    format!("{} has no {strategy} strategy", work.module.collective)
                }
                Choice::Strategy(_) => {
                    "a row needs more blocks at once than every rank's GPU holds".into()
                }
                Choice::Plan(plan) => format!("{plan} was made for another call"),
            },
        })
    }

    fn has_strategy(&self, work: Work, strategy: Strategy) -> bool {
        Variant::over(self.link, work.module)
            .any(|variant| work.is_served(strategy, variant.path()))
    }

    /// Every plan that fits and wastes no whole warp.
    pub(crate) fn plans(&self, work: Work) -> impl Iterator<Item = Plan> {
        Variant::over(self.link, work.module).flat_map(move |variant| {
            let warps = move |&warps: &u32| match work.module.has_rows()
                && work.module.collective != Collective::Argmax
            {
                true => {
                    let row_warps = work.runs_per_row().div_ceil(variant.packs()).max(1);
                    let splits = (0..=MAX_CLUSTER_SIZE.ilog2()).map(|log| 1 << log);
                    splits.map(|blocks| row_warps.div_ceil(blocks)).any(|even| even == warps)
                }
                false => warps.is_power_of_two(),
            };
            (1..=MAX_WARPS).filter(warps).filter_map(move |warps| self.fit(work, variant, warps))
        })
    }

    fn longest_tile(&self, work: Work, path: Path) -> u32 {
        match (path, work.registered) {
            (Path::PullTwoStage, _) if work.module.pattern.0.has(Stages::F32_RESIDUAL) => {
                longest_tile_of_f32_sums(self.world_size)
            }
            // Older GPUs lack the registers for such blocks: see `Kernel::most_threads`.
            (Path::PullTwoStage, Some(_)) if self.arch >= Arch::Sm90 => {
                longest_registered_tile(self.world_size)
            }
            _ => path.longest_tile(),
        }
    }

    /// The plan with this kernel and block size, if the workspace and the GPUs can hold it.
    fn fit(&self, work: Work, variant: Variant, warps: u32) -> Option<Plan> {
        let is_multicast = self.multicast.suits(variant.path(), self.world_size, work.bytes());
        let mut plan = Plan { variant, warps, cluster_size: 1, clusters: 1, is_multicast };
        let is_too_long = plan.tile_packs() > self.longest_tile(work, variant.path());
        if !work.module.has(variant.kernel()) || !work.allows(variant.path()) || is_too_long {
            return None;
        }
        if work.module.has_rows() {
            plan.cluster_size = work.row_packs.div_ceil(plan.tile_packs()).max(1);
        }
        let rows = work.tiling(plan).rows;
        plan.clusters =
            self.most_clusters(work.module, plan).min(rows).min(self.widest_grid(work, plan));
        let has_rounds = plan.clusters < rows;
        // Where narrower tiles exist, they would keep more than one cluster's channels busy.
        let is_starved = has_rounds
            && self.is_wide(work.module, plan)
            && 2 * plan.cluster_size <= MAX_CLUSTER_SIZE
            && plan.warps > 1;
        let fits = plan.clusters > 0 && !(has_rounds && variant.is_one_round()) && !is_starved;
        fits.then_some(plan)
    }
}
