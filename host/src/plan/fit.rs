//! The plans that the workspace and the GPUs can hold.

use allfuse_kernels::abi::WARP_SIZE;
use allfuse_kernels::abi::kernel::MAX_CLUSTER_SIZE;
use allfuse_kernels::abi::needs::{Buffers, Needs};
use allfuse_kernels::abi::stages::Stages;
use allfuse_kernels::abi::workspace::{longest_registered_tile, longest_tile_of_f32_sums};

use super::{Choice, Limits, MAX_WARPS, Plan, Strategy, Variant, Wire, Work};
use crate::{Arch, Error, Result};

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
                    format!("{} has no {strategy} strategy for this call", work.module.collective)
                }
                Choice::Strategy(_) => {
                    "a row needs more blocks at once than every rank's GPU holds".into()
                }
                Choice::Plan(plan) => format!("{plan} was made for another call"),
            },
        })
    }

    /// Whether a strategy can take the module's calls of any length.
    pub(super) fn has_strategy(&self, work: Work, strategy: Strategy) -> bool {
        let mut for_any_length =
            self.variants(work.module).filter(|variant| !variant.is_one_round());
        for_any_length.any(|variant| work.is_served(strategy, variant.needs()))
    }

    /// Every plan that fits and wastes no whole warp.
    pub(crate) fn plans(&self, work: Work) -> impl Iterator<Item = Plan> {
        self.variants(work.module).flat_map(move |variant| {
            let warps =
                move |&warps: &u32| match work.module.has_rows() && !work.module.scans_rows() {
                    true => {
                        let row_warps =
                            work.row_packs.div_ceil(WARP_SIZE).div_ceil(variant.packs()).max(1);
                        let splits = (0..=MAX_CLUSTER_SIZE.ilog2()).map(|log| 1 << log);
                        splits.map(|blocks| row_warps.div_ceil(blocks)).any(|even| even == warps)
                    }
                    false => warps.is_power_of_two(),
                };
            (1..=MAX_WARPS).filter(warps).filter_map(move |warps| self.fit(work, variant, warps))
        })
    }

    /// Whether the work may take a path. [`Wire::Lossless`] allows a raw one only if no other fits.
    pub(super) fn allows(&self, work: Work, needs: Needs) -> bool {
        let must_try = self.route.wire == Wire::Lossless && !needs.compresses && !work.has_its_path;
        let fits_compressed = |variant: Variant| {
            variant.needs().compresses && self.fit(work, variant, variant.most_warps()).is_some()
        };
        let is_barred = needs.buffers == Buffers::Copied && !self.route.has_copy_engines;
        work.allows(needs)
            && !is_barred
            && !(must_try && self.variants(work.module).any(fits_compressed))
    }

    pub(super) fn longest_tile(&self, work: Work, needs: Needs) -> u32 {
        let has_ring_of_sums = needs.buffers == Buffers::Ring && needs.has_second_hop;
        if has_ring_of_sums && work.module.pattern.0.contains(Stages::F32_RESIDUAL) {
            longest_tile_of_f32_sums(self.world_size)
        // Older GPUs lack the registers for such blocks: see `Kernel::most_threads`.
        } else if has_ring_of_sums && work.registered.is_some() && self.arch >= Arch::Sm90 {
            longest_registered_tile(self.world_size)
        } else {
            needs.longest_tile
        }
    }

    /// The plan with this kernel and block size, if the workspace and the GPUs can hold it.
    pub(super) fn fit(&self, work: Work, variant: Variant, warps: u32) -> Option<Plan> {
        let is_multicast = self.multicast.suits(variant.needs(), self.world_size, work.bytes());
        let mut plan = Plan { variant, warps, cluster_size: 1, clusters: 1, is_multicast };
        let is_too_long = plan.tile_packs() > self.longest_tile(work, variant.needs())
            || warps > variant.most_warps();
        if !self.allows(work, variant.needs()) || is_too_long {
            return None;
        }
        if work.module.has_rows() {
            plan.cluster_size = work.row_packs.div_ceil(plan.tile_packs()).max(1);
        }
        let has_scratch = || work.has_its_path || self.chunk_rows(work.tiling(plan).row_packs) > 0;
        if variant.is_copied() && !has_scratch() {
            return None;
        }
        plan.clusters = self.most_clusters(work.module, plan).min(self.widest_grid(work, plan));
        if plan.clusters == 0 {
            return None;
        }
        let steps = work.steps(plan);
        let has_rounds = plan.clusters < steps;
        plan.clusters = plan.clusters.min(steps);
        // Where narrower tiles exist, they would keep more than one cluster's channels busy.
        let is_starved = has_rounds
            && self.is_wide(work.module, plan)
            && 2 * plan.cluster_size <= MAX_CLUSTER_SIZE
            && plan.warps > 1;
        let lacks_a_loop = has_rounds && variant.is_one_round();
        (!lacks_a_loop && !is_starved).then_some(plan)
    }
}
