//! The kinds of call, and the operations of those that reduce.

use std::fmt;

use allfuse_kernels::abi::spans::Operation;

/// A kind of [`Call`](crate::Call). All but the first have kernels that load only on request: see
/// [`Config::collective`](crate::Config::collective).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Collective {
    /// [`Call::all_reduce`](crate::Call::all_reduce) and [`Call::fused`](crate::Call::fused).
    AllReduce,
    /// [`Call::flat_all_reduce`](crate::Call::flat_all_reduce).
    FlatAllReduce,
    /// [`Call::all_gather`](crate::Call::all_gather) and
    /// [`Call::all_gather_columns`](crate::Call::all_gather_columns).
    AllGather,
    /// [`Call::broadcast`](crate::Call::broadcast).
    Broadcast,
    /// [`Call::reduce`](crate::Call::reduce).
    Reduce,
    /// [`Call::reduce_scatter`](crate::Call::reduce_scatter) and
    /// [`Call::reduce_scatter_norm`](crate::Call::reduce_scatter_norm).
    ReduceScatter,
    /// [`Call::sharded_norm`](crate::Call::sharded_norm).
    ShardedNorm,
    /// [`Call::split_norm`](crate::Call::split_norm).
    SplitNorm,
    /// [`Call::argmax`](crate::Call::argmax).
    Argmax,
}

impl Collective {
    /// Every collective.
    pub const ALL: &[Self] = &[
        Self::AllReduce,
        Self::FlatAllReduce,
        Self::AllGather,
        Self::Broadcast,
        Self::Reduce,
        Self::ReduceScatter,
        Self::ShardedNorm,
        Self::SplitNorm,
        Self::Argmax,
    ];

    /// Whether it takes bytes of any type, and only moves them.
    pub(crate) fn only_moves(self) -> bool {
        matches!(self, Self::AllGather | Self::Broadcast)
    }

    pub(crate) fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce)
    }

    /// Whether each rank has a share of the rows.
    pub(crate) fn has_shares(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::ShardedNorm)
    }
}

/// Tuning files hold these names.
impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::AllReduce => "all-reduce",
            Self::FlatAllReduce => "flat-all-reduce",
            Self::AllGather => "all-gather",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::ReduceScatter => "reduce-scatter",
            Self::ShardedNorm => "sharded-norm",
            Self::SplitNorm => "split-norm",
            Self::Argmax => "argmax",
        })
    }
}

/// How a reduction without a norm combines the ranks' values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// In f32 with ranks ascending, and rounded once.
    #[default]
    Sum,
    /// That f32 sum over the number of ranks, rounded to the element type. The sum cannot overflow,
    /// so the mean of finite values is finite.
    Mean,
    /// The largest. A NaN is passed on, and +0 is above -0.
    Max,
    /// The least. A NaN is passed on, and -0 is below +0.
    Min,
}

impl Op {
    /// Every operation.
    pub const ALL: &[Self] = &[Self::Sum, Self::Mean, Self::Max, Self::Min];

    pub(super) fn operation(self) -> Operation {
        match self {
            Self::Sum => Operation::Sum,
            Self::Mean => Operation::Mean,
            Self::Max => Operation::Max,
            Self::Min => Operation::Min,
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::Max => "max",
            Self::Min => "min",
        })
    }
}
