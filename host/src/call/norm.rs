//! The residual add and the norm that follow the sum in a fused call.

use allfuse_kernels::abi::stages::Stages;

use super::builder::{Builder, Parts, builders};
use super::{Number, Operand, Quantized, norm_forms};
use crate::DeviceAddress;

/// What a fused call does with the sum, where `rn` rounds to the element type:
///
/// ```text
/// residual = rn(sum + residual_in)
/// normed   = rn(residual * (1 / sqrt(mean(residual^2) + eps)) * (weight_bias + weight))
/// ```
///
/// Each other *form* of the norm, such as [`pre_norm`](Self::pre_norm), needs its [`Pattern`](crate::Pattern).
/// The order is sum, bias, norm before the add, multiplier, add, residual scale, norm.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RmsNorm(pub(super) Parts<DeviceAddress>);

builders!(RmsNorm; field: 0, tensor: DeviceAddress);

impl RmsNorm {
    /// The `eps` of a call that does not set one.
    pub const DEFAULT_EPS: f32 = Number::Eps.default();

    /// Normalises with `weight`, one row of the call's element type, into `normed`.
    pub fn new(weight: DeviceAddress, normed: DeviceAddress) -> Self {
        Self(Parts::new())
            .with_stage(Stages::NORM)
            .with_tensor(Operand::Weight, weight)
            .normed(normed)
    }

    /// Normalises with `weight`, rounds to the element type, and writes that only in quantised form.
    pub fn quantized(weight: DeviceAddress, quantized: Quantized) -> Self {
        Self(quantized.0).with_stage(Stages::NORM).with_tensor(Operand::Weight, weight)
    }

    /// Sets the one tensor that `normed` goes to. After [`quantized`](Self::quantized) that is an
    /// output more; after [`new`](Self::new) it replaces the tensor given there.
    pub fn normed(self, tensor: DeviceAddress) -> Self {
        self.with_tensor(Operand::Output, tensor)
    }

    /// Adds this tensor to the sum first. Without one, the residual is the sum.
    pub fn residual_in(self, tensor: DeviceAddress) -> Self {
        self.with_tensor(Operand::ResidualIn, tensor)
    }

    /// Also writes the residual to this tensor.
    pub fn residual_out(self, tensor: DeviceAddress) -> Self {
        self.with_tensor(Operand::ResidualOut, tensor)
    }

    norm_forms!(of any norm);
    norm_forms!(around the add);
    norm_forms!(with weights DeviceAddress);

    /// Makes the norm a LayerNorm, with the population variance and perhaps a row of biases:
    /// `rn((residual - mean) / sqrt(variance + eps) * (weight_bias + weight) + bias)`.
    pub fn layer_norm(mut self, bias: Option<DeviceAddress>) -> Self {
        self.0.set(Operand::NormBias, bias);
        self.with_stage(Stages::LAYER_NORM)
    }

    /// Says that the weights, and a LayerNorm's bias, are f32 whatever the call's element type is.
    pub fn f32_weights(self) -> Self {
        self.with_stage(Stages::F32_WEIGHTS)
    }

    /// Says that the residual is f32. From the sum over the ranks up to `normed`, nothing is then
    /// rounded to the element type.
    pub fn f32_residual(self) -> Self {
        self.with_stage(Stages::F32_RESIDUAL)
    }
}
