//! All that the library needs to know of a collective.

use allfuse_kernels::abi::stages::Stages;
use allfuse_kernels::collective::Listing;

use crate::call::Operand;

/// What a collective takes, who holds its tensors, and which kernels run it.
pub struct Definition {
    /// How its data moves between the ranks.
    pub flow: Flow,
    /// Whether it takes bytes of any type, and only moves them.
    pub moves_bytes: bool,
    /// Whether one rank has a part of its own.
    pub has_root: bool,
    /// The stages that a call without a norm may have. `None` if it needs a norm.
    pub without_norm: Option<Stages>,
    /// The stages that a call with a norm may have. `None` if it takes no norm.
    pub with_norm: Option<Stages>,
    /// The part of each tensor that a rank holds.
    pub part: fn(Operand) -> Part,
    /// Whether a kernel runs its calls with these stages. The kernel has code for them all.
    pub is_run_by: fn(&Listing, Stages) -> bool,
}

/// How a collective's data moves, which decides how it is cut up and what it costs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    /// One tensor is combined, or copied.
    Whole,
    /// Each rank adds up its share of the rows.
    Scattered,
    /// Every rank gets each rank's rows.
    Gathered,
    /// The columns are spread over the ranks, which exchange one pack for each row.
    Summarized,
}

/// The part of a tensor that a rank holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    /// All of it.
    Whole,
    /// Its share of the rows.
    Share,
    /// All of it on the root. The other ranks' tensor is ignored.
    OnRoot,
    /// Every rank's rows.
    Gathered,
    /// Its own rows, which may lie at their offset in the gathered tensor.
    BeforeGather,
    /// One element for each row.
    OnePerRow,
    /// None: a call with this tensor is refused.
    Refused,
}

impl Definition {
    /// Whether a call without a norm combines elements by an [`Op`](crate::Op), unless it is of whole rows.
    pub fn is_reduction(&self) -> bool {
        !self.moves_bytes && self.without_norm.is_some() && self.flow != Flow::Summarized
    }

    /// The stages that a call may have, with or without a norm as in `stages`.
    pub fn allowed(&self, stages: Stages) -> Option<Stages> {
        if stages.contains(Stages::NORM) { self.with_norm } else { self.without_norm }
    }
}
