//! The optional stages that schedules draw: all that wait, exchange or can fail. The others add only
//! arithmetic and stores.

use allfuse_kernels::abi::stages::Stages;
use allfuse_reference::{Experts, Format, Fusion, Norm, Quantizer, Tensor};
use fastrand::Rng;

use crate::Pattern;

/// Each changes what ranks or blocks exchange.
pub(crate) const FORMS: [Stages; 4] = [
    Stages::F32_RESIDUAL,
    Stages::PRE_NORM,
    Stages::LAYER_NORM,
    Stages::F32_RESIDUAL.union(Stages::PRE_NORM).union(Stages::LAYER_NORM),
];

pub(crate) fn patterns() -> impl Iterator<Item = Pattern> {
    let sources = [Stages::NONE, Stages::MOE_FINALIZE, Stages::MOE_REDUCTION].into_iter();
    let inputs = sources.flat_map(|source| [source, source | Stages::BIAS]);
    let norms = [Stages::NONE, Stages::FP8_TOKEN, Stages::FP8_GROUP].map(|it| Stages::NORM | it);
    let fused = inputs.clone().chain(FORMS).flat_map(move |stages| norms.map(|norm| stages | norm));
    inputs.chain(fused).chain([Stages::INT8_WIRE, Stages::INT8_WIRE | Stages::NORM]).map(Pattern)
}

/// Adds each stage now and then.
pub(crate) fn add_any(fusion: &mut Fusion, rng: &mut Rng) {
    let (format, hidden) = (fusion.problem.format(), fusion.problem.hidden);
    if fusion.problem.norm.is_some() && rng.bool() {
        add_forms(fusion, rng.choice(FORMS).unwrap(), rng);
    } else {
        match rng.usize(..5) {
            0 => add_experts(fusion, rng),
            1 => add_routed_experts(fusion, rng),
            _ => {}
        }
        fusion.bias = (rng.usize(..3) == 0).then(|| Tensor::random(format, hidden, rng));
    }
    let sizes = (format.per_pack()..=hidden).step_by(format.per_pack());
    let sizes: Vec<_> = sizes.filter(|&size| hidden.is_multiple_of(size)).collect();
    let quantizers = [Quantizer::PerToken, Quantizer::PerGroup(rng.choice(sizes).unwrap())];
    fusion.quantizer = rng.choice(quantizers).filter(|_| fusion.problem.norm.is_some());
}

/// Replaces those that its norm had.
pub(crate) fn add_forms(Fusion { problem, .. }: &mut Fusion, stages: Stages, rng: &mut Rng) {
    let (format, len) = (problem.format(), problem.inputs[0].len());
    let Some(Norm { weight, residual, forms, .. }) = &mut problem.norm else { return };
    forms.pre_weight =
        stages.contains(Stages::PRE_NORM).then(|| Tensor::random(format, weight.len(), rng));
    forms.is_layer_norm = stages.contains(Stages::LAYER_NORM);
    *residual = match stages.contains(Stages::F32_RESIDUAL) {
        true => Some(Tensor::random(Format::F32, len, rng)),
        false => residual.as_ref().map(|residual| residual.to(format)),
    };
}

pub(crate) fn add_routed_experts(fusion: &mut Fusion, rng: &mut Rng) {
    fusion.has_int8_wire = false;
    add_forms(fusion, Stages::NONE, rng);
    add_experts(fusion, rng);
    let route = |experts: Experts| experts.shuffled(fusion.problem.hidden, rng);
    fusion.experts = fusion.experts.drain(..).map(route).collect();
}

fn add_experts(Fusion { problem, experts, .. }: &mut Fusion, rng: &mut Rng) {
    let (format, tokens, slots) = (problem.format(), problem.tokens(), rng.usize(1..=2));
    let of_rank = |_| Experts::random(format, tokens, problem.hidden, slots, rng);
    *experts = problem.inputs.iter().map(of_rank).collect();
}
