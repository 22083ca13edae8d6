//! Each stage: its name on the command line, its random operands, and how the library is told of it.

use std::borrow::Cow;

use allfuse::fixture::{Extent, Number, Operand, Recipe, Stages};
use allfuse::{Collective, HyperConnections, Quantization, Shape, Strides};
use allfuse_reference::{Experts, Format, Norm, Quantizer, Streams, Tensor};
use clap::ValueEnum;
use fastrand::Rng;

use super::{Along, Task, dtype};

/// What a call computes, as `--pattern` and `--quant` name it.
#[derive(Clone, Copy, PartialEq, ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Pattern {
    /// All-reduce, residual add and RMSNorm
    Fused,
    /// All-reduce alone
    Plain,
    /// Fused, then FP8 with a given scale
    Fp8Static,
    /// Fused, then FP8 with a scale for each token
    Fp8Token,
    /// Fused, then FP8 with an f32 scale for each group
    Fp8Group,
    /// Fused, then FP8 with a packed power of two for each group
    Fp8GroupPacked,
    /// Fused, then FP8 with an f32 scale for each group, in columns as DeepGEMM reads them
    Fp8GroupColumns,
    /// Fused, then NVFP4 with row-major scales
    Nvfp4,
    /// Fused, then NVFP4 with scales in tiles of 128 by 4
    Nvfp4Swizzled,
    /// Fused, then NVFP4 with scales in tiles of 8 by 4
    #[value(name = "nvfp4-8x4")]
    #[strum(serialize = "nvfp4-8x4")]
    Nvfp4Swizzled8x4,
    /// Fused, then MXFP8 with row-major scales
    Mxfp8,
    /// Fused, then MXFP8 with scales in tiles of 128 by 4
    Mxfp8Swizzled,
    /// Fused, then MXFP4 with row-major scales
    Mxfp4,
    /// Fused, then MXFP4 with scales in tiles of 128 by 4
    Mxfp4Swizzled,
    /// Fused, then INT8 with a scale for each token
    Int8Token,
    /// Gather and weigh each token's experts, add a shared one, then fused
    MoeFinalize,
    /// Weigh every expert for each token, add a shared one, then fused
    MoeReduction,
    /// As moe-finalize, with a count of valid rows
    ValidRows,
    /// As moe-finalize, with a gate on the shared expert
    SharedGate,
    /// Fused, with a bias on the sum
    Bias,
    /// Fused, with a norm before the add too
    PreNorm,
    /// Fused, with a multiplier before the add
    Multiplier,
    /// Fused, with a scale after the add
    ResidualScale,
    /// Fused, with four residual streams
    HyperConnections,
    /// A split norm, with a gate
    NormGate,
    /// All-reduce, residual add and LayerNorm with a bias
    LayerNorm,
    /// Fused, with a rounding before the weight
    RoundBeforeWeight,
    /// Fused, with f32 weights
    F32Weights,
    /// Fused, with an f32 residual
    F32Residual,
}

/// The combinations of stages that `check` draws. A GPU compiles kernels for each combination, so
/// they are few, and each holds several stages.
pub const MIXES: &[(Format, &[Pattern])] = {
    use Format::*;
    use Pattern::*;
    &[
        (Bf16, &[MoeFinalize, Fp8Static]),
        (F16, &[Bias, Fp8Token]),
        (F32, &[MoeReduction, Fp8Group]),
        (Bf16, &[PreNorm, RoundBeforeWeight, Mxfp8]),
        (F16, &[F32Weights, F32Residual, Multiplier, LayerNorm, Int8Token]),
        (Bf16, &[ValidRows, SharedGate, Mxfp4]),
        (Bf16, &[Fp8GroupPacked]),
        (F16, &[Nvfp4]),
        (Bf16, &[Bias, F32Weights, F32Residual, PreNorm, Multiplier, ResidualScale]),
        (F16, &[F32Weights, RoundBeforeWeight]),
        (Bf16, &[HyperConnections, MoeFinalize, Fp8Token]),
        (F16, &[HyperConnections, Plain]),
        // Each of the rest differs from one above only in the layout of the scales.
        (F16, &[Nvfp4Swizzled]),
        (F16, &[Nvfp4Swizzled8x4]),
        (F32, &[MoeReduction, Fp8GroupColumns]),
        (Bf16, &[PreNorm, RoundBeforeWeight, Mxfp8Swizzled]),
        (Bf16, &[ValidRows, SharedGate, Mxfp4Swizzled]),
    ]
};

/// The numbers that some patterns need.
#[derive(Clone, Copy)]
pub struct Numbers {
    /// FP8's static scale, or NVFP4's global one.
    pub scale: f32,
    pub group_size: usize,
    /// Whether the f32 scales of groups are rounded up to powers of two.
    pub power_of_two: bool,
    /// Caps a token's largest magnitude, in FP8 with a scale for each token.
    pub amax_bound: Option<f32>,
    /// The number of experts' rows that make up a token.
    pub top_k: usize,
    /// The number of a token's residual streams.
    pub streams: usize,
}

impl Numbers {
    pub const DEFAULT: Self = Self {
        scale: 1.0,
        group_size: 128,
        power_of_two: false,
        amax_bound: None,
        top_k: 8,
        streams: HyperConnections::MAX_STREAMS,
    };
}

impl Pattern {
    pub fn quantizer(self, numbers: Numbers) -> Option<Quantizer> {
        let Numbers { scale, group_size, power_of_two, amax_bound, .. } = numbers;
        Some(match self {
            Self::Fp8Static => Quantizer::Static(scale),
            Self::Fp8Token => amax_bound.map_or(Quantizer::PerToken, Quantizer::Bounded),
            Self::Fp8Group if power_of_two => Quantizer::PowersOfTwo(group_size),
            Self::Fp8Group => Quantizer::PerGroup(group_size),
            Self::Fp8GroupPacked => Quantizer::Packed(group_size),
            Self::Fp8GroupColumns if power_of_two => Quantizer::PowerOfTwoColumns(group_size),
            Self::Fp8GroupColumns => Quantizer::Columns(group_size),
            Self::Nvfp4 => Quantizer::Nvfp4(scale),
            Self::Nvfp4Swizzled => Quantizer::Swizzled(scale),
            Self::Nvfp4Swizzled8x4 => Quantizer::Swizzled8x4(scale),
            Self::Mxfp8 => Quantizer::Mxfp8,
            Self::Mxfp8Swizzled => Quantizer::Mxfp8Swizzled,
            Self::Mxfp4 => Quantizer::Mxfp4,
            Self::Mxfp4Swizzled => Quantizer::Mxfp4Swizzled,
            Self::Int8Token => Quantizer::Int8,
            _ => return None,
        })
    }

    pub fn has_groups(self) -> bool {
        matches!(self, Self::Fp8Group | Self::Fp8GroupPacked | Self::Fp8GroupColumns)
    }

    pub fn has_experts(self) -> bool {
        matches!(self, Self::MoeFinalize | Self::MoeReduction | Self::ValidRows | Self::SharedGate)
    }
}

impl Task {
    /// An all-reduce of no tokens with these patterns, which tells what kernels they need.
    pub fn example(format: Format, patterns: &[Pattern]) -> Self {
        let (widths, rng) = (vec![Numbers::DEFAULT.group_size], &mut Rng::with_seed(0));
        let mut task = Self::random(Collective::AllReduce.into(), format, 0, widths, rng);
        task.add_norm(rng);
        patterns.iter().for_each(|&pattern| task.follow(pattern, Numbers::DEFAULT, rng));
        task
    }

    /// Makes a task that has a norm follow a pattern too, on random operands. The norm's further rows
    /// get the format of its weight, so `F32Weights` must come before them.
    pub fn follow(&mut self, pattern: Pattern, numbers: Numbers, rng: &mut Rng) {
        let (format, tokens, hidden, top_k) =
            (self.format, self.tokens, self.widths[0], numbers.top_k);
        self.quantizer = pattern.quantizer(numbers).or(self.quantizer);
        if pattern.has_experts() {
            let is_reduction = pattern == Pattern::MoeReduction;
            self.experts.resize_with(self.inputs.len(), || {
                let experts = Experts::random(format, tokens, hidden, top_k, rng);
                if is_reduction { experts } else { experts.shuffled(hidden, rng) }
            });
        }
        if pattern == Pattern::HyperConnections {
            self.streams = Some(Streams::random(format, tokens, hidden, numbers.streams, rng));
        }
        let Some(Norm { weight, residual, forms, .. }) = &mut self.norm else { return };
        let (experts, mut random) =
            (self.experts.iter_mut(), |format, len| Tensor::random(format, len, rng));
        let mut row = || Some(random(weight.format(), weight.len()));
        match pattern {
            Pattern::Plain => {
                self.norm = None;
                self.streams.iter_mut().for_each(|streams| streams.pre = None);
            }
            Pattern::HyperConnections => *residual = None,
            Pattern::NormGate => {
                self.gates =
                    self.widths.iter().map(|width| random(format, tokens * width)).collect()
            }
            Pattern::ResidualScale => forms.residual_scale = Some(0.37),
            Pattern::ValidRows => experts
                .for_each(|own| own.valid_rows = Some((tokens * top_k * 7).div_ceil(8) as i32)),
            Pattern::SharedGate => experts.for_each(|own| own.gate = Some(random(format, tokens))),
            Pattern::Bias => self.bias = Some(random(format, hidden)),
            Pattern::PreNorm => forms.pre_weight = row(),
            Pattern::Multiplier => forms.multiplier = Some(0.22),
            Pattern::LayerNorm => (forms.is_layer_norm, forms.bias) = (true, row()),
            Pattern::RoundBeforeWeight => forms.rounds_before_weight = true,
            Pattern::F32Weights => *weight = random(Format::F32, weight.len()),
            Pattern::F32Residual => *residual = Some(random(Format::F32, tokens * hidden)),
            // The quantisers and the plain experts were added above.
            _ => {}
        }
    }

    /// The stages that choose the task's kernels.
    pub fn stages(&self) -> Stages {
        self.recipe(0, self.tokens, self.experts.first()).stages
    }

    /// The library's name for the task's stages.
    pub fn pattern(&self) -> allfuse::Pattern {
        self.recipe(0, self.tokens, self.experts.first()).pattern()
    }

    /// The call of one rank on this many tokens, with its `experts` for that many. Messages make no call,
    /// and get the recipe of a broadcast, which has no stages either.
    pub fn recipe(&self, rank: usize, tokens: usize, experts: Option<&Experts>) -> Recipe {
        let (kind, width) = (self.kind, self.widths[rank]);
        let stages = if self.norm.is_some() { Stages::NORM } else { Stages::NONE };
        let shape = Shape::new(tokens, width, self.dtype());
        let collective = kind.collective.collective().unwrap_or(Collective::Broadcast);
        let mut recipe = Recipe::new(collective, stages, shape);
        (recipe.op, recipe.root) = (kind.op.unwrap_or_default(), kind.root.unwrap_or(0));
        if kind.moves_bytes() {
            let is_by_row = kind.along == Some(Along::Columns);
            let (rows, row_bytes) = if is_by_row { (tokens, width) } else { (1, tokens * width) };
            recipe.extent = Extent::Bytes { rows, row_bytes };
        }
        if kind.picks_column() {
            recipe.first_column = self.widths[..rank].iter().sum();
            let padding = self.paddings.get(rank).filter(|_| width > 0);
            recipe.strides = Strides::default().input(width + padding.unwrap_or(&0));
        } else if !self.has_equal_widths() {
            recipe.widest = Some(self.widest());
        }
        recipe.is_along_columns = kind.scatters_columns();
        if let Some(stride) = self.gap.map(|gap| width + gap) {
            recipe.stages |= Stages::STRIDED;
            recipe.strides = Strides::default().input(stride).residual(stride).output(stride);
        }
        recipe.stages.set(Stages::INT8_WIRE, self.has_int8_wire);
        recipe.stages.set(Stages::BIAS, self.bias.is_some());
        recipe.stages.set(Stages::NORM_GATE, !self.gates.is_empty());
        recipe.stages.set(Stages::HYPER_CONNECTIONS, self.streams.is_some());
        recipe.streams = self.streams.as_ref().map_or(0, |streams| streams.count);
        if let Some(experts) = experts {
            recipe.stages.set(Stages::MOE_FINALIZE, experts.indices.is_some());
            recipe.stages.set(Stages::MOE_REDUCTION, experts.indices.is_none());
            recipe.stages.set(Stages::VALID_ROWS, experts.valid_rows.is_some());
            recipe.stages.set(Stages::SHARED_GATE, experts.gate.is_some());
            recipe.set_number(Number::RoutedScale, experts.routed_scale);
            let weights = dtype(experts.weights.as_ref().map_or(Format::F32, Tensor::format));
            let (slots, rows) = (experts.slots, experts.rows.len() / width);
            recipe.experts = allfuse::fixture::Experts { slots, rows, weights };
        }
        if let Some(Norm { weight, eps, weight_bias, forms, .. }) = &self.norm {
            recipe.stages.set(Stages::F32_WEIGHTS, weight.format() != self.format);
            recipe.stages.set(Stages::F32_RESIDUAL, self.residual_format() != self.format);
            recipe.stages.set(Stages::PRE_NORM, forms.pre_weight.is_some());
            recipe.stages.set(Stages::MULTIPLIER, forms.multiplier.is_some());
            recipe.stages.set(Stages::RESIDUAL_SCALE, forms.residual_scale.is_some());
            recipe.stages.set(Stages::LAYER_NORM, forms.is_layer_norm);
            recipe.stages.set(Stages::ROUND_BEFORE_WEIGHT, forms.rounds_before_weight);
            recipe.set_number(Number::Eps, *eps);
            recipe.set_number(Number::WeightBias, *weight_bias);
            recipe.numbers[Number::Multiplier as usize] = forms.multiplier;
            recipe.numbers[Number::ResidualScale as usize] = forms.residual_scale;
        }
        if let Some(quantizer) = self.quantizer {
            recipe.quantize(quantization(quantizer));
            recipe.has_power_of_two_scales =
                matches!(quantizer, Quantizer::PowersOfTwo(_) | Quantizer::PowerOfTwoColumns(_));
        }
        recipe
    }

    /// The bytes of an operand that a rank's call reads, if it has that operand. A residual comes
    /// whole, even where the rank takes only its share.
    pub(super) fn contents<'a>(
        &'a self,
        operand: Operand,
        rank: usize,
        experts: Option<&'a Experts>,
    ) -> Option<Cow<'a, [u8]>> {
        let (norm, streams) = (self.norm.as_ref(), self.streams.as_ref());
        let bytes = |tensor: &'a Option<Tensor>| Some(tensor.as_ref()?.bytes().into());
        let words = |words: &[i32]| words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let is_bound = matches!(self.quantizer, Some(Quantizer::Bounded(_)));
        let given = || Some(self.quantizer?.given_scale()?.to_le_bytes().to_vec().into());
        match operand {
            Operand::Input if experts.is_none() => Some(self.inputs[rank][..].into()),
            Operand::Input => Some(experts?.rows.bytes().into()),
            Operand::ExpertIndices => experts?.indices.as_deref().map(words),
            Operand::ExpertWeights => bytes(&experts?.weights),
            Operand::ValidRows => Some(words(&[experts?.valid_rows?])),
            Operand::Gate => bytes(&experts?.gate),
            Operand::SharedExpert => bytes(&experts?.shared),
            Operand::Bias => bytes(&self.bias),
            Operand::Post => Some(streams?.post.bytes().into()),
            Operand::Comb => Some(streams?.comb.bytes().into()),
            Operand::Pre => bytes(&streams?.pre),
            Operand::NormGate => Some(self.gates.get(rank)?.bytes().into()),
            Operand::Weight => {
                let first =
                    if self.splits_columns() { self.widths[..rank].iter().sum() } else { 0 };
                let size = norm?.weight.format().bytes();
                Some(norm?.weight.bytes()[first * size..][..self.widths[rank] * size].into())
            }
            Operand::PreWeight => bytes(&norm?.forms.pre_weight),
            Operand::NormBias => bytes(&norm?.forms.bias),
            Operand::StreamsIn => Some(streams?.residual.bytes().into()),
            Operand::ResidualIn => bytes(&norm?.residual),
            Operand::GivenScale => given().filter(|_| !is_bound),
            Operand::AmaxBound => given().filter(|_| is_bound),
            Operand::ResidualOut | Operand::Columns | Operand::Output => None,
            Operand::StreamsOut | Operand::Quantized | Operand::Scales => None,
        }
    }
}

fn quantization(quantizer: Quantizer) -> Quantization {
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
