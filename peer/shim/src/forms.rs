//! The forms that models ask for. Each is the fused call with one thing changed.

use allfuse::{Call, Quantized, RmsNorm, Strides};

use crate::call::GROUP_SIZE;
use crate::{HarnessCall, Pattern};

/// The elements between two rows in the form `Strides`.
const GAP: usize = 64;
const MULTIPLIER: f32 = 0.22;

impl HarnessCall {
    /// The library's call, or `None` if the pattern is not one of these forms.
    pub(crate) fn model_form(&self) -> Option<Call> {
        let (shape, norm, experts) = (self.shape(), self.norm(), self.experts());
        let fused = |norm| Call::fused(shape, self.input, norm);
        Some(match self.pattern {
            Pattern::ValidRows => Call::fused(shape, experts.valid_rows(self.valid_rows), norm),
            Pattern::SharedGate => {
                Call::fused(shape, experts.gated_shared_expert(self.input, self.gate), norm)
            }
            Pattern::F32Weights => {
                fused(self.with_residual(RmsNorm::new(self.f32_weight, self.normed).f32_weights()))
            }
            Pattern::F32Residual => {
                let norm = norm.residual_in(self.f32_residual_in);
                fused(norm.residual_out(self.f32_residual_out).f32_residual())
            }
            Pattern::PreNorm => fused(norm.pre_norm(self.second_row)),
            Pattern::Multiplier => fused(norm.multiplier(MULTIPLIER)),
            Pattern::LayerNorm => fused(norm.layer_norm(Some(self.second_row))),
            Pattern::RoundBeforeWeight => fused(norm.round_before_weight()),
            Pattern::Bias => fused(norm).bias(self.second_row),
            Pattern::Strides => {
                let stride = shape.hidden + GAP;
                fused(norm)
                    .strides(Strides::default().input(stride).residual(stride).output(stride))
            }
            _ => fused(self.with_residual(RmsNorm::quantized(self.weight, self.quantized_form()?))),
        })
    }

    fn quantized_form(&self) -> Option<Quantized> {
        let Self { values, scales, given_scale, amax_bound, .. } = *self;
        Some(match self.pattern {
            Pattern::Fp8TokenBounded => {
                Quantized::fp8_per_token(values, scales).amax_bound(amax_bound)
            }
            Pattern::Fp8GroupColumns => {
                Quantized::fp8_per_group_columns(values, scales, GROUP_SIZE)
            }
            Pattern::Fp8GroupPowerOfTwo => {
                Quantized::fp8_per_group(values, scales, GROUP_SIZE).power_of_two_scales()
            }
            Pattern::Nvfp4Swizzled => Quantized::nvfp4_swizzled(values, scales, given_scale),
            Pattern::Nvfp4Swizzled8x4 => Quantized::nvfp4_swizzled_8x4(values, scales, given_scale),
            Pattern::Mxfp8 => Quantized::mxfp8(values, scales),
            Pattern::Mxfp8Swizzled => Quantized::mxfp8_swizzled(values, scales),
            Pattern::Mxfp4 => Quantized::mxfp4(values, scales),
            Pattern::Mxfp4Swizzled => Quantized::mxfp4_swizzled(values, scales),
            Pattern::Int8Token => Quantized::int8_per_token(values, scales),
            _ => return None,
        })
    }
}
