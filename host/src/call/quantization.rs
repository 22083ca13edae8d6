//! The ways to quantise, and the sizes of what they write.

use allfuse_kernels::abi::stages::{ScaleLayout, Stages};

use crate::{DType, Error, Result, Shape};

const NVFP4_GROUP: usize = 16;
const MX_GROUP: usize = 32;

/// A way to quantise `y`, the rounded `normed`. FP8 is E4M3 and FP4 is E2M1, both saturating and
/// rounding to nearest even; `amax` is the largest `|y|` of those that share a scale. `up(x)` is
/// the least power of two that is not below `x` or 2^-127.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quantization {
    /// `fp8(y * (1 / scale))`, with a given scale.
    Fp8Static,
    /// `fp8(y / s)` with `s = max(amax / 448, 1 / (512 * 448))`. The scales are `[tokens]` of f32.
    Fp8PerToken,
    /// `fp8(y / s)` with `s = max(amax / 448, 1e-10)` for each group of this many elements. The
    /// scales are `[tokens, groups]` of f32.
    Fp8PerGroup(usize),
    /// As [`Fp8PerGroup`](Self::Fp8PerGroup), with `s` rounded up to a power of two. Its biased exponent is the byte
    /// `4 * (group / 4 * padded + token) + group % 4`, where `padded` is the number of tokens rounded
    /// up to a multiple of 4. The padding is zeroed.
    Fp8PerGroupPacked(usize),
    /// `fp4(y * global / s)` with `s = fp8(global * amax / 6)` for each 16 elements, the even ones in
    /// the low nibbles. The scales are `[tokens, hidden / 16]` of FP8.
    Nvfp4,
    /// NVFP4 with the scales in tiles of 128 tokens by 4 groups. The padding is zeroed.
    Nvfp4Swizzled,
    /// NVFP4 with the scales in tiles of 8 tokens by 4 groups.
    Nvfp4Swizzled8x4,
    /// As [`Fp8PerGroup`](Self::Fp8PerGroup), with the scales as DeepGEMM reads them: `[groups, padded]`,
    /// where `padded` is the number of tokens rounded up to a multiple of 4. The padding is zeroed.
    Fp8PerGroupColumns(usize),
    /// `fp8(y / s)` with `s = up(amax / 448)` for each 32 elements. The scales are
    /// `[tokens, hidden / 32]` biased exponents.
    Mxfp8,
    /// MXFP8 with the scales in tiles of 128 tokens by 4 groups. The padding is zeroed.
    Mxfp8Swizzled,
    /// `fp4(y / s)` with `s = up(amax / 6)` for each 32 elements, the even ones in the low nibbles.
    /// The scales are `[tokens, hidden / 32]` biased exponents.
    Mxfp4,
    /// MXFP4 with the scales in tiles of 128 tokens by 4 groups. The padding is zeroed.
    Mxfp4Swizzled,
    /// `y / s` to the nearest even integer from -127 to 127, with `s = amax / 127`, or 0 if `s` is 0 or
    /// NaN. The scales are `[tokens]` of f32.
    Int8PerToken,
}

impl Quantization {
    /// The size of the quantised values.
    pub fn value_bytes(self, shape: Shape) -> usize {
        let is_fp4 = self.stage().intersects(Stages::NVFP4 | Stages::MXFP4);
        let row = if is_fp4 { shape.hidden / 2 } else { shape.hidden };
        shape.tokens.saturating_mul(row)
    }

    /// The size of the scales that a call writes, padding included.
    pub fn scale_bytes(self, shape: Shape) -> usize {
        let Shape { tokens, hidden, .. } = shape;
        let groups = hidden.checked_div(self.group_size(shape)).unwrap_or(0);
        let padded = |count: usize, to| count.div_ceil(to).saturating_mul(to);
        match self {
            Self::Fp8Static => 0,
            Self::Fp8PerToken | Self::Int8PerToken | Self::Fp8PerGroup(_) => {
                tokens.saturating_mul(groups).saturating_mul(4)
            }
            Self::Fp8PerGroupColumns(_) => {
                padded(tokens, 4).saturating_mul(groups).saturating_mul(4)
            }
            Self::Fp8PerGroupPacked(_) => {
                let full_columns = padded(tokens, 4).saturating_mul(groups.saturating_sub(1) / 4);
                full_columns.saturating_add(tokens).saturating_mul(4)
            }
            Self::Nvfp4 | Self::Mxfp8 | Self::Mxfp4 => tokens.saturating_mul(groups),
            Self::Nvfp4Swizzled | Self::Mxfp8Swizzled | Self::Mxfp4Swizzled => {
                padded(tokens, 128).saturating_mul(padded(groups, 4))
            }
            Self::Nvfp4Swizzled8x4 => padded(tokens, 8).saturating_mul(padded(groups, 4)),
        }
    }

    pub(crate) fn stage(self) -> Stages {
        match self {
            Self::Fp8Static => Stages::FP8_STATIC,
            Self::Fp8PerToken => Stages::FP8_TOKEN,
            Self::Fp8PerGroup(_) | Self::Fp8PerGroupColumns(_) => Stages::FP8_GROUP,
            Self::Fp8PerGroupPacked(_) => Stages::FP8_PACKED,
            Self::Nvfp4 | Self::Nvfp4Swizzled | Self::Nvfp4Swizzled8x4 => Stages::NVFP4,
            Self::Mxfp8 | Self::Mxfp8Swizzled => Stages::MXFP8,
            Self::Mxfp4 | Self::Mxfp4Swizzled => Stages::MXFP4,
            Self::Int8PerToken => Stages::INT8_TOKEN,
        }
    }

    pub(super) fn layout(self) -> ScaleLayout {
        match self {
            Self::Fp8PerGroupColumns(_) => ScaleLayout::Columns,
            Self::Nvfp4Swizzled | Self::Mxfp8Swizzled | Self::Mxfp4Swizzled => {
                ScaleLayout::Tiles128
            }
            Self::Nvfp4Swizzled8x4 => ScaleLayout::Tiles8,
            _ => ScaleLayout::Rows,
        }
    }

    pub(super) fn group_size(self, shape: Shape) -> usize {
        match self {
            Self::Fp8Static | Self::Fp8PerToken | Self::Int8PerToken => shape.hidden,
            Self::Fp8PerGroup(size)
            | Self::Fp8PerGroupPacked(size)
            | Self::Fp8PerGroupColumns(size) => size,
            Self::Nvfp4 | Self::Nvfp4Swizzled | Self::Nvfp4Swizzled8x4 => NVFP4_GROUP,
            Self::Mxfp8 | Self::Mxfp8Swizzled | Self::Mxfp4 | Self::Mxfp4Swizzled => MX_GROUP,
        }
    }

    /// Refuses rows that cannot be quantised so. The shape must be a supported one.
    pub(crate) fn check(self, shape: Shape) -> Result<()> {
        let (size, per_pack) = (self.group_size(shape), shape.dtype.per_pack());
        let reason = if self.stage() == Stages::NVFP4 && shape.dtype == DType::F32 {
            "NVFP4 takes f16 or bf16, not f32".into()
        } else if !shape.hidden.is_multiple_of(size) {
            format!("the group size {size} does not divide the hidden size {}", shape.hidden)
        } else if !size.is_multiple_of(per_pack) {
            format!("the group size {size} is not a multiple of {per_pack}, which is 16 bytes")
        } else {
            return Ok(());
        };
        Err(Error::UnsupportedShape { shape, reason })
    }
}
