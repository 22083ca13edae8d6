//! The description of one collective call.

mod norm;
mod tensors;

use std::fmt;

pub use norm::RmsNorm;

use crate::{DeviceAddress, Plan, Shape};

/// One all-reduce, plain or fused, for [`Communicator::launch`](crate::Communicator::launch).
///
/// Tensors are contiguous and 16-byte aligned, and may come from any allocator. An output may be
/// the very same tensor as the input or the residual; any other overlap with an output is refused.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Call {
    pub(crate) shape: Shape,
    pub(crate) input: DeviceAddress,
    pub(crate) output: Output,
    pub(crate) choice: Choice,
    pub(crate) pdl: bool,
    pub(crate) release: Release,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Output {
    Sum(DeviceAddress),
    Norm(RmsNorm),
}

/// How much of the plan the caller has decided.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Choice {
    Strategy(Strategy),
    Plan(Plan),
}

impl Call {
    /// Writes the sum of every rank's `input` to `sum`.
    pub fn all_reduce(shape: Shape, input: DeviceAddress, sum: DeviceAddress) -> Self {
        Self::new(shape, input, Output::Sum(sum))
    }

    /// Sums every rank's `input`, then adds the residual and normalises each row as `norm` says.
    pub fn fused(shape: Shape, input: DeviceAddress, norm: RmsNorm) -> Self {
        Self::new(shape, input, Output::Norm(norm))
    }

    fn new(shape: Shape, input: DeviceAddress, output: Output) -> Self {
        let choice = Choice::Strategy(Strategy::Auto);
        Self { shape, input, output, choice, pdl: true, release: Release::Early }
    }

    /// Overrides the automatic strategy, and any [`plan`](Self::plan). All ranks must agree.
    pub fn strategy(self, strategy: Strategy) -> Self {
        Self { choice: Choice::Strategy(strategy), ..self }
    }

    /// Launches with one of [`Communicator::plans`](crate::Communicator::plans), overriding any
    /// [`strategy`](Self::strategy). All ranks must agree.
    pub fn plan(self, plan: Plan) -> Self {
        Self { choice: Choice::Plan(plan), ..self }
    }

    /// Turns programmatic dependent launch on (the default) or off.
    ///
    /// With it the kernel may start while the previous one on the stream still runs. It touches no
    /// tensor until that one has finished, so this is safe after any kernel.
    pub fn pdl(self, on: bool) -> Self {
        Self { pdl: on, ..self }
    }

    /// Sets when the *next* kernel may start, if that one uses programmatic dependent launch.
    pub fn release(self, release: Release) -> Self {
        Self { release, ..self }
    }
}

/// How the ranks exchange their data. It never changes a result's bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Strategy {
    /// Chosen from the shape and the world size.
    #[default]
    Auto,
    /// Every rank sends everything to every rank: one hop, the most bytes.
    OneShot,
    /// Every rank sums a slice and broadcasts it: two hops, fewer bytes.
    TwoShot,
    /// Ranks read from one another after a handshake: the fewest stores, for long inputs. It reads
    /// a registered input where it lies, and copies any other first.
    Pull,
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::OneShot => "one-shot",
            Self::TwoShot => "two-shot",
            Self::Pull => "pull",
        })
    }
}

/// When the next kernel on the stream may start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Release {
    /// As soon as the previous kernel has finished, so that its launch overlaps this call.
    #[default]
    Early,
    /// When this call has written its outputs.
    Late,
}
