//! Measured plans, which overrule the model.

use super::{Module, Path, Plan, Work};

/// The calls that an entry is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Bucket {
    pub module: Module,
    pub hidden: u32,
    pub registered: bool,
    /// The bucket takes the token counts above the previous bucket's, up to this.
    pub tokens: u32,
}

/// A plan without its kernel and its number of clusters, which follow from each call's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Timed {
    pub path: Path,
    pub packs: u32,
    pub warps: u32,
    pub nanoseconds: u64,
}

impl Timed {
    pub(crate) fn new(plan: Plan, nanoseconds: u64) -> Self {
        let Plan { variant, warps, .. } = plan;
        Self { path: variant.path(), packs: variant.packs(), warps, nanoseconds }
    }
}

/// For each bucket, the best plan of each path that was timed, fastest first.
pub(crate) type Table = std::collections::BTreeMap<Bucket, Vec<Timed>>;

impl Work {
    /// The smallest bucket that takes the work.
    pub(crate) fn bucket(self) -> Bucket {
        let Self { module, tokens, row_packs, .. } = self;
        let hidden = row_packs * module.dtype.per_pack() as u32;
        Bucket { module, hidden, registered: self.registered.is_some(), tokens }
    }
}
