//! The description of one call: a [`Recipe`] that says what to do, and a tensor for each [`Operand`].

mod args;
mod builder;
mod dependence;
mod factor;
mod hyper_connections;
mod input;
mod layout;
mod norm;
mod options;
mod overlap;
mod quantization;
mod quantized;
mod recipe;
mod stages;
mod strides;

use std::ops::Range;

use allfuse_kernels::abi::stages::Stages;

pub(crate) use self::builder::{Builder, IntoTensor, Parts, builders};
pub(crate) use self::dependence::independent_parts;
pub use self::factor::Factor;
pub use self::hyper_connections::HyperConnections;
pub use self::input::{Input, MoeFinalize, MoeReduction};
pub(crate) use self::input::{finalize_options, shared_expert_options};
pub use self::layout::Layout;
pub use self::norm::RmsNorm;
pub use self::options::Release;
pub(crate) use self::options::{LaunchOptions, launch_options};
pub use self::quantization::Quantization;
pub use self::quantized::Quantized;
pub(crate) use self::quantized::quantizers;
pub use self::recipe::{Experts, Recipe};
pub(crate) use self::stages::norm_forms;
pub use self::stages::{Number, Operand, Pattern};
pub use self::strides::Strides;
use crate::plan::Choice;
use crate::shape::Extent;
use crate::{Collective, DeviceAddress, Plan, Shape};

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
    pub(crate) parts: Parts<DeviceAddress>,
    pub(crate) options: LaunchOptions,
}

builders!(Call; field: parts, tensor: DeviceAddress);

impl Call {
    /// A call with no norm.
    pub(crate) fn plain(
        collective: Collective,
        extent: Extent,
        input: impl Into<Input>,
        output: DeviceAddress,
    ) -> Self {
        Self::of(collective, extent, input.into().0).with_tensor(Operand::Output, output)
    }

    /// A call with a norm.
    pub(crate) fn normed(
        collective: Collective,
        shape: Shape,
        input: impl Into<Input>,
        norm: RmsNorm,
    ) -> Self {
        Self::of(collective, Extent::Rows(shape), norm.0.merged(&input.into().0))
    }

    fn of(collective: Collective, extent: Extent, mut parts: Parts<DeviceAddress>) -> Self {
        (parts.recipe.collective, parts.recipe.extent) = (collective, extent);
        Self { parts, options: LaunchOptions::default() }
    }

    /// Adds one row of the call's element type to the sum of each token, once, and rounds again.
    pub fn bias(self, bias: DeviceAddress) -> Self {
        self.with_stage(Stages::BIAS).with_tensor(Operand::Bias, bias)
    }

    /// Rounds each rank's addend to INT8 before the sum, so that one byte an element crosses a slow
    /// link. **This changes the result.** It suits the all-reduce of rows, plain or fused, and needs
    /// [`Pattern::int8_wire`].
    ///
    /// Each 32 elements of a row are scaled by their largest magnitude, `amax`, and each then errs by
    /// at most `amax / 180` and a rounding. An infinity or a NaN turns all 32 into NaN. The sum and
    /// the residual are not rounded further, and all ranks, plans and transports give the same bits.
    pub fn int8_wire(self) -> Self {
        self.with_stage(Stages::INT8_WIRE)
    }

    /// Multiplies this rank's input by a factor of its own, and rounds to the element type, before the sum.
    /// It suits a sum in a flat all-reduce, a reduce or a plain reduce-scatter. All ranks must give
    /// one, or none.
    pub fn factor(self, factor: Factor) -> Self {
        self.with(|recipe| recipe.factor = Some(factor))
    }

    /// Says which tensors are views whose rows lie apart. It suits the all-reduce of rows and every
    /// call with a norm, and needs [`Pattern::strides`]. All ranks must call it, or none.
    ///
    /// An [`argmax`](Self::argmax) takes any stride for its input, on any of the ranks, and needs no pattern.
    pub fn strides(self, strides: Strides) -> Self {
        let is_scanned = self.collective() == Collective::Argmax;
        let stage = if is_scanned { Stages::NONE } else { Stages::STRIDED };
        self.with_stage(stage).with(|recipe| recipe.strides = strides)
    }

    /// Launches with one of [`Communicator::plans`](crate::Communicator::plans), overriding any
    /// [`strategy`](Self::strategy). All ranks must agree.
    pub fn plan(mut self, plan: Plan) -> Self {
        self.options.choice = Choice::Plan(plan);
        self
    }

    launch_options!(options);

    /// Its kind.
    pub fn collective(&self) -> Collective {
        self.recipe().collective
    }

    /// The stages that it has.
    pub fn pattern(&self) -> Pattern {
        self.recipe().pattern()
    }

    pub(crate) fn recipe(&self) -> &Recipe {
        &self.parts.recipe
    }

    /// Kernels take 0 for a tensor that the call lacks.
    pub(crate) fn address(&self, operand: Operand) -> DeviceAddress {
        self.parts.get(operand).unwrap_or(0)
    }

    /// The call on some of its rows, as far as its shape, its input and its output go.
    pub(crate) fn narrowed(mut self, tokens: Range<usize>) -> Self {
        let shape = Shape { tokens: tokens.len(), ..self.recipe().extent.shape() };
        self.parts.recipe.extent = Extent::Rows(shape);
        for operand in [Operand::Input, Operand::Output] {
            let skip = |address: DeviceAddress| address + (tokens.start * shape.row_bytes()) as u64;
            self.parts.set(operand, self.parts.get(operand).map(skip));
        }
        self
    }

    pub(crate) fn overwrites_input(&self) -> bool {
        [Operand::Output, Operand::ResidualOut, Operand::StreamsOut]
            .map(|output| self.parts.get(output))
            .contains(&self.parts.get(Operand::Input))
    }
}

impl Recipe {
    /// The call on these tensors. `address` gives `None` for an operand that it lacks.
    pub fn call(&self, mut address: impl FnMut(Operand) -> Option<DeviceAddress>) -> Call {
        let mut parts = Parts::new().with(|recipe| *recipe = *self);
        Operand::ALL.iter().for_each(|&operand| parts.set(operand, address(operand)));
        Call { parts, options: LaunchOptions::default() }
    }
}
