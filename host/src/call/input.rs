//! A rank's addend: a tensor, or the end of a mixture of experts.

use allfuse_kernels::abi::stages::Stages;

use super::builder::{Builder, Parts, builders};
use super::{Number, Operand};
use crate::{DType, DeviceAddress};

/// What a rank adds to the sum. It comes from a tensor's [`DeviceAddress`], a [`MoeFinalize`] or a
/// [`MoeReduction`].
#[derive(Clone, Copy, Debug)]
pub struct Input(pub(super) Parts<DeviceAddress>);

builders!(Input, MoeFinalize, MoeReduction; field: 0, tensor: DeviceAddress);

/// The setters that the raw and the typed MoE finalize share.
macro_rules! finalize_options {
    ($Count:ty) => {
        /// Has an index skip its slot if it is at or above `count`, one i32 that the device reads. It
        /// needs [`Pattern::moe_finalize_with_valid_rows`](crate::Pattern::moe_finalize_with_valid_rows).
        pub fn valid_rows(self, count: $Count) -> Self {
            self.with_stage(Stages::VALID_ROWS).with_tensor(Operand::ValidRows, count)
        }

        /// Sets the finite factor of the weighted sum: 1 by default.
        pub fn routed_scale(self, routed_scale: f32) -> Self {
            self.with_number(Number::RoutedScale, routed_scale)
        }
    };
}

/// The setters that both MoE inputs share, raw and typed.
macro_rules! shared_expert_options {
    ($Tensor:ty) => {
        /// Also adds this `[tokens, hidden]` tensor.
        pub fn shared_expert(mut self, tensor: $Tensor) -> Self {
            self.parts().set(Operand::Gate, None);
            self.with(|recipe| recipe.stages -= Stages::SHARED_GATE)
                .with_tensor(Operand::SharedExpert, tensor)
        }

        /// Also adds `rn(rn(sigmoid(gate)) * tensor)`, as Qwen's MoE does. `gate` is `[tokens]` of the
        /// element type. It needs [`Pattern::shared_gate`](crate::Pattern::shared_gate).
        pub fn gated_shared_expert(self, tensor: $Tensor, gate: $Tensor) -> Self {
            self.shared_expert(tensor)
                .with_stage(Stages::SHARED_GATE)
                .with_tensor(Operand::Gate, gate)
        }
    };
}

pub(crate) use {finalize_options, shared_expert_options};

/// Gathers each token's rows from the experts' output. In f32, with `rn` rounding to the element
/// type:
///
/// ```text
/// total = 0;  for k in 0..top_k:  total = fma(rows[indices[token, k]], weights[token, k], total)
/// input = rn(fma(total, routed_scale, shared_expert[token]))
/// ```
///
/// The index -1 skips its slot, and so does a weight of zero. Any other index that names no row is a
/// [`Fault::ExpertIndex`](crate::Fault::ExpertIndex), and is not followed.
#[derive(Clone, Copy, Debug, derive_more::Into)]
#[must_use]
pub struct MoeFinalize(Input);

impl MoeFinalize {
    /// `rows` is `[row_count, hidden]`, and `indices` is `[tokens, top_k]` of i32.
    pub fn new(
        rows: DeviceAddress,
        row_count: usize,
        indices: DeviceAddress,
        top_k: usize,
    ) -> Self {
        Self(Input::from(rows))
            .with_stage(Stages::MOE_FINALIZE)
            .with_tensor(Operand::ExpertIndices, indices)
            .with(|recipe| (recipe.experts.slots, recipe.experts.rows) = (top_k, row_count))
    }

    /// Weighs the rows by `[tokens, top_k]` of f32 or of the call's element type, and not by 1.
    pub fn weights(self, weights: DeviceAddress, dtype: DType) -> Self {
        self.with_tensor(Operand::ExpertWeights, weights)
            .with(|recipe| recipe.experts.weights = dtype)
    }

    finalize_options!(DeviceAddress);
    shared_expert_options!(DeviceAddress);
}

/// Adds the outputs of experts that have each seen every token. In f32, with `rn` rounding to the
/// element type:
///
/// ```text
/// total = 0;  for e in 0..experts:  total = fma(outputs[e, token], weights[e, token], total)
/// input = rn(total + shared_expert[token])
/// ```
#[derive(Clone, Copy, Debug, derive_more::Into)]
#[must_use]
pub struct MoeReduction(Input);

impl MoeReduction {
    /// `outputs` is `[experts, tokens, hidden]`, and `weights` is `[experts, tokens]` of f32.
    pub fn new(outputs: DeviceAddress, weights: DeviceAddress, experts: usize) -> Self {
        Self(Input::from(outputs))
            .with_stage(Stages::MOE_REDUCTION)
            .with_tensor(Operand::ExpertWeights, weights)
            .with(|recipe| recipe.experts.slots = experts)
    }

    shared_expert_options!(DeviceAddress);
}

impl From<DeviceAddress> for Input {
    fn from(address: DeviceAddress) -> Self {
        Self(Parts::new().with_tensor(Operand::Input, address))
    }
}
