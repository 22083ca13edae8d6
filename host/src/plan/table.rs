//! Measured plans, which overrule the model.

use super::{Limits, Module, Plan, Variant, Work};
use crate::Strategy;

/// The calls that an entry is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Bucket {
    pub module: Module,
    pub hidden: u32,
    pub registered: bool,
    /// It takes the token counts above the previous bucket's, up to this.
    pub tokens: u32,
}

/// A plan without its number of clusters, which follows from each call's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Timed {
    pub variant: Variant,
    pub warps: u32,
    pub nanoseconds: u64,
}

impl Timed {
    pub(crate) fn new(plan: Plan, nanoseconds: u64) -> Self {
        Self { variant: plan.variant, warps: plan.warps, nanoseconds }
    }
}

/// For each bucket, the best plan of each path that was timed, fastest first.
pub(crate) type Table = std::collections::BTreeMap<Bucket, Vec<Timed>>;

impl Limits {
    /// The fastest measured plan that the call can use, if any.
    pub(super) fn look_up(&self, work: Work, strategy: Strategy) -> Option<Plan> {
        let Work { module, tokens, row_packs, .. } = work;
        let hidden = row_packs * module.dtype.per_pack() as u32;
        let exact = Bucket { module, hidden, registered: work.registered.is_some(), tokens };
        let (bucket, ranking) = self.table.range(exact..).next()?;
        if (Bucket { tokens, ..*bucket }) != exact {
            return None;
        }
        let mut allowed =
            ranking.iter().filter(|timed| work.is_served(strategy, timed.variant.path()));
        allowed.find_map(|timed| self.fit(work, timed.variant, timed.warps))
    }
}
