//! A call as the planner sees it.

use allfuse_kernels::abi::args::Tiling;
use allfuse_kernels::abi::bands::{Bands, Shares};
use allfuse_kernels::abi::needs::{Adder, Buffers, MAX_TILE_PACKS, Needs};
use allfuse_kernels::abi::stages::Stages;
use allfuse_kernels::abi::{PACK_BYTES, WARP_SIZE};

use super::{Module, Plan, Strategy};
use crate::call::Recipe;
use crate::collective::Flow;
use crate::shape::Extent;
use crate::{Collective, Op, Shape};

/// Where a registered input lies. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RegisteredInput {
    pub page: u32,
    /// From the start of a rank's workspace.
    pub offset: u32,
}

/// What planning needs to know of a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Work {
    pub module: Module,
    /// A flat tensor counts as rows of one pack.
    pub(super) tokens: u32,
    pub(super) row_packs: u32,
    /// The packs of this rank's rows, which in a split norm may be fewer. No plan depends on it.
    pub(super) own_packs: u32,
    /// In a flat scatter each share has tiles of its own, and `tokens` counts one share's. Otherwise 1.
    pub(super) flat_shares: u32,
    /// The number of ranks that the tiling's rows are shared out to. 1 unless the result is scattered.
    pub(super) owners: u32,
    /// The bytes that the last pack of a plain sum lacks.
    pub missing_bytes: u8,
    pub registered: Option<RegisteredInput>,
    /// Whether an output replaces a registered input, which one-stage peers would still be reading.
    pub overwrites_registered: bool,
    /// Whether the path has been chosen already, so that neither the wire that the user demands nor the
    /// size of the communicator's own scratch matters: in the self-test, and in a call of two halves.
    pub has_its_path: bool,
}

impl Work {
    /// The communicator must support the recipe.
    pub(crate) fn of(recipe: &Recipe, world_size: usize) -> Self {
        let (mut module, tokens) = (Module::of(recipe), recipe.extent.shape().tokens);
        let segments = recipe.segments(world_size);
        let packs = |shape: Shape| shape.row_bytes() / PACK_BYTES as usize;
        let (tokens, row_packs, shares) = match (recipe.extent, recipe.definition().flow) {
            (Extent::Rows(_), _) => (tokens, packs(recipe.common_shape()), 1),
            // Ranks differ in their widths, and each sends one pack.
            (_, Flow::Summarized) => (tokens, 1, 1),
            _ => (segments.packs_of_share(), 1, segments.shares),
        };
        let mut missing_bytes = 0;
        if is_plain_sum(recipe) {
            module.collective = Collective::AllReduce;
            missing_bytes = (segments.bytes.wrapping_neg() % PACK_BYTES as usize) as u8;
        }
        // With no rows only headers are exchanged, which the simplest kernels can do.
        if tokens == 0 {
            let keeps_norm = module.collective != Collective::AllReduce;
            module.pattern.0 &= if keeps_norm { Stages::NORM } else { Stages::NONE };
        }
        let row_packs = if tokens > 0 { row_packs as u32 } else { 0 };
        let own_packs =
            recipe.widest.map_or(row_packs, |_| row_packs.min(packs(recipe.extent.shape()) as u32));
        let is_scattered = recipe.definition().flow == Flow::Scattered;
        let owners = if is_scattered && module.has_rows() { world_size } else { shares };
        let (flat_shares, owners) = (shares as u32, owners as u32);
        Self {
            flat_shares,
            owners,
            own_packs,
            missing_bytes,
            ..Self::of_rows(module, tokens as u32, row_packs)
        }
    }

    pub(super) fn of_rows(module: Module, tokens: u32, row_packs: u32) -> Self {
        Self {
            module,
            tokens,
            row_packs,
            own_packs: row_packs,
            flat_shares: 1,
            owners: 1,
            missing_bytes: 0,
            registered: None,
            overwrites_registered: false,
            has_its_path: false,
        }
    }

    pub(super) fn has_streams(&self) -> bool {
        self.module.pattern.0.contains(Stages::HYPER_CONNECTIONS)
    }

    /// How a plan for this work deals it to blocks.
    pub(crate) fn tiling(&self, plan: Plan) -> Tiling {
        let (rows, row_packs, last_row_packs) = if self.module.has_rows() {
            (self.tokens.max(1), self.own_packs, self.own_packs)
        } else {
            // In a plain sum rows do not matter, so each tile is made one.
            let tile = plan.tile_packs();
            let rows = self.packs().div_ceil(tile.into()).max(1);
            let last = (self.packs() - (rows - 1) * u64::from(tile)) as u32;
            (rows as u32 * self.flat_shares, tile, last)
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

    /// How the rows of a plan's tiling are shared out.
    pub(crate) fn shares(&self, plan: Plan) -> Shares {
        let all_rows = self.tiling(plan).rows;
        let rows = all_rows.div_ceil(self.owners);
        Shares { count: all_rows.div_ceil(rows), rows }
    }

    /// The bands of a plan. Where its kernel has none, each row is one.
    pub(crate) fn bands(&self, plan: Plan) -> Bands {
        let most_rows = match plan.variant.needs() {
            Needs { has_bands: false, .. } => 1,
            Needs { adder: Adder::Summaries, .. } => WARP_SIZE,
            // A rank's slots hold one tile: its own row's addends, or else another's result.
            Needs { buffers: Buffers::Lamport, has_second_hop: true, .. } => 1,
            Needs { buffers: Buffers::Lamport, .. } => self.owners,
            _ => MAX_TILE_PACKS / plan.tile_packs(),
        };
        let most_depth = if plan.variant.kernel().has_deep_bands() { most_rows } else { 1 };
        Bands::new(self.shares(plan), plan.clusters, most_rows, most_depth)
    }

    /// The number of tiles, or of bands, that a plan's clusters share among them.
    pub(super) fn steps(&self, plan: Plan) -> u32 {
        if plan.variant.needs().has_bands { self.bands(plan).count } else { self.tiling(plan).rows }
    }

    /// The number of rounds that a block of the plan works through.
    pub(super) fn rounds(&self, plan: Plan) -> u32 {
        self.steps(plan).div_ceil(plan.clusters)
    }

    pub(super) fn allows(&self, needs: Needs) -> bool {
        match needs.buffers {
            Buffers::Ring => needs.has_second_hop || !self.overwrites_registered,
            // The copy engines would read all of the last pack.
            Buffers::Copied => self.missing_bytes == 0,
            _ => true,
        }
    }

    /// Whether a path is what was asked for. To pull a registered input is to leave it where it is.
    pub(super) fn is_served(&self, strategy: Strategy, needs: Needs) -> bool {
        match strategy {
            Strategy::Auto => true,
            Strategy::Pull if needs.buffers == Buffers::Flagged => true,
            Strategy::Pull if self.registered.is_some() => needs.buffers == Buffers::Ring,
            _ => Strategy::of(needs) == strategy,
        }
    }

    pub(super) fn packs(&self) -> u64 {
        u64::from(self.tokens) * u64::from(self.row_packs)
    }

    /// The bytes that a rank has for its peers.
    pub(crate) fn bytes(&self) -> u64 {
        let is_summarized = self.module.flow() == Flow::Summarized;
        u64::from(PACK_BYTES) * if is_summarized { self.tokens.into() } else { self.packs() }
    }
}

/// Whether it is a flat sum that the faster kernels of the all-reduce of rows can take. They give the
/// same bits, at any length and any address of an element, but send only the short form of the header.
fn is_plain_sum(recipe: &Recipe) -> bool {
    (recipe.collective, recipe.op) == (Collective::FlatAllReduce, Op::Sum)
        && !recipe.needs_any_type()
        && recipe.extent.shape().tokens <= Shape::MAX_TOKENS
}
