//! The patterns by their names on the command line, and the library's words for a fusion.

use std::fmt::{self, Display};

use allfuse::{Config, Quantization};
use allfuse_reference::{Experts, Fusion, Quantizer, Tensor};
use clap::ValueEnum;
use fastrand::Rng;

use crate::staged::dtype;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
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
    /// Fused, then NVFP4 with row-major scales
    Nvfp4,
    /// Fused, then NVFP4 with scales in tiles of 128 by 4
    Nvfp4Swizzled,
    /// Gather and weigh each token's experts, add a shared one, then fused
    MoeFinalize,
    /// Weigh every expert for each token, add a shared one, then fused
    MoeReduction,
    /// Fused, with a bias on the sum
    Bias,
}

/// The numbers that some patterns need.
#[derive(Clone, Copy)]
pub struct Numbers {
    /// FP8's static scale, or NVFP4's global one.
    pub scale: f32,
    pub group_size: usize,
    /// The experts' rows that make up a token.
    pub top_k: usize,
}

impl Numbers {
    pub const DEFAULT: Self = Self { scale: 1.0, group_size: 128, top_k: 8 };
}

impl Pattern {
    pub const QUANTIZERS: &[Self] = &[
        Self::Fp8Static,
        Self::Fp8Token,
        Self::Fp8Group,
        Self::Fp8GroupPacked,
        Self::Nvfp4,
        Self::Nvfp4Swizzled,
    ];

    pub fn quantizer(self, Numbers { scale, group_size, .. }: Numbers) -> Option<Quantizer> {
        match self {
            Self::Fp8Static => Some(Quantizer::Static(scale)),
            Self::Fp8Token => Some(Quantizer::PerToken),
            Self::Fp8Group => Some(Quantizer::PerGroup(group_size)),
            Self::Fp8GroupPacked => Some(Quantizer::Packed(group_size)),
            Self::Nvfp4 => Some(Quantizer::Nvfp4(scale)),
            Self::Nvfp4Swizzled => Some(Quantizer::Swizzled(scale)),
            Self::Fused | Self::Plain | Self::MoeFinalize | Self::MoeReduction | Self::Bias => None,
        }
    }

    pub fn has_groups(self) -> bool {
        matches!(self, Self::Fp8Group | Self::Fp8GroupPacked)
    }

    pub fn has_experts(self) -> bool {
        matches!(self, Self::MoeFinalize | Self::MoeReduction)
    }

    /// Makes a fusion that has a norm follow this pattern too, on random operands.
    pub fn apply(self, fusion: &mut Fusion, numbers: Numbers, rng: &mut Rng) {
        let problem = &mut fusion.problem;
        let (format, tokens, hidden) = (problem.format(), problem.tokens(), problem.hidden);
        fusion.quantizer = self.quantizer(numbers).or(fusion.quantizer);
        if self == Self::Plain {
            problem.norm = None;
        } else if self == Self::Bias {
            fusion.bias = Some(Tensor::random(format, hidden, rng));
        } else if self.has_experts() {
            let of_rank = |_| {
                let experts = Experts::random(format, tokens, hidden, numbers.top_k, rng);
                if self == Self::MoeFinalize { experts.shuffled(hidden, rng) } else { experts }
            };
            fusion.experts = problem.inputs.iter().map(of_rank).collect();
        }
    }
}

impl Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

pub fn quantization(quantizer: Quantizer) -> Quantization {
    match quantizer {
        Quantizer::Static(_) => Quantization::Fp8Static,
        Quantizer::PerToken => Quantization::Fp8PerToken,
        Quantizer::PerGroup(size) => Quantization::Fp8PerGroup(size),
        Quantizer::Packed(size) => Quantization::Fp8PerGroupPacked(size),
        Quantizer::Nvfp4(_) => Quantization::Nvfp4,
        Quantizer::Swizzled(_) => Quantization::Nvfp4Swizzled,
    }
}

pub fn pattern_of(fusion: &Fusion) -> allfuse::Pattern {
    let output = match (&fusion.problem.norm, fusion.quantizer) {
        (_, Some(quantizer)) => allfuse::Pattern::quantized(quantization(quantizer)),
        (Some(_), None) => allfuse::Pattern::fused(),
        (None, None) => allfuse::Pattern::all_reduce(),
    };
    let output = if fusion.bias.is_some() { output.bias() } else { output };
    match fusion.experts.first() {
        Some(Experts { indices: Some(_), .. }) => output.moe_finalize(),
        Some(_) => output.moe_reduction(),
        None => output,
    }
}

/// Has the kernels loaded that calls like this one need.
pub fn allow(config: Config, fusion: &Fusion) -> Config {
    config.pattern(dtype(fusion.problem.format()), pattern_of(fusion))
}
