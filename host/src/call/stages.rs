//! The one declaration of each stage on the host: its names, its operands, its setters, and where the
//! kernel finds its operands.

use std::fmt;

use allfuse_kernels::abi::Divisor;
use allfuse_kernels::abi::args::NormArgs;
use allfuse_kernels::abi::stages::{
    ExpertArgs, MoreStageArgs, QuantArgs, StageArgs, Stages, StreamArgs,
};
use strum::{EnumCount, VariantArray};

use super::{Call, Quantization};
use crate::DType;

/// Each stage, its key in tuning files, and its name in messages. Users keep the keys.
const STAGES: &[(Stages, &str, &str)] = &[
    (Stages::MOE_FINALIZE, "moe_finalize", "MoE finalize"),
    (Stages::MOE_REDUCTION, "moe_reduction", "MoE reduction"),
    (Stages::VALID_ROWS, "valid_rows", "valid rows"),
    (Stages::SHARED_GATE, "shared_gate", "shared gate"),
    (Stages::INT8_WIRE, "int8_wire", "INT8 wire"),
    (Stages::BIAS, "bias", "bias"),
    (Stages::HYPER_CONNECTIONS, "hyper_connections", "hyper-connections"),
    (Stages::NORM_GATE, "norm_gate", "norm gate"),
    (Stages::NORM, "norm", "norm"),
    (Stages::PRE_NORM, "pre_norm", "norm before the add"),
    (Stages::MULTIPLIER, "multiplier", "multiplier"),
    (Stages::RESIDUAL_SCALE, "residual_scale", "residual scale"),
    (Stages::F32_RESIDUAL, "f32_residual", "f32 residual"),
    (Stages::LAYER_NORM, "layer_norm", "LayerNorm"),
    (Stages::ROUND_BEFORE_WEIGHT, "round_before_weight", "rounding before the weight"),
    (Stages::F32_WEIGHTS, "f32_weights", "f32 weights"),
    (Stages::FP8_STATIC, "fp8_static", "static FP8"),
    (Stages::FP8_TOKEN, "fp8_per_token", "per-token FP8"),
    (Stages::FP8_GROUP, "fp8_per_group", "per-group FP8"),
    (Stages::FP8_PACKED, "fp8_per_group_packed", "packed per-group FP8"),
    (Stages::NVFP4, "nvfp4", "NVFP4"),
    (Stages::MXFP8, "mxfp8", "MXFP8"),
    (Stages::MXFP4, "mxfp4", "MXFP4"),
    (Stages::INT8_TOKEN, "int8_per_token", "per-token INT8"),
    (Stages::STRIDED, "strides", "strides"),
];
const _: () =
    assert!(STAGES.len() as u32 == Stages::all().bits().count_ones(), "a stage lacks its row");

/// A tensor that a call can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumCount, VariantArray)]
#[allow(missing_docs, reason = "`spec` describes each")]
pub enum Operand {
    Input,
    ExpertIndices,
    ExpertWeights,
    ValidRows,
    Gate,
    SharedExpert,
    Bias,
    StreamsIn,
    StreamsOut,
    Post,
    Comb,
    Pre,
    NormGate,
    Weight,
    PreWeight,
    NormBias,
    ResidualIn,
    ResidualOut,
    Columns,
    Output,
    Quantized,
    Scales,
    GivenScale,
    AmaxBound,
}

/// An operand's name in errors, its size and type, and what the kernel does to it.
pub(super) struct Spec(pub &'static str, pub Size, pub Type, pub Access);

/// How many elements an operand has.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Size {
    RowPerToken,
    OneRow,
    OnePerSlot,
    OnePerToken,
    OnePerStream,
    OnePerPairOfStreams,
    One,
    /// As many as the quantisation has scales.
    Scales,
}

/// The type of an operand's elements.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Type {
    /// The call's own.
    Element,
    /// f32 if the call has this stage, and else the call's own.
    F32With(Stages),
    ExpertWeight,
    Quantized,
    /// An f32 or a 32-bit integer.
    Word,
}

/// What the kernel does to an operand, which decides what may overlap it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Access {
    /// Each element is read by the thread that then writes that element of the outputs.
    ReadOnce,
    /// Read at any time, so no output may replace it.
    Read,
    /// Written element for element like the inputs, one of which it may replace.
    Written,
    /// Written in a layout of its own.
    WrittenApart,
}

impl Operand {
    /// Every operand, in the order in which they are checked.
    pub const ALL: &[Self] = Self::VARIANTS;

    pub(super) const fn spec(self) -> Spec {
        use {Access::*, Size::*, Type::*};
        let (weight, sum) = (F32With(Stages::F32_WEIGHTS), F32With(Stages::F32_RESIDUAL));
        match self {
            Self::Input => Spec("input", RowPerToken, Element, ReadOnce),
            Self::ExpertIndices => Spec("expert indices", OnePerSlot, Word, Read),
            Self::ExpertWeights => Spec("expert weights", OnePerSlot, ExpertWeight, Read),
            Self::ValidRows => Spec("valid_rows", One, Word, Read),
            Self::Gate => Spec("gate", OnePerToken, Element, Read),
            Self::SharedExpert => Spec("shared_expert", RowPerToken, Element, ReadOnce),
            Self::Bias => Spec("bias", OneRow, Element, Read),
            Self::StreamsIn => Spec("residual_in", RowPerToken, Element, ReadOnce),
            Self::StreamsOut => Spec("residual_out", RowPerToken, Element, Written),
            Self::Post => Spec("post", OnePerStream, Word, Read),
            Self::Comb => Spec("comb", OnePerPairOfStreams, Word, Read),
            Self::Pre => Spec("pre", OnePerStream, Word, Read),
            Self::NormGate => Spec("gate", RowPerToken, Element, ReadOnce),
            Self::Weight => Spec("weight", OneRow, weight, Read),
            Self::PreWeight => Spec("pre_norm weight", OneRow, weight, Read),
            Self::NormBias => Spec("layer_norm bias", OneRow, weight, Read),
            Self::ResidualIn => Spec("residual_in", RowPerToken, sum, ReadOnce),
            Self::ResidualOut => Spec("residual_out", RowPerToken, sum, Written),
            Self::Columns => Spec("indices", OnePerToken, Word, WrittenApart),
            Self::Output => Spec("output", RowPerToken, Element, Written),
            Self::Quantized => Spec("quantized", RowPerToken, Quantized, WrittenApart),
            Self::Scales => Spec("scales", Scales, Word, WrittenApart),
            Self::GivenScale => Spec("scale", One, Word, Read),
            Self::AmaxBound => Spec("amax_bound", One, Word, Read),
        }
    }

    /// Whether a typical call with these stages has the operand, as those that `tune` times do.
    pub(crate) fn is_typical_with(self, stages: Stages) -> bool {
        let (has_norm, has_streams) =
            (stages.contains(Stages::NORM), stages.contains(Stages::HYPER_CONNECTIONS));
        stages.intersects(match self {
            Self::Input | Self::Columns => return true,
            Self::Output => {
                return !stages.intersects(Stages::QUANTIZERS) && (has_norm || !has_streams);
            }
            Self::Pre => return has_norm && has_streams,
            Self::AmaxBound => return false,
            Self::ExpertIndices => Stages::MOE_FINALIZE,
            Self::ExpertWeights => Stages::MOE_REDUCTION,
            Self::ValidRows => Stages::VALID_ROWS,
            Self::Gate | Self::SharedExpert => Stages::SHARED_GATE,
            Self::Bias => Stages::BIAS,
            Self::StreamsIn | Self::StreamsOut | Self::Post | Self::Comb => {
                Stages::HYPER_CONNECTIONS
            }
            Self::NormGate => Stages::NORM_GATE,
            Self::Weight => Stages::NORM,
            Self::ResidualIn | Self::ResidualOut => return has_norm && !has_streams,
            Self::PreWeight => Stages::PRE_NORM,
            Self::NormBias => Stages::LAYER_NORM,
            Self::Quantized | Self::Scales => Stages::QUANTIZERS,
            Self::GivenScale => Stages::FP8_STATIC | Stages::NVFP4,
        })
    }
}

/// A number that a call can have. Each is finite.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, VariantArray, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[allow(missing_docs, reason = "each is named after its setter")]
pub enum Number {
    RoutedScale,
    Eps,
    WeightBias,
    Multiplier,
    ResidualScale,
}

impl Number {
    pub(super) const fn default(self) -> f32 {
        match self {
            Self::Eps => 1e-5,
            Self::WeightBias => 0.0,
            Self::RoutedScale | Self::Multiplier | Self::ResidualScale => 1.0,
        }
    }
}

/// The setters of the norm's forms, for the raw builder and the typed ones.
macro_rules! norm_forms {
    (of any norm) => {
        /// Sets the number added to the mean square: finite, and not negative.
        pub fn eps(self, eps: f32) -> Self {
            self.with_number(Number::Eps, eps)
        }

        /// Sets the finite number added to each weight: 1 for Gemma, 0 by default.
        pub fn weight_bias(self, weight_bias: f32) -> Self {
            self.with_number(Number::WeightBias, weight_bias)
        }

        /// Rounds once more, as the Llama norm of Transformers does:
        /// `rn(rn(residual * (1 / sqrt(..))) * (weight_bias + weight))`. Not for a LayerNorm.
        pub fn round_before_weight(self) -> Self {
            self.with_stage(Stages::ROUND_BEFORE_WEIGHT)
        }
    };
    (around the add) => {
        /// Has `residual = rn(rn(sum * multiplier) + residual_in)`, as Granite does. The number is finite.
        pub fn multiplier(self, multiplier: f32) -> Self {
            self.with_stage(Stages::MULTIPLIER).with_number(Number::Multiplier, multiplier)
        }

        /// Has `residual = rn(rn(sum + residual_in) * scale)`, as Gemma 4 does. The number is finite.
        pub fn residual_scale(self, scale: f32) -> Self {
            self.with_stage(Stages::RESIDUAL_SCALE).with_number(Number::ResidualScale, scale)
        }
    };
    (with weights $Weight:ty) => {
        /// Normalises the sum before the residual is added too, as Gemma 2 and 3 do: an RMSNorm with this
        /// weight, and with the same `eps`, `weight_bias` and rounding.
        pub fn pre_norm(self, weight: $Weight) -> Self {
            self.with_stage(Stages::PRE_NORM).with_tensor(Operand::PreWeight, weight)
        }
    };
}

pub(crate) use norm_forms;

impl Call {
    /// The stages' operands as the kernel takes them. `at` gives each tensor's address there.
    pub(super) fn stage_args(
        &self,
        at: impl Fn(Operand) -> u64,
    ) -> (NormArgs, StageArgs, MoreStageArgs, StreamArgs) {
        let (recipe, shape) = (self.recipe(), self.recipe().extent.shape());
        let streams = StreamArgs {
            from: at(Operand::StreamsIn),
            to: at(Operand::StreamsOut),
            post: at(Operand::Post),
            comb: at(Operand::Comb),
            pre: at(Operand::Pre),
            count: recipe.streams as u32,
        };
        let norm = NormArgs {
            residual_in: at(Operand::ResidualIn),
            weight: at(Operand::Weight),
            normed: if recipe.stages.contains(Stages::NORM) { at(Operand::Output) } else { 0 },
            eps: recipe.number(Number::Eps),
            weight_bias: recipe.number(Number::WeightBias),
        };
        let experts = ExpertArgs {
            indices: at(Operand::ExpertIndices),
            weights: at(Operand::ExpertWeights),
            shared: at(Operand::SharedExpert),
            slots: recipe.experts.slots as u32,
            rows: recipe.input_rows() as u32,
            routed_scale: recipe.number(Number::RoutedScale),
            narrow_weights: recipe.experts.weights != DType::F32,
        };
        let quant = recipe.quantization.map_or_else(QuantArgs::default, |quantization| {
            let group_packs = (quantization.group_size(shape) / shape.dtype.per_pack()) as u16;
            QuantArgs {
                values: at(Operand::Quantized),
                scales: at(Operand::Scales),
                // No quantiser takes both.
                given: at(Operand::GivenScale) | at(Operand::AmaxBound),
                per_group: Divisor::new(group_packs.into()),
                group_packs,
                layout: quantization.layout(),
                power_of_two: recipe.has_power_of_two_scales,
            }
        });
        let more = MoreStageArgs {
            norm_bias: at(Operand::NormBias),
            valid_rows: at(Operand::ValidRows),
            // No collective takes both.
            gate: at(Operand::Gate) | at(Operand::NormGate),
            multiplier: recipe.number(Number::Multiplier),
            residual_scale: recipe.number(Number::ResidualScale),
            strides: recipe.stride_args(),
        };
        (
            norm,
            StageArgs {
                bias: at(Operand::Bias),
                pre_weight: at(Operand::PreWeight),
                experts,
                quant,
            },
            more,
            streams,
        )
    }
}

/// A combination of stages, for [`Config::pattern`](crate::Config::pattern).
///
/// Each has kernels of its own. Other options, such as the residual, the shared expert, the group
/// size and the layout of the scales, may differ from call to call. Each form of the norm makes a
/// pattern a fused one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[must_use]
pub struct Pattern(pub(crate) Stages);

impl Pattern {
    /// The pattern of [`Call::all_reduce`](crate::Call::all_reduce).
    pub const fn all_reduce() -> Self {
        Self(Stages::NONE)
    }

    /// The pattern of [`Call::fused`](crate::Call::fused) with [`RmsNorm::new`](crate::RmsNorm::new).
    pub const fn fused() -> Self {
        Self(Stages::NORM)
    }

    /// The pattern of a fused call with [`RmsNorm::quantized`](crate::RmsNorm::quantized).
    pub fn quantized(quantization: Quantization) -> Self {
        Self(Stages::NORM | quantization.stage())
    }

    /// With a [`MoeFinalize`](crate::MoeFinalize) for its input, in place of any other.
    pub fn moe_finalize(self) -> Self {
        self.with_source(Stages::MOE_FINALIZE)
    }

    /// With a [`MoeReduction`](crate::MoeReduction) for its input, in place of any other.
    pub fn moe_reduction(self) -> Self {
        self.with_source(Stages::MOE_REDUCTION)
    }

    /// Whether a rank's addend is its input unchanged, so that peers could read it where it lies.
    pub(crate) fn adds_input_as_it_is(self) -> bool {
        !self.0.intersects(Stages::EXPERTS | Stages::INT8_WIRE)
    }

    /// With the [INT8 wire](crate::Call::int8_wire).
    pub fn int8_wire(self) -> Self {
        Self(self.0 | Stages::INT8_WIRE)
    }

    /// With a [`bias`](crate::Call::bias).
    pub fn bias(self) -> Self {
        Self(self.0 | Stages::BIAS)
    }

    /// With a [`MoeFinalize`](crate::MoeFinalize) that has
    /// [`valid_rows`](crate::MoeFinalize::valid_rows) for its input, in place of any other.
    pub fn moe_finalize_with_valid_rows(self) -> Self {
        self.with_source(Stages::MOE_FINALIZE | Stages::VALID_ROWS)
    }

    /// With a [gate](crate::MoeFinalize::gated_shared_expert) on the shared expert of either MoE input.
    pub fn shared_gate(self) -> Self {
        Self(self.0 | Stages::SHARED_GATE)
    }

    /// With [`strides`](crate::Call::strides), whatever they are.
    pub fn strides(self) -> Self {
        Self(self.0 | Stages::STRIDED)
    }

    /// With [`f32_weights`](crate::RmsNorm::f32_weights).
    pub fn f32_weights(self) -> Self {
        self.with_form(Stages::F32_WEIGHTS)
    }

    /// With an [`f32_residual`](crate::RmsNorm::f32_residual).
    pub fn f32_residual(self) -> Self {
        self.with_form(Stages::F32_RESIDUAL)
    }

    /// With a [norm before the add](crate::RmsNorm::pre_norm).
    pub fn pre_norm(self) -> Self {
        self.with_form(Stages::PRE_NORM)
    }

    /// With a [`multiplier`](crate::RmsNorm::multiplier).
    pub fn multiplier(self) -> Self {
        self.with_form(Stages::MULTIPLIER)
    }

    /// With a [`residual_scale`](crate::RmsNorm::residual_scale).
    pub fn residual_scale(self) -> Self {
        self.with_form(Stages::RESIDUAL_SCALE)
    }

    /// With [`HyperConnections`](crate::HyperConnections): before the norm of a fused pattern, or else alone.
    pub fn hyper_connections(self) -> Self {
        Self(self.0 | Stages::HYPER_CONNECTIONS)
    }

    /// With a [`norm_gate`](crate::Call::norm_gate), which only a split norm takes.
    pub fn norm_gate(self) -> Self {
        self.with_form(Stages::NORM_GATE)
    }

    /// With a [`layer_norm`](crate::RmsNorm::layer_norm), whether that has a bias or not.
    pub fn layer_norm(self) -> Self {
        self.with_form(Stages::LAYER_NORM)
    }

    /// With [`round_before_weight`](crate::RmsNorm::round_before_weight).
    pub fn round_before_weight(self) -> Self {
        self.with_form(Stages::ROUND_BEFORE_WEIGHT)
    }

    fn with_source(self, source: Stages) -> Self {
        Self(self.0.difference(Stages::EXPERTS | Stages::VALID_ROWS) | source)
    }

    fn with_form(self, form: Stages) -> Self {
        Self(self.0 | Stages::NORM | form)
    }

    /// The pattern without the stages that change nothing for this type.
    pub(crate) const fn on(self, dtype: DType) -> Self {
        if matches!(dtype, DType::F32) { Self(self.0.in_f32()) } else { self }
    }

    /// Why its stages make no sense together, if they do not.
    pub(crate) fn conflict(self) -> Option<&'static str> {
        let has = |stages: Stages| self.0.intersects(stages);
        let has_several = |stages: Stages| (self.0 & stages).bits().count_ones() > 1;
        let of_the_add =
            Stages::PRE_NORM | Stages::MULTIPLIER | Stages::RESIDUAL_SCALE | Stages::F32_RESIDUAL;
        let rules = [
            (
                has(Stages::HYPER_CONNECTIONS) && has(of_the_add),
                "hyper-connections take no norm before the add, multiplier, residual scale or f32 residual",
            ),
            (has(Stages::SHARED_GATE) && !has(Stages::EXPERTS), "a shared gate needs an MoE input"),
            (
                has(Stages::LAYER_NORM) && has(Stages::ROUND_BEFORE_WEIGHT),
                "rounding before the weight is for RMSNorm, not LayerNorm",
            ),
            // No setter makes the rest, but a tuning file can hold them.
            (has(Stages::VALID_ROWS) && !has(Stages::MOE_FINALIZE), "valid rows need MoE finalize"),
            (
                has(Stages::NORM_FORMS | Stages::NORM_GATE | Stages::QUANTIZERS)
                    && !has(Stages::NORM),
                "the norm is missing",
            ),
            (
                has_several(Stages::EXPERTS) || has_several(Stages::QUANTIZERS),
                "two stages are of one kind",
            ),
        ];
        rules.into_iter().find_map(|(is_broken, rule)| is_broken.then_some(rule))
    }

    /// The names of its stages in messages.
    pub(crate) fn names(self) -> impl Iterator<Item = &'static str> {
        STAGES.iter().filter(move |(stage, ..)| self.0.contains(*stage)).map(|&(.., name)| name)
    }

    /// The keys of its stages in tuning files.
    pub(crate) fn keys(self) -> impl Iterator<Item = &'static str> {
        STAGES.iter().filter(move |(stage, ..)| self.0.contains(*stage)).map(|&(_, key, _)| key)
    }

    /// `None` if a key is unknown or repeated, or the stages do not go together.
    pub(crate) fn from_keys(keys: &[String]) -> Option<Self> {
        let named = STAGES.iter().filter(|(_, key, _)| keys.iter().any(|given| given == key));
        let pattern = Self(named.map(|&(stage, ..)| stage).collect());
        (pattern.keys().count() == keys.len() && pattern.conflict().is_none()).then_some(pattern)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.contains(Stages::NORM) { "fused" } else { "plain" })?;
        Self(self.0 - Stages::NORM).names().try_for_each(|name| write!(f, " + {name}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_setters_make_is_a_pattern() {
        let read =
            |stages| Pattern::from_keys(&Vec::from_iter(Pattern(stages).keys().map(String::from)));
        let gemma = Pattern::quantized(Quantization::Mxfp8).pre_norm();
        assert_eq!(read(gemma.0), Some(gemma));
        for odd in [Stages::EXPERTS, Stages::VALID_ROWS, Stages::PRE_NORM, gemma.0 | Stages::NVFP4]
        {
            assert_eq!(read(odd), None);
        }
        assert_eq!(Pattern::from_keys(&["norm".into(), "norm".into()]), None);
    }
}
