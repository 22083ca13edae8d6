//! The combinations of forms that most tests share, so that a GPU compiles few.

use allfuse_reference::Format::{self, Bf16, F16, F32};
use allfuse_reference::Quantizer::{Columns, Int8, Mxfp4, Mxfp4Swizzled, Mxfp8Swizzled};

use super::{Case, Placed, With, random};

/// Each form and each element type occurs in several of these models. `hidden` is a multiple of 32.
pub fn models(ranks: usize, tokens: usize, hidden: usize) -> Vec<Placed> {
    let base = |format| random(format, ranks, tokens, hidden);
    let f32_stream = base(Bf16).f32_weights().f32_residual();
    let qwen = base(Bf16).finalize(3).valid_rows().gate();
    vec![
        base(Bf16).pre_norm().contiguous(),
        base(F16).f32_residual().contiguous(),
        base(Bf16).multiplier().round_before_weight().quantizer(Mxfp8Swizzled).strided(),
        base(F16).bias().layer_norm_with_bias().quantizer(Int8).contiguous(),
        f32_stream.bias().pre_norm().multiplier().residual_scale().layer_norm_with_bias().strided(),
        base(F16)
            .f32_weights()
            .pre_norm()
            .round_before_weight()
            .quantizer(Columns(32))
            .contiguous(),
        qwen.f32_residual().quantizer(Mxfp4).strided(),
        base(F32).reduction(2).gate().layer_norm().quantizer(Mxfp4Swizzled).strided(),
        base(Bf16).plain().strided(),
        base(Bf16).streams(4).contiguous(),
        base(F16).reduction(2).streams(3).plain().strided(),
    ]
}

/// Each form by itself, which is too many patterns for a GPU.
pub fn single_forms(format: Format, ranks: usize, tokens: usize, hidden: usize) -> Vec<Placed> {
    let base = || random(format, ranks, tokens, hidden);
    let fusions = [
        base().f32_weights(),
        base().f32_residual(),
        base().pre_norm(),
        base().multiplier(),
        base().residual_scale(),
        base().streams(1),
        base().streams(2).plain(),
        base().layer_norm(),
        base().layer_norm_with_bias(),
        base().round_before_weight(),
        base().finalize(2).valid_rows(),
        base().finalize(2).gate(),
        base().reduction(2).gate(),
    ];
    fusions.iter().map(Case::contiguous).chain([base().strided()]).collect()
}
