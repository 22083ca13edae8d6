//! The automatic choice: a measured plan, or else the path whose grid the [model](super::model) finds quickest.

use allfuse_kernels::abi::WARP_SIZE;
use allfuse_kernels::abi::needs::{Adder, Buffers, Needs};
use allfuse_kernels::abi::stages::Stages;
use arrayvec::ArrayVec;

use super::block_size::FEWEST_WARPS;
use super::model::{Fabric, Load};
use super::{Bucket, Limits, Link, Module, Path, Plan, Strategy, Timed, Variant, Work};
use crate::{Collective, Pattern};

impl Limits {
    /// The fastest measured plan that the call can use, if any.
    pub(super) fn look_up(&self, work: Work, strategy: Strategy) -> Option<Plan> {
        let ranking = self.entry_for(work).or_else(|| self.entry_for_flat_sum(work))?;
        let mut allowed = ranking.iter().filter(|timed| work.is_served(strategy, timed.path.needs));
        // A saved plan may have lost its kernel since.
        allowed.find_map(|timed| {
            let was_timed =
                |variant: &Variant| (variant.path(), variant.packs()) == (timed.path, timed.packs);
            self.variants(work.module)
                .filter(was_timed)
                .find_map(|variant| self.fit(work, variant, timed.warps))
        })
    }

    fn entry_for(&self, work: Work) -> Option<&[Timed]> {
        let exact @ Bucket { tokens, .. } = work.bucket();
        let (bucket, ranking) = self.table.range(exact..).next()?;
        (Bucket { tokens, ..*bucket } == exact).then_some(ranking)
    }

    /// A plain all-reduce ignores rows, so a flat sum takes the smallest of its entries that is large enough.
    fn entry_for_flat_sum(&self, work: Work) -> Option<&[Timed]> {
        let Work { module, row_packs, registered, .. } = work;
        if module != Module::all_reduce(module.dtype, Pattern::all_reduce()) || row_packs != 1 {
            return None;
        }
        let elements = |bucket: &Bucket| u64::from(bucket.hidden) * u64::from(bucket.tokens);
        let entries = self.table.iter().filter(|(bucket, _)| {
            (bucket.module, bucket.registered) == (module, registered.is_some())
                && elements(bucket) >= elements(&work.bucket())
        });
        entries.min_by_key(|(bucket, _)| elements(bucket)).map(|(_, ranking)| &ranking[..])
    }

    pub(super) fn choose(&self, work: Work, strategy: Strategy) -> Option<Plan> {
        let paths = self.rank_paths(work).filter(|&(_, path)| work.is_served(strategy, path.needs));
        let avoids_posting = strategy == Strategy::Auto && self.is_posting_slow(work);
        let paths =
            paths.filter(|&(_, path)| !(avoids_posting && path.needs.buffers == Buffers::Staging));
        let mut best: Option<(u64, Plan)> = None;
        for (least_ns, path) in paths {
            // A grid's rounds only add to its path's time, so no later path can win.
            if best.is_some_and(|(ns, _)| ns <= least_ns) {
                break;
            }
            let timed = |plan| (self.predict_in(work.rounds(plan), work, path.needs), plan);
            let both = best.into_iter().chain(self.grid_for(work, path).map(timed));
            best = both.min_by_key(|&(ns, _)| ns);
        }
        best.map(|(_, plan)| plan)
    }

    /// The model does not know that with experts a posted pull takes a third longer, or that over PCIe a
    /// reader that comes too early polls across the link.
    fn is_posting_slow(&self, work: Work) -> bool {
        work.module.pattern.0.intersects(Stages::EXPERTS) || self.route.link == Link::Pcie
    }

    /// The paths that the work can take, each after the model's time for it, fastest first.
    pub(super) fn rank_paths(&self, work: Work) -> impl Iterator<Item = (u64, Path)> + Clone {
        let mut ranked = ArrayVec::<(u64, Variant), { Variant::COUNT }>::new();
        for variant in
            self.variants(work.module).filter(|variant| self.allows(work, variant.needs()))
        {
            if ranked.iter().all(|(_, earlier)| earlier.needs() != variant.needs()) {
                ranked.push((self.predict(work, variant.needs()), variant));
            }
        }
        ranked.sort_unstable_by_key(|&(time, variant)| (time, variant.index()));
        ranked.into_iter().map(|(time, variant)| (time, variant.path()))
    }

    /// The model's time for a path at best, in nanoseconds.
    pub(super) fn predict(&self, work: Work, needs: Needs) -> u64 {
        self.predict_in(0, work, needs)
    }

    /// The same for a grid that takes `rounds`.
    fn predict_in(&self, rounds: u32, work: Work, needs: Needs) -> u64 {
        let (ranks, sm_count) = (self.world_size.into(), self.useful_sms(work).into());
        let (link, has_rows) = (self.route.link, work.module.has_rows());
        let has_shares = has_rows && needs.adder == Adder::RowOwner && !needs.has_second_hop;
        let bytes = work.wire_bytes(needs) / if has_shares { ranks } else { 1 };
        let is_registered = work.registered.is_some();
        let load = Load { bytes, is_registered, has_rows, rounds: rounds.into() };
        let hops = work.risked_hops(needs) + work.coding_hops(needs);
        Fabric { link, ranks, sm_count }.nanoseconds(needs, load) + hops * link.hop_ns()
    }

    /// Few rows are spread over many SMs, and many rows packed into few blocks.
    pub(super) fn grid_for(&self, work: Work, path: Path) -> Option<Plan> {
        // One pack a thread is quicker while each scheduler has at most one warp. With streams it
        // always is, since a thread has registers for those of only one pack while it waits.
        let is_sparse =
            work.packs() <= u64::from(self.useful_sms(work)) * u64::from(FEWEST_WARPS * WARP_SIZE);
        let has_choice = work.module.collective == Collective::AllReduce;
        let fewest_packs = if is_sparse || work.has_streams() || !has_choice { 1 } else { 2 };
        let mut variants = self
            .variants(work.module)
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
