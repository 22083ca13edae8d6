//! The automatic choice among the plans that fit.

use allfuse_kernels::hardware::WARP_SIZE;
use allfuse_kernels::layout::MAX_CLUSTER_SIZE;
use allfuse_kernels::pack::PACK_BYTES;

use super::{Limits, MAX_WARPS, Path, Plan, Variant, Work};
use crate::Strategy;

impl Limits {
    pub(super) fn choose(&self, work: Work, strategy: Strategy) -> Option<Plan> {
        self.shape_for(work, self.path_for(work, strategy))
    }

    fn path_for(&self, work: Work, strategy: Strategy) -> Path {
        let bytes = work.packs() * u64::from(PACK_BYTES);
        let world_size = u64::from(self.world_size);
        let pull = if world_size <= 2 && !work.overwrites_registered {
            Path::PullOneStage
        } else {
            Path::PullTwoStage
        };
        let push = if bytes * world_size.saturating_sub(2) <= 300 << 10 {
            Path::OneShot
        } else {
            Path::TwoShot
        };
        match strategy {
            Strategy::OneShot => Path::OneShot,
            Strategy::TwoShot => Path::TwoShot,
            Strategy::Pull => pull,
            Strategy::Auto if bytes * world_size >= 8 << 20 => pull,
            Strategy::Auto => push,
        }
    }

    /// The grid for a path: few rows are spread over many SMs, and many rows packed into few blocks.
    fn shape_for(&self, work: Work, path: Path) -> Option<Plan> {
        let variants = Variant::of(work.module).filter(|variant| variant.path() == path);
        let fits = variants.filter_map(|variant| {
            let widest = self.warps_for(work, variant);
            // A smaller block has a smaller tile, which may fit in the slots.
            (0..=widest.ilog2())
                .find_map(|halvings| self.fit(work, variant, widest.div_ceil(1 << halvings)))
        });
        // The first has the fewest packs per thread, and so the least latency.
        fits.min_by_key(|&plan| work.tiling(plan).rows.div_ceil(plan.clusters))
    }

    fn warps_for(&self, work: Work, variant: Variant) -> u32 {
        if !work.module.has_rows() {
            let per_sm =
                work.packs().div_ceil((WARP_SIZE * variant.packs() * self.sm_count.max(1)).into());
            return per_sm.clamp(4, MAX_WARPS.into()).next_power_of_two() as u32;
        }
        let row_warps = work.runs_per_row().div_ceil(variant.packs());
        // Each block of a cluster costs a handshake, so only a lone row is worth the largest.
        let worthwhile = if work.tokens == 1 { MAX_CLUSTER_SIZE } else { MAX_CLUSTER_SIZE / 2 };
        let blocks = 1 << (self.sm_count / work.tokens).clamp(1, worthwhile).ilog2();
        let blocks = if variant.path() == Path::TwoShot { (blocks / 2).max(1) } else { blocks };
        row_warps.div_ceil(row_warps.div_ceil(MAX_WARPS).next_power_of_two().max(blocks))
    }
}
