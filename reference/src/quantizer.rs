//! From `normed` to the bytes of the quantised values and their scales.

use crate::minifloat::{FP8_NAN, fp4, fp8, fp8_value};
use crate::mismatch::check_bytes;
use crate::scale_layouts::{columns, pack, swizzle, swizzle_8x4};
use crate::{Mismatch, Tensor};

const LEAST_TOKEN_SCALE: f32 = 1.0 / (512.0 * 448.0);

/// A scheme for quantising rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quantizer {
    /// FP8 with this scale.
    Static(f32),
    /// FP8 with an f32 scale for each row.
    PerToken,
    /// FP8 with an f32 scale for each group of this size.
    PerGroup(usize),
    /// FP8 with a power of two for each group of this size, packed four to a word.
    Packed(usize),
    /// NVFP4 with this global scale, and the groups' scales row by row.
    Nvfp4(f32),
    /// NVFP4 with this global scale, and the groups' scales in tiles of 128 by 4.
    Swizzled(f32),
    /// NVFP4 with this global scale, and the groups' scales in tiles of 8 by 4.
    Swizzled8x4(f32),
    /// As [`PerToken`](Self::PerToken), with this bound on the largest magnitude.
    Bounded(f32),
    /// As [`PerGroup`](Self::PerGroup), with the scales rounded up to powers of two.
    PowersOfTwo(usize),
    /// As [`PerGroup`](Self::PerGroup), with the scales group by group.
    Columns(usize),
    /// As [`Columns`](Self::Columns), with the scales rounded up to powers of two.
    PowerOfTwoColumns(usize),
    /// FP8 with a power of two for each 32 elements.
    Mxfp8,
    /// MXFP8 with the scales in tiles of 128 by 4.
    Mxfp8Swizzled,
    /// FP4 with a power of two for each 32 elements.
    Mxfp4,
    /// MXFP4 with the scales in tiles of 128 by 4.
    Mxfp4Swizzled,
    /// INT8 with an f32 scale for each row.
    Int8,
}

/// What a quantiser writes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QuantizedBytes {
    /// The values.
    pub values: Vec<u8>,
    /// The scales, with their padding.
    pub scales: Vec<u8>,
}

impl Quantizer {
    /// What to fill outputs with before a call, so that a byte which it misses is a NaN.
    pub const UNWRITTEN: u8 = 0xff;

    /// The scale or the bound that the call reads from device memory, if it reads one.
    pub fn given_scale(self) -> Option<f32> {
        match self {
            Self::Static(scale) | Self::Nvfp4(scale) | Self::Swizzled(scale) => Some(scale),
            Self::Swizzled8x4(scale) | Self::Bounded(scale) => Some(scale),
            _ => None,
        }
    }

    /// The number of elements that share a scale.
    pub fn group_size(self, hidden: usize) -> usize {
        match self {
            Self::Static(_) | Self::PerToken | Self::Bounded(_) | Self::Int8 => hidden,
            Self::PerGroup(size) | Self::Packed(size) | Self::PowersOfTwo(size) => size,
            Self::Columns(size) | Self::PowerOfTwoColumns(size) => size,
            Self::Nvfp4(_) | Self::Swizzled(_) | Self::Swizzled8x4(_) => 16,
            Self::Mxfp8 | Self::Mxfp8Swizzled | Self::Mxfp4 | Self::Mxfp4Swizzled => 32,
        }
    }

    /// Quantises rows of `hidden` elements, which its groups divide.
    pub fn apply(self, normed: &Tensor, hidden: usize) -> QuantizedBytes {
        let (normed, size) = (normed.values().collect::<Vec<_>>(), self.group_size(hidden));
        let mut bytes = QuantizedBytes::default();
        normed.chunks(size).for_each(|group| self.add_group(group, &mut bytes));
        let layout = match self {
            Self::Packed(_) => pack,
            Self::Swizzled(_) | Self::Mxfp8Swizzled | Self::Mxfp4Swizzled => swizzle,
            Self::Swizzled8x4(_) => swizzle_8x4,
            Self::Columns(_) | Self::PowerOfTwoColumns(_) => columns,
            _ => return bytes,
        };
        QuantizedBytes { scales: layout(&bytes.scales, hidden / size), ..bytes }
    }

    /// Demands every byte that follows from `normed`.
    pub fn check(
        self,
        normed: &Tensor,
        hidden: usize,
        found: &QuantizedBytes,
    ) -> Result<(), Mismatch> {
        let right = self.apply(normed, hidden);
        check_bytes("scales", &found.scales, &right.scales)?;
        check_bytes("quantized", &found.values, &right.values)
    }

    fn add_group(self, group: &[f32], QuantizedBytes { values, scales }: &mut QuantizedBytes) {
        let is_finite = group.iter().all(|y| y.is_finite());
        let amax = group.iter().fold(0.0, |amax, y| y.abs().max(amax));
        let over = |most: f32| if is_finite { amax / most } else { f32::NAN };
        // Unlike `f32::max`, this keeps a NaN.
        let at_least = |least: f32, scale: f32| if scale < least { least } else { scale };
        let mut fp8_over = |scale: f32| {
            values.extend(group.iter().map(|y| fp8(y / scale)));
            scale.to_le_bytes()
        };
        match self {
            Self::Static(scale) => values.extend(group.iter().map(|y| fp8(y * (1.0 / scale)))),
            Self::PerToken => scales.extend(fp8_over(at_least(LEAST_TOKEN_SCALE, over(448.0)))),
            Self::Bounded(bound) => {
                let scale = if is_finite { amax.min(bound) / 448.0 } else { f32::NAN };
                scales.extend(fp8_over(at_least(LEAST_TOKEN_SCALE, scale)));
            }
            Self::PerGroup(_) | Self::Columns(_) => {
                scales.extend(fp8_over(at_least(1e-10, over(448.0))))
            }
            Self::PowersOfTwo(_) | Self::PowerOfTwoColumns(_) => {
                scales.extend(fp8_over(up(at_least(1e-10, over(448.0))).1));
            }
            Self::Packed(_) | Self::Mxfp8 | Self::Mxfp8Swizzled => {
                let least = if matches!(self, Self::Packed(_)) { 1e-10 } else { 0.0 };
                let (exponent, scale) = up(at_least(least, over(448.0)));
                fp8_over(scale);
                scales.push(exponent);
            }
            Self::Mxfp4 | Self::Mxfp4Swizzled => {
                let (exponent, scale) = up(over(6.0));
                values.extend(nibbles(group, |y| if is_finite { fp4(y / scale) } else { 0 }));
                scales.push(exponent);
            }
            Self::Nvfp4(global) | Self::Swizzled(global) | Self::Swizzled8x4(global) => {
                let is_valid = is_finite && global > 0.0 && global.is_finite();
                let code = if is_valid { fp8(global * amax / 6.0) } else { FP8_NAN };
                values.extend(nibbles(group, |y| match code {
                    0 | FP8_NAN => 0,
                    _ => fp4(y * global / fp8_value(code)),
                }));
                scales.push(code);
            }
            Self::Int8 => {
                let scale = over(127.0);
                let byte = |y: &f32| (y / scale).round_ties_even().clamp(-127.0, 127.0) as i8 as u8;
                values.extend(group.iter().map(|y| if scale > 0.0 { byte(y) } else { 0 }));
                scales.extend(scale.to_le_bytes());
            }
        }
    }
}

/// The biased exponent and the value of the least power of two that is not below `scale` or 2^-127.
fn up(scale: f32) -> (u8, f32) {
    let doubled = std::iter::successors(Some(f32::MIN_POSITIVE / 2.0), |power| Some(2.0 * power));
    (0..u8::MAX).zip(doubled).find(|&(_, power)| power >= scale).unwrap_or((u8::MAX, f32::NAN))
}

fn nibbles(group: &[f32], nibble: impl Fn(f32) -> u8) -> impl Iterator<Item = u8> {
    group.chunks(2).map(move |pair| nibble(pair[0]) | nibble(pair[1]) << 4)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Format;

    #[test]
    fn a_worked_example_of_each_scale() {
        let row = [3.0, -1.5, 0.25, -0.0].repeat(4);
        let apply = |by: Quantizer| by.apply(&Tensor::from_values(Format::Bf16, row.clone()), 16);
        let bytes = |values: &[u8], scales: &[u8]| QuantizedBytes {
            values: values.repeat(4),
            scales: scales.into(),
        };
        assert_eq!(apply(Quantizer::Static(0.5)), bytes(&[0x4C, 0xC4, 0x30, 0x80], &[]));
        let scale = (3_f32 / 448.0).to_le_bytes();
        assert_eq!(apply(Quantizer::PerToken), bytes(&[0x7E, 0xF6, 0x61, 0x80], &scale));
        assert_eq!(apply(Quantizer::Packed(16)), bytes(&[0x7C, 0xF4, 0x60, 0x80], &[120, 0, 0, 0]));
        assert_eq!(apply(Quantizer::Nvfp4(2.0)), bytes(&[0xD7, 0x81], &[0x38]));
        let bound = (1.75_f32 / 448.0).to_le_bytes();
        assert_eq!(apply(Quantizer::Bounded(1.75)), bytes(&[0x7E, 0xFC, 0x68, 0x80], &bound));
        let power = (1_f32 / 128.0).to_le_bytes();
        assert_eq!(apply(Quantizer::PowersOfTwo(16)), bytes(&[0x7C, 0xF4, 0x60, 0x80], &power));
        assert_eq!(apply(Quantizer::Mxfp8), bytes(&[0x7C, 0xF4, 0x60, 0x80], &[120]));
        assert_eq!(apply(Quantizer::Mxfp4), bytes(&[0xD7, 0x81], &[126]));
        let scale = (3_f32 / 127.0).to_le_bytes();
        assert_eq!(apply(Quantizer::Int8), bytes(&[127, 192, 11, 0], &scale));
    }
}
