//! Which calls of a group share a launch, and the blocks that each gets.
//!
//! Like any plan, this depends on no address, so that all ranks agree.

use allfuse_kernels::abi::grouped::{MAX_MEMBER_BLOCKS, MAX_MEMBER_TILE_PACKS, MAX_MEMBERS};
use allfuse_kernels::collective::GROUPED;
use allfuse_kernels::hardware::ElementKind;
use arrayvec::ArrayVec;

use super::{Limits, Module, Plan, Route, Variant, Work};
use crate::call::Recipe;
use crate::{Collective, Op};

/// A member has a block for each tile or band, so a longer call would leave no room for others.
pub(crate) const MAX_MEMBER_BYTES: u64 = 128 << 10;
/// What a call of its own costs in a graph, before its first hop.
const LAUNCH_NS: u64 = 1000;
/// The sizes of a block, the best first. The smallest suit the slots of large worlds.
const WARPS: [u32; 5] = [4, 8, 16, 2, 1];

/// An entry point that runs several calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GroupedKernel {
    pub variant: Variant,
    pub element: ElementKind,
}

/// The calls of one launch, in the order of their channels. They have one kernel and one size of block.
pub(crate) type Members = ArrayVec<(Work, Plan), MAX_MEMBERS>;

impl GroupedKernel {
    pub(crate) fn of(module: Module, variant: Variant) -> Self {
        Self { variant, element: module.dtype.kind() }
    }
}

impl Route {
    /// The kernel that runs a module's calls as members, and the module that the kernel belongs to.
    pub(crate) fn grouped(self, module: Module) -> Option<(Module, Variant)> {
        let Module { collective, pattern, .. } = module;
        if collective == Collective::AllReduce || !pattern.0.is_empty() {
            return None;
        }
        let of_any_type =
            collective.definition().is_reduction().then(|| Module::of_any_type(collective));
        [Some(module), of_any_type].into_iter().flatten().find_map(|module| {
            let find = |listing| self.variants(module).find(|variant| variant.listing() == listing);
            Some((module, GROUPED.iter().find_map(find)?))
        })
    }
}

impl Limits {
    /// As many of the calls as can share a launch, from the first on. The communicator must support them.
    pub(crate) fn members<'a>(&self, recipes: impl Iterator<Item = &'a Recipe>) -> Members {
        let mut kernel = None;
        let shares_kernel = |&(work, variant): &(Work, Variant)| {
            let own = GroupedKernel::of(work.module, variant);
            *kernel.get_or_insert(own) == own
        };
        let candidates = recipes.take(MAX_MEMBERS).map_while(|recipe| self.as_candidate(recipe));
        let works = candidates.map_while(remembering(|candidate| self.as_member(candidate)));
        let works = ArrayVec::<_, MAX_MEMBERS>::from_iter(works.take_while(shares_kernel));
        let mut most = Members::new();
        for warps in WARPS {
            if most.len() < works.len() {
                most = std::cmp::max_by_key(self.fit_members(&works, warps), most, Members::len);
            }
        }
        most
    }

    /// A call's work alone, and the module and kernel that it would have as a member.
    fn as_candidate(&self, recipe: &Recipe) -> Option<(Work, Module, Variant)> {
        let &(module, variant) = self.grouped.get(&Module::of(recipe))?;
        // The kernels for any type let the f32 sum behind a mean overflow.
        let may_overflow =
            module.has_any_type() && !recipe.needs_any_type() && recipe.op == Op::Mean;
        (!may_overflow).then(|| (Work::of(recipe, self.world_size as usize), module, variant))
    }

    /// A candidate's work and kernel as a member, unless it should be faster alone.
    fn as_member(
        &self,
        (alone, module, variant): (Work, Module, Variant),
    ) -> Option<(Work, Variant)> {
        let work = Work { module, missing_bytes: 0, ..alone };
        // The members wait for their hops together, so each adds only the time of its bytes.
        let time = |work| self.predict(work, variant.needs());
        let added_ns = time(work).saturating_sub(time(Work { tokens: 1, ..work }));
        let is_faster = || {
            added_ns <= LAUNCH_NS
                || self.rank_paths(alone).next().is_some_and(|(ns, _)| added_ns <= LAUNCH_NS + ns)
        };
        let is_short = (1..=MAX_MEMBER_BYTES).contains(&work.bytes());
        // No member is compressed, which the user may have demanded for this call.
        (is_short && self.allows(alone, variant.needs()) && is_faster()).then_some((work, variant))
    }

    /// The first calls that fit with a block for each tile or band, on the SMs that may wait in place.
    fn fit_members(&self, works: &[(Work, Variant)], warps: u32) -> Members {
        let most_blocks = self.waiting_sms.min(self.sm_count).min(MAX_MEMBER_BLOCKS);
        let fit = remembering(|(work, variant): (Work, Variant)| {
            let plan = self.fit(work, variant, warps).filter(|&plan| {
                work.rounds(plan) == 1 && plan.tile_packs() <= MAX_MEMBER_TILE_PACKS
            })?;
            Some((work, plan, self.most_clusters(work.module, plan).min(most_blocks)))
        });
        let count = |blocks: &mut u32, (work, plan, room): (Work, Plan, u32)| {
            *blocks += plan.clusters;
            (*blocks <= room).then_some((work, plan))
        };
        works.iter().copied().map_while(fit).scan(0, count).collect()
    }
}

/// `function`, which does not run again for its last argument. A group's calls are mostly alike, and
/// planning each would take longer than their launch.
fn remembering<A: Copy + PartialEq, R: Copy>(function: impl Fn(A) -> R) -> impl FnMut(A) -> R {
    let mut last: Option<(A, R)> = None;
    move |argument| match last {
        Some((known, result)) if known == argument => result,
        _ => last.insert((argument, function(argument))).1,
    }
}
