//! The few plans that are worth timing.

use std::collections::HashSet;

use allfuse_kernels::abi::needs::Buffers;

use super::{Limits, Plan, Work};

/// A path that the model puts this many times behind the best would not win on any fabric.
const HOPELESS: u64 = 4;
/// On some cards the SMs cross PCIe at a tenth of the model's rate, and from here the copy engines win there.
const SHORTEST_COPY: u64 = 128 << 10;
const GRIDS_PER_PATH: usize = 6;

impl Limits {
    /// The likeliest plans come first: the automatic grid of each path, then those nearest to them.
    pub(crate) fn candidates(&self, work: Work) -> Vec<Plan> {
        let paths = self.rank_paths(work);
        let Some((best, best_path)) = paths.clone().next() else { return Vec::new() };
        // The timed data always compresses, so only the model can weigh the risk that a call's does not.
        let is_worth_the_risk = best_path.needs.compresses;
        let paths =
            paths.filter(|(_, path)| is_worth_the_risk || work.risked_hops(path.needs) == 0);
        let copies_may_win = self.route.link.is_slow() && work.bytes() >= SHORTEST_COPY;
        let hopeful = paths.filter(|&(time, path)| {
            time <= HOPELESS * best || (copies_may_win && path.needs.buffers == Buffers::Copied)
        });
        let automatic = hopeful.filter_map(|(_, path)| self.grid_for(work, path));
        let mut plans: Vec<_> =
            automatic.flat_map(|plan| self.neighbours(work, plan).enumerate()).collect();
        plans.sort_by_key(|&(nearness, _)| nearness);
        plans.into_iter().map(|(_, plan)| plan).collect()
    }

    /// A plan, then others on its path that take no more rounds, or not many more.
    fn neighbours(&self, work: Work, centre: Plan) -> impl Iterator<Item = Plan> {
        let is_rival = |plan: &Plan| {
            plan.variant.path() == centre.variant.path()
                && 2 * work.rounds(*plan) <= 3 * work.rounds(centre)
        };
        let mut plans: Vec<_> = self.plans(work).filter(is_rival).collect();
        // A table names no kernel, and gives the first that fits a grid: the one without a loop.
        let mut grids = HashSet::new();
        plans.retain(|plan| grids.insert((plan.variant.packs(), plan.warps)));
        let doublings = |plan: &Plan| plan.tile_packs().next_power_of_two().ilog2();
        plans.sort_by_key(|plan| {
            (doublings(plan).abs_diff(doublings(&centre)) + u32::from(*plan != centre)) * 2
                + u32::from(plan.variant != centre.variant) * 3
        });
        plans.into_iter().take(GRIDS_PER_PATH)
    }
}
