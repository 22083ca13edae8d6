//! The automatic choice: a path by the [model](super::model), then a grid for it.
//!
//! The rules for the grid were fitted on an H100. They are about SMs, so they hold on any fabric.

use allfuse_kernels::abi::kernel::MAX_CLUSTER_SIZE;
use allfuse_kernels::abi::workspace::MAX_TILE_PACKS;
use allfuse_kernels::hardware::{PACK_BYTES, WARP_SIZE};

use super::model::Fabric;
use super::{Limits, Link, MAX_WARPS, Path, Plan, Variant, Work};
use crate::{Collective, Strategy};

/// One for each of an SM's schedulers. Smaller blocks only add handshakes.
const FEWEST_WARPS: u32 = 4;
/// Without clusters, blocks that share a row make a trip through the L2 cache. It takes about as long
/// as one SM needs to receive this much. The figure has not been measured.
const WORTH_A_BLOCK_BYTES: u32 = 32 << 10;

impl Limits {
    pub(super) fn choose(&self, work: Work, strategy: Strategy) -> Option<Plan> {
        let paths = self.rank_paths(work).filter(|&(_, path)| work.is_served(strategy, path));
        let avoids_posting = strategy == Strategy::Auto && self.is_posting_slow(work);
        let paths = paths.filter(|&(_, path)| !(avoids_posting && path.is_posted()));
        let mut plans = paths.filter_map(|(_, path)| self.grid_for(work, path));
        // The model does not know that the widest rows have few Lamport buffers to go round.
        let has_room = |&plan: &Plan| !self.is_wide(work.module, plan) || work.rounds(plan) == 1;
        plans.clone().find(has_room).or_else(|| plans.next())
    }

    /// Beyond what the model knows: with experts a posted pull takes a third longer, and over PCIe a
    /// reader that comes too early polls across the link.
    fn is_posting_slow(&self, work: Work) -> bool {
        work.module.pattern.has_experts() || self.link == Link::Pcie
    }

    /// The paths that the work can take, each after the model's time for it, fastest first.
    pub(super) fn rank_paths(&self, work: Work) -> impl Iterator<Item = (u64, Path)> + Clone {
        let mut paths = Path::ALL.map(|path| (self.predict(work, path), path));
        paths.sort_by_key(|&(time, _)| time);
        let variants = Variant::over(self.link, work.module);
        let has_kernel = move |path| variants.clone().any(|it| it.path() == path);
        paths.into_iter().filter(move |&(_, path)| work.allows(path) && has_kernel(path))
    }

    /// The model's time for a path, in nanoseconds.
    fn predict(&self, work: Work, path: Path) -> u64 {
        let (ranks, sm_count) = (self.world_size.into(), self.useful_sms().into());
        let fabric = Fabric { link: self.link, ranks, sm_count };
        fabric.nanoseconds(path, work.bytes(), work.registered.is_some())
    }

    /// Few rows are spread over many SMs, and many rows packed into few blocks.
    pub(super) fn grid_for(&self, work: Work, path: Path) -> Option<Plan> {
        // One pack a thread is quicker while each scheduler has at most one warp.
        let is_sparse =
            work.packs() <= u64::from(self.useful_sms()) * u64::from(FEWEST_WARPS * WARP_SIZE);
        let has_choice = work.module.collective == Collective::AllReduce;
        let fewest_packs = if is_sparse || !has_choice { 1 } else { 2 };
        let mut variants = Variant::of(work.module)
            .filter(|variant| variant.path() == path && variant.packs() >= fewest_packs);
        let ruled = variants.find_map(|variant| self.fit(work, variant, self.warps(work, variant)));
        // The rule knows neither what a GPU can hold, nor that a kernel has no loop.
        ruled.or_else(|| {
            let plans = self.plans(work).filter(|plan| plan.variant.path() == path);
            let distance = |plan: Plan| plan.warps.abs_diff(self.warps(work, plan.variant));
            plans.min_by_key(|&plan| (work.rounds(plan), distance(plan)))
        })
    }

    fn warps(&self, work: Work, variant: Variant) -> u32 {
        let warp_packs = WARP_SIZE * variant.packs();
        let slot_warps = self.layout.narrow_bytes() / PACK_BYTES / (warp_packs * self.world_size);
        let most = match variant.path() {
            Path::OneShot | Path::PushedScatter => slot_warps,
            Path::PushedGather => {
                (slot_warps / 2).min(Path::PushedGather.longest_tile() / warp_packs)
            }
            // A band should have a row of every rank, if a cluster can then cover the row.
            Path::Scatter | Path::Sharded if work.module.collective.has_shares() => (MAX_TILE_PACKS
                / (warp_packs * self.world_size))
                .max(work.row_packs.div_ceil(warp_packs * MAX_CLUSTER_SIZE))
                .max(FEWEST_WARPS),
            // Small blocks share an SM, and each fills a buffer for a handshake.
            Path::Gather => FEWEST_WARPS,
            path => self.longest_tile(work, path) / warp_packs,
        };
        let most = most.clamp(1, MAX_WARPS);
        if !work.module.has_rows() {
            let per_sm = (work.packs() * u64::from(work.shares))
                .div_ceil(warp_packs.into())
                .div_ceil(self.useful_sms().into());
            let warps = per_sm.clamp(FEWEST_WARPS.into(), MAX_WARPS.into()).next_power_of_two();
            return (warps as u32).min(1 << most.ilog2());
        }
        // Its block reads a whole row of logits, and should have an SM's worth of warps if it can.
        if work.module.collective == Collective::Argmax {
            let share = MAX_WARPS * self.useful_sms() / work.tokens.max(1);
            return 1 << share.clamp(FEWEST_WARPS, MAX_WARPS).ilog2();
        }
        let row_warps = work.row_packs.div_ceil(warp_packs).max(1);
        // Each block of a cluster costs a handshake, so only a lone row is worth the largest.
        let worthwhile = match (variant.path(), work.tokens) {
            _ if self.link == Link::HostMemory => 1,
            _ if !self.arch.generation().has_clusters() => {
                let received = work.row_packs * PACK_BYTES * (self.world_size - 1);
                (received / WORTH_A_BLOCK_BYTES).clamp(1, MAX_CLUSTER_SIZE / 2)
            }
            (Path::OneShot, 1) => MAX_CLUSTER_SIZE,
            _ => row_warps.div_ceil(FEWEST_WARPS).min(MAX_CLUSTER_SIZE / 2),
        };
        let spread = 1 << (self.useful_sms() / work.tokens.max(1)).clamp(1, worthwhile).ilog2();
        row_warps.div_ceil(row_warps.div_ceil(most).next_power_of_two().max(spread))
    }
}
