//! The launch planner: which kernel runs a call, on how many threads.
//!
//! A plan depends only on the call and on limits that all ranks have agreed, so they all make the
//! same one. No plan changes a result's bits.

mod candidates;
mod choice;
mod limits;
mod model;
mod table;
mod variant;

use std::fmt;

use allfuse_kernels::args::Tiling;
use allfuse_kernels::hardware::WARP_SIZE;
use allfuse_kernels::layout::{BOARD_PACKS, MAX_CLUSTER_SIZE, MAX_DATA_THREADS, MAX_TILE_PACKS};
use allfuse_kernels::pack::PACK_BYTES;
use allfuse_kernels::protocol::PullTwoStage;
pub(crate) use limits::{Limits, Residency};
pub(crate) use table::{Bucket, Table, Timed};
pub(crate) use variant::{Path, Variant};

use crate::call::Choice;
use crate::platform::LaunchShape;
use crate::{Call, DType, Error, Pattern, Result, Strategy};

pub(crate) const MAX_WARPS: u32 = MAX_DATA_THREADS / WARP_SIZE;

/// How a call is launched: its strategy and the shape of its grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub(crate) variant: Variant,
    /// The warps of a block that carry data.
    warps: u32,
    cluster_size: u32,
    clusters: u32,
}

impl Plan {
    pub(crate) const BITS: u32 = 22;

    /// The strategy, which is never [`Strategy::Auto`].
    pub fn strategy(&self) -> Strategy {
        self.variant.path().strategy()
    }

    /// The number of blocks in the grid. All are resident at once.
    pub fn blocks(&self) -> usize {
        (self.clusters * self.cluster_size) as usize
    }

    /// The number of blocks that share a row.
    pub fn cluster_size(&self) -> usize {
        self.cluster_size as usize
    }

    /// The number of threads in a block, the control warp included.
    pub fn threads_per_block(&self) -> usize {
        block_threads(self.warps) as usize
    }

    /// The number of 16-byte packs that a thread carries at a time.
    pub fn packs_per_thread(&self) -> usize {
        self.variant.packs() as usize
    }

    pub(crate) fn launch_shape(&self, pdl: bool) -> LaunchShape {
        let Self { clusters, cluster_size, warps, .. } = *self;
        LaunchShape { clusters, cluster_size, block_threads: block_threads(warps), pdl }
    }

    /// The plan in [`Self::BITS`] bits, for a call's header.
    pub(crate) fn to_bits(self) -> u32 {
        let Self { variant, warps, cluster_size, clusters } = self;
        variant.to_bits() | warps << 4 | cluster_size << 9 | clusters << 13
    }

    pub(crate) fn from_bits(bits: u32) -> Option<Self> {
        let field = |first: u32, end: u32| (bits % (1 << end)) >> first;
        let variant = Variant::from_bits(field(0, 4))?;
        Some(Self {
            variant,
            warps: field(4, 9),
            cluster_size: field(9, 13),
            clusters: field(13, Self::BITS),
        })
    }

    fn tile_packs(&self) -> u32 {
        self.warps * WARP_SIZE * self.variant.packs()
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { variant, cluster_size, clusters, .. } = self;
        let (threads, packs) = (self.threads_per_block(), variant.packs());
        let path = variant.path().name();
        write!(f, "{path} on {clusters}x{cluster_size} blocks of {threads} threads x{packs}")
    }
}

fn block_threads(data_warps: u32) -> u32 {
    (data_warps + 1) * WARP_SIZE
}

/// A PTX module: the kernels for one element type and pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Module {
    pub dtype: DType,
    pub pattern: Pattern,
}

impl Module {
    /// Its name in the catalog.
    pub(crate) fn name(self) -> String {
        let basic = if self.has_rows() { "norm" } else { "sum" };
        format!("{}_{}", self.dtype, if self.pattern.is_staged() { "staged" } else { basic })
    }

    /// Whether its kernels give a token's row to one cluster. The others see one flat tensor.
    pub(crate) fn has_rows(self) -> bool {
        self.pattern != Pattern::all_reduce()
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
    tokens: u32,
    row_packs: u32,
    pub registered: Option<Place>,
    /// Whether an output replaces a registered input, which one-stage peers would still be reading.
    pub overwrites_registered: bool,
}

impl Work {
    /// The call's shape is supported.
    pub(crate) fn of(call: &Call, registered: Option<Place>) -> Self {
        let tokens = call.shape.tokens as u32;
        // With no rows only headers are exchanged, which the plain kernels can do.
        let pattern = if tokens > 0 { call.pattern() } else { Pattern::all_reduce() };
        let row_packs = call.shape.row_bytes() as u32 / PACK_BYTES;
        Self {
            module: Module { dtype: call.shape.dtype, pattern },
            tokens,
            row_packs,
            registered,
            overwrites_registered: registered.is_some() && call.overwrites_input(),
        }
    }

    /// How a plan for this work deals it to blocks.
    pub(crate) fn tiling(&self, plan: Plan) -> Tiling {
        let (rows, row_packs, last_row_packs) = if self.module.has_rows() {
            (self.tokens, self.row_packs, self.row_packs)
        } else {
            // In a plain sum rows do not matter, so each tile is made one.
            let tile = plan.tile_packs();
            let rows = self.packs().div_ceil(tile.into()).max(1);
            (rows as u32, tile, (self.packs() - (rows - 1) * u64::from(tile)) as u32)
        };
        let Plan { clusters, cluster_size, warps, .. } = plan;
        let data_threads = warps * WARP_SIZE;
        Tiling { rows, row_packs, last_row_packs, clusters, cluster_size, data_threads }
    }

    /// The number of tiles that a block of the plan works through.
    fn rounds(&self, plan: Plan) -> u32 {
        self.tiling(plan).rows.div_ceil(plan.clusters)
    }

    fn allows(&self, path: Path) -> bool {
        path.is_for(self.module.dtype)
            && !(self.overwrites_registered && path == Path::PullOneStage)
    }

    /// Whether a path is what was asked for. To pull a registered input is to leave it where it is.
    fn is_served(&self, strategy: Strategy, path: Path) -> bool {
        match strategy {
            Strategy::Auto => true,
            Strategy::Pull if self.registered.is_some() => path.reads_in_place(),
            _ => path.strategy() == strategy,
        }
    }

    fn packs(&self) -> u64 {
        u64::from(self.tokens) * u64::from(self.row_packs)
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
                Choice::Strategy(_) => {
                    "a row needs more blocks at once than every rank's GPU holds".into()
                }
                Choice::Plan(plan) => format!("{plan} was made for another call"),
            },
        })
    }

    /// Every plan that fits and wastes no whole warp.
    pub(crate) fn plans(&self, work: Work) -> impl Iterator<Item = Plan> {
        Variant::of(work.module).flat_map(move |variant| {
            let warps = move |&warps: &u32| match work.module.has_rows() {
                true => {
                    let row_warps = work.runs_per_row().div_ceil(variant.packs());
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
            (Path::PullTwoStage, Some(_)) => PullTwoStage::longest_registered_tile(self.world_size),
            _ if path.is_posted() => BOARD_PACKS,
            _ => MAX_TILE_PACKS,
        }
    }

    /// The plan with this kernel and block size, if the workspace and the GPUs can hold it.
    fn fit(&self, work: Work, variant: Variant, warps: u32) -> Option<Plan> {
        let mut plan = Plan { variant, warps, cluster_size: 1, clusters: 1 };
        let is_too_long = plan.tile_packs() > self.longest_tile(work, variant.path());
        if !variant.is_in(work.module) || !work.allows(variant.path()) || is_too_long {
            return None;
        }
        if work.module.has_rows() {
            plan.cluster_size = work.row_packs.div_ceil(plan.tile_packs());
        }
        plan.clusters = self.most_clusters(work.module, plan).min(work.tiling(plan).rows);
        (plan.clusters > 0).then_some(plan)
    }
}
