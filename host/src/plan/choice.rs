//! The automatic choice among the plans that fit.

use super::{Limits, Plan, Work};
use crate::Strategy;

/// What a second hop's latency is worth in bytes sent.
const HOP_BYTES: u64 = 256 << 10;

impl Limits {
    pub(super) fn choose(&self, work: Work, strategy: Strategy) -> Option<Plan> {
        let strategy = match strategy {
            Strategy::Auto => self.choose_strategy(work),
            forced => forced,
        };
        let plans = self.plans(work).filter(|plan| plan.strategy() == strategy);
        plans.min_by_key(|&plan| {
            let rounds = work.tiling(plan).rows.div_ceil(plan.clusters);
            let per_sm = (plan.blocks() as u32).div_ceil(self.sm_count);
            u64::from(rounds)
                * u64::from(1024 + per_sm * plan.tile_packs() + 64 * plan.variant.packs)
        })
    }

    fn choose_strategy(&self, work: Work) -> Strategy {
        let saved = work.packs() * 16 * u64::from(self.world_size.saturating_sub(2));
        if saved <= HOP_BYTES { Strategy::OneShot } else { Strategy::TwoShot }
    }
}
