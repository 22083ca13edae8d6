//! The automatic choice: a path by the [model](super::model), then a grid for it.

use allfuse_kernels::hardware::WARP_SIZE;

use super::block_size::FEWEST_WARPS;
use super::model::Fabric;
use super::{Limits, Link, Path, Plan, Variant, Work};
use crate::{Collective, Strategy};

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
    pub(super) fn predict(&self, work: Work, path: Path) -> u64 {
        let (ranks, sm_count) = (self.world_size.into(), self.useful_sms(work).into());
        let fabric = Fabric { link: self.link, ranks, sm_count };
        // The root of a reduce does all that a rank of an all-reduce does, and the others wait for it.
        let is_rooted = path == Path::Scatter && work.module.collective == Collective::Reduce;
        let path = if is_rooted { Path::FlaggedOneStage } else { path };
        fabric.nanoseconds(path, work.bytes(), work.registered.is_some())
    }

    /// Few rows are spread over many SMs, and many rows packed into few blocks.
    pub(super) fn grid_for(&self, work: Work, path: Path) -> Option<Plan> {
        // One pack a thread is quicker while each scheduler has at most one warp.
        let is_sparse =
            work.packs() <= u64::from(self.useful_sms(work)) * u64::from(FEWEST_WARPS * WARP_SIZE);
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
}
