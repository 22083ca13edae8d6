//! The collectives. Each file has the [`Definition`] of one, and the calls that make it.
//!
//! Checks, planning, tuning and messages follow from the definitions, and name no collective but
//! the all-reduce of rows.

mod all_gather;
mod all_reduce;
mod argmax;
mod broadcast;
mod definition;
mod flat_all_reduce;
mod reduce;
mod reduce_scatter;
mod sharded_norm;
mod split_norm;

use allfuse_kernels::abi::spans::Operation;
use strum::{Display, VariantArray};

pub use self::definition::{Definition, Flow, Part};

/// A kind of [`Call`](crate::Call). All but the first have kernels that load only on request: see
/// [`Config::collective`](crate::Config::collective).
///
/// A rank's *share* of some rows is [`Communicator::share`](crate::Communicator::share). Without a
/// norm, tensors need only be aligned to their elements, and an input has fewer than 2^34 bytes.
/// After a [`Fault`](crate::Fault), floats are NaN, and each byte of an integer or of moved data is 0xFF.
// Tuning files hold the printed names.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash, VariantArray)]
#[strum(serialize_all = "kebab-case")]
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
    pub const ALL: &[Self] = Self::VARIANTS;

    pub(crate) const fn definition(self) -> &'static Definition {
        match self {
            Self::AllReduce => &all_reduce::DEFINITION,
            Self::FlatAllReduce => &flat_all_reduce::DEFINITION,
            Self::AllGather => &all_gather::DEFINITION,
            Self::Broadcast => &broadcast::DEFINITION,
            Self::Reduce => &reduce::DEFINITION,
            Self::ReduceScatter => &reduce_scatter::DEFINITION,
            Self::ShardedNorm => &sharded_norm::DEFINITION,
            Self::SplitNorm => &split_norm::DEFINITION,
            Self::Argmax => &argmax::DEFINITION,
        }
    }
}

/// How a reduction without a norm combines the ranks' values.
///
/// f64 is combined in f64. Integers wrap, and their mean is the wrapped sum over the number of ranks,
/// rounded towards zero. In FP8 a finite result saturates.
#[derive(Clone, Copy, Debug, Default, Display, PartialEq, Eq, Hash, VariantArray)]
#[strum(serialize_all = "kebab-case")]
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
    /// In f32 with ranks ascending, and rounded once.
    Product,
}

impl Op {
    /// Every operation.
    pub const ALL: &[Self] = Self::VARIANTS;

    pub(crate) fn operation(self) -> Operation {
        match self {
            Self::Sum => Operation::Sum,
            Self::Mean => Operation::Mean,
            Self::Max => Operation::Max,
            Self::Min => Operation::Min,
            Self::Product => Operation::Product,
        }
    }
}
