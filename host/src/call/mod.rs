//! The description of one collective call.

mod collective;
mod constructors;
mod input;
mod norm;
mod pattern;
mod quantization;
mod quantized;
mod spans;
mod strides;
mod tensors;

use std::fmt;

use allfuse_kernels::abi::operands::{MoreStageArgs, StageArgs};
use allfuse_kernels::abi::stages::Stages;
pub use collective::{Collective, Op};
pub use input::{Input, MoeFinalize, MoeReduction};
pub use norm::RmsNorm;
pub use pattern::Pattern;
pub use quantization::Quantization;
pub use quantized::Quantized;
pub(crate) use spans::Seat;
pub(crate) use strides::Operand;
pub use strides::Strides;

use crate::{DType, DeviceAddress, Error, Plan, Result, Shape};

/// One all-reduce, plain or fused, or one of the other [`Collective`]s, for
/// [`Communicator::launch`](crate::Communicator::launch).
///
/// Tensors may come from any allocator, and are contiguous unless they have [`strides`](Self::strides).
/// They are aligned to 16 bytes, but scales to 4, and the experts' other operands to one element. An
/// output may be the very same tensor as the input, the shared expert or the residual, if it has
/// that one's type; any other overlap with an output is refused.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Call {
    pub(crate) collective: Collective,
    /// Where bytes are only moved, `hidden` counts those.
    pub(crate) shape: Shape,
    pub(crate) op: Op,
    /// 0 for a collective that has none.
    pub(crate) root: usize,
    pub(crate) input: Input,
    bias: Option<DeviceAddress>,
    pub(crate) output: Output,
    strides: Option<Strides>,
    pub(crate) choice: Choice,
    pub(crate) pdl: bool,
    pub(crate) release: Release,
    pub(crate) label: u32,
    is_unaligned: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Output {
    /// Or whatever else is one tensor.
    Sum(DeviceAddress),
    Norm(RmsNorm),
    Best {
        first_column: usize,
        indices: DeviceAddress,
        values: DeviceAddress,
    },
}

/// How much of the plan the caller has decided.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Choice {
    Strategy(Strategy),
    Plan(Plan),
}

impl Call {
    /// The type in whose module the kernel lies that moves bytes.
    pub(crate) const MOVED: DType = DType::F32;

    /// Writes the sum of every rank's `input` to `sum`.
    pub fn all_reduce(shape: Shape, input: impl Into<Input>, sum: DeviceAddress) -> Self {
        Self::new(shape, input.into(), Output::Sum(sum))
    }

    /// Sums every rank's `input`, then adds the residual and normalises each row as `norm` says.
    pub fn fused(shape: Shape, input: impl Into<Input>, norm: RmsNorm) -> Self {
        Self::new(shape, input.into(), Output::Norm(norm))
    }

    fn new(shape: Shape, input: Input, output: Output) -> Self {
        let choice = Choice::Strategy(Strategy::Auto);
        Self {
            collective: Collective::AllReduce,
            shape,
            op: Op::Sum,
            root: 0,
            input,
            bias: None,
            output,
            strides: None,
            choice,
            pdl: true,
            release: Release::Early,
            label: 0,
            is_unaligned: false,
        }
    }

    pub(crate) fn overwrites_input(&self) -> bool {
        let outputs = match &self.output {
            Output::Sum(sum) => [Some(*sum), None],
            Output::Norm(norm) => [norm.residual_out, norm.normed],
            Output::Best { .. } => [None; 2],
        };
        outputs.contains(&Some(self.input.address))
    }

    /// Adds one row of the call's element type to the sum of each token, once, and rounds again.
    pub fn bias(self, bias: DeviceAddress) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Says which tensors are views whose rows lie apart. It suits the all-reduce of rows and every
    /// call with a norm, and needs [`Pattern::strides`]. All ranks must call it, or none.
    pub fn strides(self, strides: Strides) -> Self {
        Self { strides: Some(strides), ..self }
    }

    /// Lets the tensors of a plain [`all_reduce`](Self::all_reduce) be aligned only to an element.
    /// One that is not aligned to 16 bytes is slower. Ranks may differ in this.
    pub fn unaligned(self) -> Self {
        Self { is_unaligned: true, ..self }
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

    /// Names the call, with its layer's number for instance: 0 by default. Ranks whose labels
    /// differ get a [`Fault::Mismatch`](crate::Fault::Mismatch), at no cost in time.
    ///
    /// If a rank leaves a call out unknown to the library, or two threads launch in different orders
    /// on different ranks, calls with the same label, shape, pattern and plan are summed without a
    /// fault. A graph keeps the labels that it was captured with.
    pub fn label(self, label: u32) -> Self {
        Self { label, ..self }
    }

    /// Its kind.
    pub fn collective(&self) -> Collective {
        self.collective
    }

    /// The stages that it has.
    pub fn pattern(&self) -> Pattern {
        let stages = [
            self.input.experts.map(|experts| experts.stages()),
            self.bias.and(Some(Stages::BIAS)),
            self.strides.and(Some(Stages::STRIDED)),
            self.norm().map(RmsNorm::stages),
        ];
        let all = stages.into_iter().flatten().fold(Stages::NONE, |all, stage| all | stage);
        Pattern(all).on(self.shape.dtype)
    }

    /// Whether its stages can work together, and on its shape, which is supported.
    pub(crate) fn check_stages(&self) -> Result<()> {
        let is_plain =
            self.collective == Collective::AllReduce && self.pattern() == Pattern::all_reduce();
        let unaligned = (self.is_unaligned && !is_plain)
            .then_some("only a plain all-reduce of rows takes `unaligned`");
        let conflict =
            self.pattern().conflict().or_else(|| self.quantized()?.conflict()).or(unaligned);
        if let Some(reason) = conflict.map(String::from) {
            return Err(Error::UnsupportedCall { collective: self.collective, reason });
        }
        self.input.experts.map_or(Ok(()), |experts| experts.check(self.shape))?;
        self.quantized().map_or(Ok(()), |quantized| quantized.quantization.check(self.shape))?;
        self.check_strides()
    }

    /// Its stages have been checked.
    pub(crate) fn stage_args(&self) -> StageArgs {
        StageArgs {
            bias: self.bias.unwrap_or(0),
            pre_weight: self.norm().and_then(|norm| norm.pre_weight).unwrap_or(0),
            experts: self.input.experts.map(|experts| experts.args(self.shape)).unwrap_or_default(),
            quant: self.quantized().map(|quantized| quantized.args(self.shape)).unwrap_or_default(),
        }
    }

    /// The same.
    pub(crate) fn more_stage_args(&self) -> MoreStageArgs {
        let (norm, experts) = (self.norm(), self.input.experts.as_ref());
        MoreStageArgs {
            norm_bias: norm.and_then(RmsNorm::bias).unwrap_or(0),
            valid_rows: experts.and_then(|experts| experts.valid_rows).unwrap_or(0),
            shared_gate: experts.and_then(|experts| experts.gate).unwrap_or(0),
            multiplier: norm.and_then(|norm| norm.multiplier).unwrap_or(1.0),
            strides: self.stride_args(),
        }
    }

    fn norm(&self) -> Option<&RmsNorm> {
        if let Output::Norm(norm) = &self.output { Some(norm) } else { None }
    }

    fn quantized(&self) -> Option<&Quantized> {
        self.norm()?.quantized.as_ref()
    }
}

/// How the ranks exchange their data. It never changes a result's bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Strategy {
    /// The fastest that [`tune`](crate::Communicator::tune) measured, or else by a model of the link.
    #[default]
    Auto,
    /// Every rank sends everything to every rank: one hop, the most bytes.
    OneShot,
    /// Every rank sums a slice and broadcasts it: two hops, fewer bytes.
    TwoShot,
    /// Ranks read from one another after a handshake: the fewest stores, for all but short inputs.
    /// When asked for, it reads a [registered](crate::Communicator::allocate) input where it lies,
    /// which `Auto` may find slower. Any other input is copied first.
    ///
    /// Every plan through host memory pulls, and so do the other [`Collective`]s' for all but short
    /// inputs. This one allows any of those.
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
    ///
    /// While the context has another rank, of any communicator, it counts as `Late`: the next kernel
    /// could otherwise take the SMs that this call is waiting for.
    #[default]
    Early,
    /// At this call's end, once it has heard from every peer. The next kernel must still wait for it
    /// before reading its outputs.
    Late,
}
