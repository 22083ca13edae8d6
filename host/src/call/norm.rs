//! The residual add and the norm that follow the sum in a fused call.

use allfuse_kernels::abi::args::NormArgs;
use allfuse_kernels::abi::stages::Stages;

use crate::{DeviceAddress, Error, Quantized, Result};

/// What a fused call does with the sum, where `rn` rounds to the element type:
///
/// ```text
/// residual = rn(sum + residual_in)
/// normed   = rn(residual * (1 / sqrt(mean(residual^2) + eps)) * (weight_bias + weight))
/// ```
///
/// The forms from [`pre_norm`](Self::pre_norm) on each need their [`Pattern`](crate::Pattern).
/// The order is sum, bias, norm before the add, multiplier, add, norm.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RmsNorm {
    pub(crate) weight: DeviceAddress,
    pub(crate) normed: Option<DeviceAddress>,
    pub(crate) quantized: Option<Quantized>,
    pub(crate) residual_in: Option<DeviceAddress>,
    pub(crate) residual_out: Option<DeviceAddress>,
    pub(crate) eps: f32,
    pub(crate) weight_bias: f32,
    pub(crate) pre_weight: Option<DeviceAddress>,
    pub(crate) multiplier: Option<f32>,
    kind: Kind,
    rounds_before_weight: bool,
    pub(crate) has_f32_weights: bool,
    pub(crate) has_f32_residual: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Rms,
    Layer { bias: Option<DeviceAddress> },
}

impl RmsNorm {
    /// The `eps` of a call that does not set one.
    pub const DEFAULT_EPS: f32 = 1e-5;

    /// Normalises with `weight`, one row of the call's element type, into `normed`.
    pub fn new(weight: DeviceAddress, normed: DeviceAddress) -> Self {
        Self::without_output(weight).normed(normed)
    }

    /// Normalises with `weight`, rounds to the element type, and writes that only in quantised form.
    pub fn quantized(weight: DeviceAddress, quantized: Quantized) -> Self {
        Self { quantized: Some(quantized), ..Self::without_output(weight) }
    }

    fn without_output(weight: DeviceAddress) -> Self {
        Self {
            weight,
            normed: None,
            quantized: None,
            residual_in: None,
            residual_out: None,
            eps: Self::DEFAULT_EPS,
            weight_bias: 0.0,
            pre_weight: None,
            multiplier: None,
            kind: Kind::Rms,
            rounds_before_weight: false,
            has_f32_weights: false,
            has_f32_residual: false,
        }
    }

    /// Sets the one tensor that `normed` goes to. After [`quantized`](Self::quantized) that is an
    /// output more; after [`new`](Self::new) it replaces the tensor given there.
    pub fn normed(self, tensor: DeviceAddress) -> Self {
        Self { normed: Some(tensor), ..self }
    }

    /// Adds this tensor to the sum first. Without one, the residual is the sum.
    pub fn residual_in(self, tensor: DeviceAddress) -> Self {
        Self { residual_in: Some(tensor), ..self }
    }

    /// Also writes the residual to this tensor.
    pub fn residual_out(self, tensor: DeviceAddress) -> Self {
        Self { residual_out: Some(tensor), ..self }
    }

    /// Sets the number added to the mean square: finite, and not negative.
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }

    /// Sets the finite number added to each weight: 1 for Gemma, 0 by default.
    pub fn weight_bias(self, weight_bias: f32) -> Self {
        Self { weight_bias, ..self }
    }

    /// Normalises the sum before the residual is added too, as Gemma 2 and 3 do: an RMSNorm with this
    /// weight, and with the same `eps`, `weight_bias` and rounding.
    pub fn pre_norm(self, weight: DeviceAddress) -> Self {
        Self { pre_weight: Some(weight), ..self }
    }

    /// Has `residual = rn(rn(sum * multiplier) + residual_in)`, as Granite does. The number is finite.
    pub fn multiplier(self, multiplier: f32) -> Self {
        Self { multiplier: Some(multiplier), ..self }
    }

    /// Makes the norm a LayerNorm, with the population variance and perhaps a row of biases:
    /// `rn((residual - mean) / sqrt(variance + eps) * (weight_bias + weight) + bias)`.
    pub fn layer_norm(self, bias: Option<DeviceAddress>) -> Self {
        Self { kind: Kind::Layer { bias }, ..self }
    }

    /// Rounds once more, as the Llama norm of Transformers does:
    /// `rn(rn(residual * (1 / sqrt(..))) * (weight_bias + weight))`. Not for a LayerNorm.
    pub fn round_before_weight(self) -> Self {
        Self { rounds_before_weight: true, ..self }
    }

    /// Says that the weights, and a LayerNorm's bias, are f32 whatever the call's element type is.
    pub fn f32_weights(self) -> Self {
        Self { has_f32_weights: true, ..self }
    }

    /// Says the same of the residual. From the sum over the ranks up to `normed`, nothing is then
    /// rounded to the element type.
    pub fn f32_residual(self) -> Self {
        Self { has_f32_residual: true, ..self }
    }

    pub(super) fn bias(&self) -> Option<DeviceAddress> {
        if let Kind::Layer { bias } = self.kind { bias } else { None }
    }

    pub(super) fn stages(&self) -> Stages {
        let forms = [
            (self.pre_weight.is_some(), Stages::PRE_NORM),
            (self.multiplier.is_some(), Stages::MULTIPLIER),
            (self.kind != Kind::Rms, Stages::LAYER_NORM),
            (self.rounds_before_weight, Stages::ROUND_BEFORE_WEIGHT),
            (self.has_f32_weights, Stages::F32_WEIGHTS),
            (self.has_f32_residual, Stages::F32_RESIDUAL),
        ];
        let forms = forms.into_iter().filter_map(|(has_it, stage)| has_it.then_some(stage));
        let quantizer = self.quantized.map(|quantized| quantized.quantization.stage());
        forms.chain(quantizer).fold(Stages::NORM, |all, stage| all | stage)
    }

    pub(crate) fn args(&self) -> NormArgs {
        let Self { weight, eps, weight_bias, .. } = *self;
        let [residual_in, normed] = [self.residual_in, self.normed].map(|at| at.unwrap_or(0));
        NormArgs { residual_in, weight, normed, eps, weight_bias }
    }

    pub(super) fn check_numbers(&self) -> Result<()> {
        if !(self.eps.is_finite() && self.eps >= 0.0) {
            let expected = "finite and not negative";
            return Err(Error::InvalidNumber { name: "eps", value: self.eps, expected });
        }
        let others =
            [("weight_bias", self.weight_bias), ("multiplier", self.multiplier.unwrap_or(1.0))];
        match others.into_iter().find(|(_, value)| !value.is_finite()) {
            Some((name, value)) => Err(Error::InvalidNumber { name, value, expected: "finite" }),
            None => Ok(()),
        }
    }
}
