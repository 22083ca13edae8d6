//! The optional stages around the protocol, and their operands.
//!
//! Every kernel holds the code of all its stages. The loader makes the set of [`Stages`] a
//! constant, so the driver compiles only those that a call uses.

use super::{Address, Divisor};

bitflags::bitflags! {
    /// A set of stages: at most one source, at most one quantiser, and any options that suit those.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
    pub struct Stages: u32 {
        /// Before the sum: indices name the experts' rows that make up a token.
        const MOE_FINALIZE = 1;
        /// Before the sum: every expert has a row for every token.
        const MOE_REDUCTION = 1 << 1;
        /// Indices from a given count on are padding.
        const VALID_ROWS = 1 << 9;
        /// The shared expert is multiplied by the sigmoid of a gate.
        const SHARED_GATE = 1 << 10;
        /// Each addend is rounded to INT8, with a scale for each 32 elements.
        const INT8_WIRE = 1 << 21;
        /// One row is added to the sum.
        const BIAS = 1 << 2;
        /// Each tensor has its own row stride.
        const STRIDED = 1 << 11;

        /// The sum is mixed into several residual streams, and the norm takes a mix of those.
        const HYPER_CONNECTIONS = 1 << 22;
        /// A split norm's input is multiplied by the SiLU of a gate, in f32.
        const NORM_GATE = 1 << 23;

        /// The residual add and RMSNorm.
        const NORM = 1 << 3;
        /// The norms' weights and bias are f32, although the rows are not.
        const F32_WEIGHTS = 1 << 12;
        /// The residual is f32, and so is every value between the sum and `normed`.
        const F32_RESIDUAL = 1 << 13;
        /// Another RMSNorm, before the residual add.
        const PRE_NORM = 1 << 14;
        /// A factor, before the residual add.
        const MULTIPLIER = 1 << 15;
        /// A factor, after the residual add.
        const RESIDUAL_SCALE = 1 << 24;
        /// LayerNorm in place of the last RMSNorm.
        const LAYER_NORM = 1 << 16;
        /// An RMSNorm rounds once more, before its weight.
        const ROUND_BEFORE_WEIGHT = 1 << 17;

        /// FP8 with a given scale.
        const FP8_STATIC = 1 << 4;
        /// FP8 with an f32 scale for each row.
        const FP8_TOKEN = 1 << 5;
        /// FP8 with an f32 scale for each group.
        const FP8_GROUP = 1 << 6;
        /// FP8 with a power of two for each group.
        const FP8_PACKED = 1 << 7;
        /// FP4 with an FP8 scale for each 16 values.
        const NVFP4 = 1 << 8;
        /// FP8 with a power of two for each 32 values.
        const MXFP8 = 1 << 18;
        /// FP4 with a power of two for each 32 values.
        const MXFP4 = 1 << 19;
        /// INT8 with an f32 scale for each row.
        const INT8_TOKEN = 1 << 20;
    }
}

impl Stages {
    /// The all-reduce alone.
    pub const NONE: Self = Self::empty();
    /// Every bit, so that masking with it costs the device no instruction.
    pub const ANY: Self = Self::from_bits_retain(u32::MAX);
    /// The sources, which make an addend of experts' rows.
    pub const EXPERTS: Self = Self::MOE_FINALIZE.union(Self::MOE_REDUCTION);
    /// The stages whose operands are among the [`MoreStageArgs`] or after them.
    pub const IN_SECOND_FETCH: Self = Self::VALID_ROWS
        .union(Self::SHARED_GATE)
        .union(Self::STRIDED)
        .union(Self::HYPER_CONNECTIONS)
        .union(Self::NORM_GATE)
        .union(Self::MULTIPLIER)
        .union(Self::RESIDUAL_SCALE)
        .union(Self::LAYER_NORM);
    /// The stages that vary the norm.
    pub const NORM_FORMS: Self = Self::F32_WEIGHTS
        .union(Self::F32_RESIDUAL)
        .union(Self::PRE_NORM)
        .union(Self::MULTIPLIER)
        .union(Self::RESIDUAL_SCALE)
        .union(Self::LAYER_NORM)
        .union(Self::ROUND_BEFORE_WEIGHT);
    /// The quantisers, which follow the norm.
    pub const QUANTIZERS: Self = Self::FP8_STATIC
        .union(Self::FP8_TOKEN)
        .union(Self::FP8_GROUP)
        .union(Self::FP8_PACKED)
        .union(Self::NVFP4)
        .union(Self::MXFP8)
        .union(Self::MXFP4)
        .union(Self::INT8_TOKEN);

    /// The stages of the same call on f32 rows, whose weights and residual are f32 anyway.
    pub const fn in_f32(self) -> Self {
        self.difference(Self::F32_WEIGHTS.union(Self::F32_RESIDUAL))
    }

    /// How many packs a sum takes for each pack of an addend.
    pub const fn sum_packs(self) -> u32 {
        if self.contains(Self::F32_RESIDUAL) { 2 } else { 1 }
    }

    /// Whether the set has any stage but the norm. Each further stage holds registers.
    pub const fn has_more_than_norm(self) -> bool {
        !self.difference(Self::NORM).is_empty()
    }
}

/// The stages' operands that fit in the first fetch of the [arguments](super::args). A kernel ignores
/// those of the stages that it lacks.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct StageArgs {
    /// One row, which is added to the sum.
    pub bias: Address,
    /// One row: the weight of the norm before the add.
    pub pre_weight: Address,
    /// How the addend is made from the experts' rows, which are the call's input.
    pub experts: ExpertArgs,
    /// The operands of any quantiser.
    pub quant: QuantArgs,
}

/// The operands of the rarer stages, which take a second fetch.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct MoreStageArgs {
    /// LayerNorm's bias: one row, or 0 for none.
    pub norm_bias: Address,
    /// An i32 in device memory: indices from this value on are padding.
    pub valid_rows: Address,
    /// The shared expert's gate, with an element for each token, or the norm's, with a row.
    pub gate: Address,
    /// The factor before the residual add.
    pub multiplier: f32,
    /// The factor after the residual add.
    pub residual_scale: f32,
    /// The tensors' row strides.
    pub strides: Strides,
}

/// The row stride of each tensor, in bytes.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
#[allow(missing_docs, reason = "each is named after its tensor")]
pub struct Strides {
    pub input: u32,
    pub shared_expert: u32,
    pub residual_in: u32,
    pub sum: u32,
    pub normed: u32,
    pub quantized: u32,
    pub gate: u32,
}

/// The most residual streams of a token.
pub const MAX_STREAMS: usize = 4;

/// The operands of hyper-connections. The streams always have the [`Strides`] of the two residuals.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct StreamArgs {
    /// The old streams: `count` adjacent rows for each token.
    pub from: Address,
    /// Where the new streams go.
    pub to: Address,
    /// The sum's factor in each new stream: `count` f32 for each token.
    pub post: Address,
    /// Each old stream's factor in each new one: `count` rows of `count` f32 for each token.
    pub comb: Address,
    /// Each new stream's factor in the row that is normalised, or 0 without a norm.
    pub pre: Address,
    /// The number of streams.
    pub count: u32,
}

/// How a token's addend is made from the experts' rows.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ExpertArgs {
    /// For `MOE_FINALIZE`: an i32 for each token and slot, which names a row or is -1.
    pub indices: Address,
    /// A weight for each token and slot, in the order of the indices or else the rows; 0 for ones.
    pub weights: Address,
    /// A row for each token that is added last, or 0 for none.
    pub shared: Address,
    /// The number of rows that make up a token.
    pub slots: u32,
    /// For `MOE_FINALIZE`: the number of rows that an index can name.
    pub rows: u32,
    /// Multiplies the weighted sum.
    pub routed_scale: f32,
    /// Whether the weights have the element type, and not f32.
    pub narrow_weights: bool,
}

/// Where the quantised rows go, and how they are cut into groups.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct QuantArgs {
    /// The quantised values.
    pub values: Address,
    /// The scales that the kernel works out.
    pub scales: Address,
    /// The address of an f32: FP8's static scale, NVFP4's global scale, or the bound on a token's
    /// largest magnitude. The address is 0 if there is no bound.
    pub given: Address,
    /// Divides by `group_packs`.
    pub per_group: Divisor,
    /// The number of packs that share a scale.
    pub group_packs: u16,
    /// Where each scale lies, if the quantiser has a choice.
    pub layout: ScaleLayout,
    /// Whether the groups' f32 scales are rounded up to powers of two.
    pub power_of_two: bool,
}

/// The order of the scales in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum ScaleLayout {
    /// Token by token.
    #[default]
    Rows,
    /// Group by group.
    Columns,
    /// In tiles of 128 tokens by 4 groups.
    Tiles128,
    /// In tiles of 8 tokens by 4 groups.
    Tiles8,
}
