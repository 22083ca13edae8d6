//! The reference's fusions, in the library's terms.

use allfuse::{
    DeviceAddress, HyperConnections, Input, MoeFinalize, MoeReduction, Pattern, Quantization,
    Quantized, RmsNorm,
};
use allfuse_reference::{Experts, Fusion, Norm, Quantizer};

use super::Case;
use crate::rig::dtype;

/// The address of a tensor by its name, if the call has it.
pub type Find<'a> = &'a dyn Fn(&str) -> Option<DeviceAddress>;

pub fn pattern(case: &impl Case) -> Pattern {
    let Fusion { problem, experts, has_int8_wire, bias, streams, quantizer } = case.fusion();
    let output = match (&problem.norm, quantizer) {
        (_, Some(quantizer)) => Pattern::quantized(quantization(*quantizer)),
        (Some(_), None) => Pattern::fused(),
        (None, None) => Pattern::all_reduce(),
    };
    let pattern = match experts.first() {
        Some(Experts { valid_rows: Some(_), .. }) => output.moe_finalize_with_valid_rows(),
        Some(Experts { indices: Some(_), .. }) => output.moe_finalize(),
        Some(_) => output.moe_reduction(),
        None => output,
    };
    let has = |form: &dyn Fn(&Norm) -> bool| problem.norm.as_ref().is_some_and(form);
    let stages: [(bool, fn(_) -> _); _] = [
        (*has_int8_wire, Pattern::int8_wire),
        (bias.is_some(), Pattern::bias),
        (streams.is_some(), Pattern::hyper_connections),
        (experts.iter().any(|experts| experts.gate.is_some()), Pattern::shared_gate),
        (case.layout().gaps.is_some(), Pattern::strides),
        (has(&|norm| norm.weight.format() != problem.format()), Pattern::f32_weights),
        (problem.total_format() != problem.format(), Pattern::f32_residual),
        (has(&|norm| norm.forms.pre_weight.is_some()), Pattern::pre_norm),
        (has(&|norm| norm.forms.multiplier.is_some()), Pattern::multiplier),
        (has(&|norm| norm.forms.residual_scale.is_some()), Pattern::residual_scale),
        (has(&|norm| norm.forms.is_layer_norm), Pattern::layer_norm),
        (has(&|norm| norm.forms.rounds_before_weight), Pattern::round_before_weight),
    ];
    stages.into_iter().fold(pattern, |all, (has_it, add)| if has_it { add(all) } else { all })
}

pub fn quantization(quantizer: Quantizer) -> Quantization {
    use Quantizer::*;
    match quantizer {
        Static(_) => Quantization::Fp8Static,
        PerToken | Bounded(_) => Quantization::Fp8PerToken,
        PerGroup(size) | PowersOfTwo(size) => Quantization::Fp8PerGroup(size),
        Columns(size) | PowerOfTwoColumns(size) => Quantization::Fp8PerGroupColumns(size),
        Packed(size) => Quantization::Fp8PerGroupPacked(size),
        Nvfp4(_) => Quantization::Nvfp4,
        Swizzled(_) => Quantization::Nvfp4Swizzled,
        Swizzled8x4(_) => Quantization::Nvfp4Swizzled8x4,
        Mxfp8 => Quantization::Mxfp8,
        Mxfp8Swizzled => Quantization::Mxfp8Swizzled,
        Mxfp4 => Quantization::Mxfp4,
        Mxfp4Swizzled => Quantization::Mxfp4Swizzled,
        Int8 => Quantization::Int8PerToken,
    }
}

pub fn input(fusion: &Fusion, rank: usize, find: Find) -> Input {
    let at = |name| find(name).unwrap();
    let Some(experts) = fusion.experts.get(rank) else { return at("input").into() };
    if experts.indices.is_none() {
        let reduction = MoeReduction::new(at("input"), at("weights"), experts.slots);
        return match (find("shared"), find("gate")) {
            (Some(shared), Some(gate)) => reduction.gated_shared_expert(shared, gate).into(),
            (shared, _) => shared.into_iter().fold(reduction, MoeReduction::shared_expert).into(),
        };
    }
    let rows = experts.rows.len() / fusion.problem.hidden;
    let mut finalize = MoeFinalize::new(at("input"), rows, at("indices"), experts.slots);
    if let Some(weights) = &experts.weights {
        finalize = finalize.weights(at("weights"), dtype(weights.format()));
    }
    finalize = finalize.routed_scale(experts.routed_scale);
    finalize = find("valid_rows").into_iter().fold(finalize, MoeFinalize::valid_rows);
    match (find("shared"), find("gate")) {
        (Some(shared), Some(gate)) => finalize.gated_shared_expert(shared, gate).into(),
        (shared, _) => shared.into_iter().fold(finalize, MoeFinalize::shared_expert).into(),
    }
}

pub fn streams(fusion: &Fusion, find: Find) -> Option<HyperConnections> {
    let count = fusion.streams.as_ref()?.count;
    let [from, to, post, comb] = ["residual", "total", "post", "comb"].map(|it| find(it).unwrap());
    Some(HyperConnections::new(count, from, to, post, comb))
}

pub fn norm(fusion @ Fusion { problem, quantizer, .. }: &Fusion, find: Find) -> Option<RmsNorm> {
    let Norm { weight, eps, weight_bias, forms, .. } = problem.norm.as_ref()?;
    let at = |name| find(name).unwrap();
    let mut norm = match quantizer {
        None => RmsNorm::new(at("weight"), at("normed")),
        Some(by) => RmsNorm::quantized(at("weight"), quantized(*by, find)),
    };
    let tensors: [(_, fn(_, _) -> _); _] = [
        ("normed", RmsNorm::normed),
        ("pre_weight", RmsNorm::pre_norm),
        ("residual", RmsNorm::residual_in),
        ("total", RmsNorm::residual_out),
    ];
    for (name, add) in tensors.into_iter().take(if fusion.streams.is_some() { 2 } else { 4 }) {
        norm = find(name).into_iter().fold(norm, add);
    }
    norm = forms.multiplier.into_iter().fold(norm, RmsNorm::multiplier);
    norm = forms.residual_scale.into_iter().fold(norm, RmsNorm::residual_scale);
    if let Some(streams) = streams(fusion, find) {
        norm = norm.hyper_connections(streams, at("pre"));
    }
    if forms.is_layer_norm {
        norm = norm.layer_norm(find("norm_bias"));
    }
    if forms.rounds_before_weight {
        norm = norm.round_before_weight();
    }
    if weight.format() != problem.format() {
        norm = norm.f32_weights();
    }
    if problem.total_format() != problem.format() {
        norm = norm.f32_residual();
    }
    Some(norm.eps(*eps).weight_bias(*weight_bias))
}

fn quantized(quantizer: Quantizer, find: Find) -> Quantized {
    use Quantizer::*;
    let at = |name| find(name).unwrap();
    let (values, scales) = (at("quantized"), at("scales"));
    match quantizer {
        Static(_) => Quantized::fp8_static(values, at("scale")),
        PerToken => Quantized::fp8_per_token(values, scales),
        Bounded(_) => quantized(PerToken, find).amax_bound(at("scale")),
        PerGroup(size) => Quantized::fp8_per_group(values, scales, size),
        PowersOfTwo(size) => quantized(PerGroup(size), find).power_of_two_scales(),
        Columns(size) => Quantized::fp8_per_group_columns(values, scales, size),
        PowerOfTwoColumns(size) => quantized(Columns(size), find).power_of_two_scales(),
        Packed(size) => Quantized::fp8_per_group_packed(values, scales, size),
        Nvfp4(_) => Quantized::nvfp4(values, scales, at("scale")),
        Swizzled(_) => Quantized::nvfp4_swizzled(values, scales, at("scale")),
        Swizzled8x4(_) => Quantized::nvfp4_swizzled_8x4(values, scales, at("scale")),
        Mxfp8 => Quantized::mxfp8(values, scales),
        Mxfp8Swizzled => Quantized::mxfp8_swizzled(values, scales),
        Mxfp4 => Quantized::mxfp4(values, scales),
        Mxfp4Swizzled => Quantized::mxfp4_swizzled(values, scales),
        Int8 => Quantized::int8_per_token(values, scales),
    }
}
