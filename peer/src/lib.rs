//! The patterns, which `compare` and the shim share, and the parts of both programs' charts.

pub mod svg;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// What a call computes. A pattern that `allfuse bench` also has keeps its name from there.
///
/// The order is that of `Pattern` in harness/side.h, which passes it to the shim as a number.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
#[repr(i32)]
#[allow(missing_docs, reason = "peer/README.md describes each")]
pub enum Pattern {
    #[default]
    Fused,
    Plain,
    Fp8Static,
    Fp8Token,
    Fp8Group,
    Fp8GroupPacked,
    Nvfp4,
    MoeFinalize,
    ValidRows,
    SharedGate,
    F32Weights,
    F32Residual,
    PreNorm,
    Multiplier,
    LayerNorm,
    RoundBeforeWeight,
    Bias,
    Strides,
    Fp8TokenBounded,
    Fp8GroupColumns,
    Fp8GroupPowerOfTwo,
    Nvfp4Swizzled,
    #[value(name = "nvfp4-8x4")]
    #[serde(rename = "nvfp4-8x4")]
    Nvfp4Swizzled8x4,
    Mxfp8,
    Mxfp8Swizzled,
    Mxfp4,
    Mxfp4Swizzled,
    Int8Token,
    AllGather,
    ReduceScatter,
    Broadcast,
    ShardedNorm,
    Argmax,
    HyperConnections,
}

impl Pattern {
    /// Whether this is the fused call with a stage added.
    pub fn is_form(self) -> bool {
        !matches!(self, Self::Fused | Self::Plain) && !self.is_collective()
    }

    /// Whether this is a form that models ask for, which has a speed target.
    pub fn is_model_form(self) -> bool {
        self.is_form() && self > Self::MoeFinalize
    }

    /// Whether this is a collective other than the all-reduce.
    pub fn is_collective(self) -> bool {
        use Pattern::*;
        matches!(self, AllGather | ReduceScatter | Broadcast | ShardedNorm | Argmax)
    }
}

serde_plain::derive_display_from_serialize!(Pattern);
