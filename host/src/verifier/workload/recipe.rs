//! The reference's fusions, in the library's terms.

use allfuse_reference::{Format, Fusion, Problem, Quantizer, Tensor};

use super::others::Kind;
use crate::fixture::{Experts, Extent, Operand, Recipe, Stages};
use crate::{Collective, DType, Quantization, Shape};

pub(super) fn shape(problem: &Problem) -> Shape {
    let dtype = match problem.format() {
        Format::F16 => DType::F16,
        Format::Bf16 => DType::Bf16,
        Format::F32 => DType::F32,
    };
    Shape::new(problem.tokens(), problem.hidden, dtype)
}

/// A rank's call, apart from its tensors.
pub(super) fn recipe(kind: Kind, fusion: &Fusion, rank: usize) -> Recipe {
    let (Fusion { problem, bias, quantizer, .. }, shape) = (fusion, shape(&fusion.problem));
    let (norm, experts) = (problem.norm.as_ref(), fusion.experts.get(rank));
    let mut stages = Stages::NONE;
    stages.set(Stages::MOE_FINALIZE, experts.is_some_and(|experts| experts.indices.is_some()));
    stages.set(Stages::MOE_REDUCTION, experts.is_some_and(|experts| experts.indices.is_none()));
    stages.set(Stages::INT8_WIRE, fusion.has_int8_wire);
    stages.set(Stages::BIAS, bias.is_some());
    stages.set(Stages::NORM, norm.is_some());
    stages.set(Stages::PRE_NORM, norm.is_some_and(|norm| norm.forms.pre_weight.is_some()));
    stages.set(Stages::LAYER_NORM, norm.is_some_and(|norm| norm.forms.is_layer_norm));
    stages.set(Stages::F32_RESIDUAL, problem.total_format() != problem.format());

    let mut recipe = Recipe::new(kind.collective, stages, shape);
    (recipe.op, recipe.root) = (kind.op, kind.root);
    match kind.collective {
        Collective::AllGather => {
            recipe.extent = Extent::Bytes { rows: shape.tokens, row_bytes: shape.row_bytes() };
        }
        Collective::Argmax => recipe.first_column = rank * shape.hidden,
        Collective::SplitNorm if kind.empty_rank == Some(rank) => {
            (recipe.extent, recipe.widest) =
                (Extent::Rows(Shape { hidden: 0, ..shape }), Some(shape.hidden));
        }
        _ => {}
    }
    if let Some(experts) = experts {
        let rows = experts.rows.len() / shape.hidden;
        recipe.experts = Experts { slots: experts.slots, rows, weights: DType::F32 };
    }
    match *quantizer {
        None => {}
        Some(Quantizer::PerToken) => recipe.quantize(Quantization::Fp8PerToken),
        Some(Quantizer::PerGroup(size)) => recipe.quantize(Quantization::Fp8PerGroup(size)),
        Some(other) => panic!("no schedule draws {other:?}"),
    }
    recipe
}

/// The bytes of an operand that a rank's call reads, if it has that operand. A residual comes whole,
/// even where the rank takes only its share.
pub(super) fn contents(fusion: &Fusion, rank: usize, operand: Operand) -> Option<&[u8]> {
    let (norm, experts) = (fusion.problem.norm.as_ref(), fusion.experts.get(rank));
    let tensor = match operand {
        Operand::Input => Some(experts.map_or(&fusion.problem.inputs[rank], |own| &own.rows)),
        Operand::ExpertIndices => return experts?.indices.as_deref().map(bytemuck::cast_slice),
        Operand::ExpertWeights => experts?.weights.as_ref(),
        Operand::SharedExpert => experts?.shared.as_ref(),
        Operand::Bias => fusion.bias.as_ref(),
        Operand::Weight => Some(&norm?.weight),
        Operand::PreWeight => norm?.forms.pre_weight.as_ref(),
        Operand::ResidualIn => norm?.residual.as_ref(),
        _ => None,
    };
    tensor.map(Tensor::bytes)
}

/// Whether a call writes the operand. It writes every output that its stages allow.
pub(super) fn writes(recipe: &Recipe, operand: Operand) -> bool {
    match operand {
        Operand::Output => true,
        Operand::ResidualOut => recipe.stages.contains(Stages::NORM),
        Operand::Columns => recipe.collective == Collective::Argmax,
        Operand::Quantized | Operand::Scales => recipe.quantization.is_some(),
        _ => false,
    }
}
