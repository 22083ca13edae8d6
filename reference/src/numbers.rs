//! Reductions of every element type, on the elements' bytes.

use std::sync::LazyLock;

use half::{bf16, f16};

use crate::collectives::{Op, combine};
use crate::minifloat::{FP8_NAN, fp8, fp8_value, nearest};

/// An element type of a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs, reason = "each is the type of that name")]
pub enum Type {
    F16,
    Bf16,
    F32,
    F64,
    E4m3,
    E5m2,
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
}

/// The finite magnitudes of E5M2, in the order of their codes. The next code is infinity.
static E5M2: LazyLock<Vec<f32>> =
    LazyLock::new(|| (0..0x7C).map(|code| f16::from_bits(code << 8).to_f32()).collect());

impl Type {
    /// The size of one element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::E4m3 | Self::E5m2 | Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    /// Combines the inputs element by element.
    pub fn reduce(self, op: Op, inputs: &[impl AsRef<[u8]>]) -> Vec<u8> {
        let columns = Vec::from_iter(inputs.iter().map(|input| self.elements(input.as_ref())));
        let result = |index| self.combine(op, columns.iter().map(|column| column[index]).collect());
        let results = (0..columns[0].len()).map(result);
        results.flat_map(|bits| bits.to_le_bytes().into_iter().take(self.bytes())).collect()
    }

    /// Multiplies each element by the one in `factor`.
    pub fn scale(self, input: &[u8], factor: &[u8]) -> Vec<u8> {
        self.reduce(Op::Product, &[input, &factor.repeat(input.len() / self.bytes())])
    }

    /// Each element's bits, or `None` for a NaN, whose bits may differ.
    pub fn comparable(self, bytes: &[u8]) -> Vec<Option<u64>> {
        let is_nan = |bits| match self {
            Self::F64 => f64::from_bits(bits).is_nan(),
            _ => self.widen(bits).is_some_and(f32::is_nan),
        };
        self.elements(bytes).into_iter().map(|bits| (!is_nan(bits)).then_some(bits)).collect()
    }

    fn elements(self, bytes: &[u8]) -> Vec<u64> {
        let bits = |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        bytes.chunks(self.bytes()).map(bits).collect()
    }

    fn combine(self, op: Op, elements: Vec<u64>) -> u64 {
        match elements.iter().map(|&bits| self.widen(bits)).collect() {
            Some(floats) => self.round(combine(op, floats)),
            None if self == Self::F64 => {
                combine_doubles(op, elements.into_iter().map(f64::from_bits).collect()).to_bits()
            }
            None => self.combine_integers(op, &elements) as u64,
        }
    }

    fn combine_integers(self, op: Op, elements: &[u64]) -> i128 {
        let (unused, is_signed) =
            (128 - 8 * self.bytes(), matches!(self, Self::I8 | Self::I32 | Self::I64));
        let wrap = |value: i128| match is_signed {
            true => value << unused >> unused,
            false => ((value as u128) << unused >> unused) as i128,
        };
        let values = elements.iter().map(|&bits| wrap(bits.into()));
        match op {
            Op::Sum => values.sum(),
            Op::Mean => wrap(values.sum()) / elements.len() as i128,
            Op::Max => values.fold(i128::MIN, i128::max),
            Op::Min => values.fold(i128::MAX, i128::min),
            Op::Product => values.fold(1, i128::wrapping_mul),
        }
    }

    /// `None` unless it is a float that f32 holds.
    fn widen(self, bits: u64) -> Option<f32> {
        Some(match self {
            Self::F16 => f16::from_bits(bits as u16).to_f32(),
            Self::Bf16 => bf16::from_bits(bits as u16).to_f32(),
            Self::F32 => f32::from_bits(bits as u32),
            Self::E5m2 => f16::from_bits((bits as u16) << 8).to_f32(),
            Self::E4m3 if bits as u8 & FP8_NAN == FP8_NAN => f32::NAN,
            Self::E4m3 => fp8_value(bits as u8 % 128) * if bits >= 128 { -1.0 } else { 1.0 },
            _ => return None,
        })
    }

    fn round(self, value: f32) -> u64 {
        match self {
            Self::F16 => f16::from_f32(value).to_bits().into(),
            Self::Bf16 => bf16::from_f32(value).to_bits().into(),
            Self::E4m3 => fp8(value).into(),
            Self::E5m2 if value.is_finite() => {
                u64::from(value.is_sign_negative()) << 7 | u64::from(nearest(&E5M2, value.abs()))
            }
            Self::E5m2 => (f16::from_f32(value).to_bits() >> 8).into(),
            _ => value.to_bits().into(),
        }
    }
}

fn combine_doubles(op: Op, values: Vec<f64>) -> f64 {
    let (ranks, values) = (values.len() as f64, values.into_iter());
    let sum_over = |unit: f64| values.clone().fold(-0.0, |sum, value| sum + value / unit);
    let nan = values.clone().find(|value| value.is_nan());
    match op {
        Op::Sum => sum_over(1.0),
        Op::Mean if sum_over(1.0).is_finite() => sum_over(1.0) / ranks,
        Op::Mean if !sum_over(128.0).is_finite() => sum_over(128.0),
        Op::Mean => (sum_over(128.0) / ranks * 128.0).clamp(f64::MIN, f64::MAX),
        Op::Max => nan.or(values.max_by(f64::total_cmp)).expect("there is a rank"),
        Op::Min => nan.or(values.min_by(f64::total_cmp)).expect("there is a rank"),
        Op::Product => values.product(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_results() {
        for (of, op, [a, b], expected) in [
            (Type::I8, Op::Sum, [127, 1], 0x80),
            (Type::I8, Op::Mean, [0xFE, 0xFF], 0xFF),
            (Type::U8, Op::Mean, [0xFE, 0xFF], 0x7E),
            (Type::I8, Op::Max, [0xFF, 1], 1),
            (Type::U8, Op::Max, [0xFF, 1], 0xFF),
            (Type::U8, Op::Product, [16, 17], 16),
            (Type::E4m3, Op::Sum, [0x7E, 0x7E], 0x7E),
            (Type::E4m3, Op::Product, [0xC0, 0x44], 0xCC),
            (Type::E5m2, Op::Sum, [0x7B, 0x7B], 0x7B),
            (Type::E5m2, Op::Min, [0xFC, 0x3C], 0xFC),
        ] {
            assert_eq!(of.reduce(op, &[[a], [b]]), [expected], "{of:?} {op:?}");
        }
        let largest = f64::MAX.to_le_bytes();
        assert_eq!(Type::F64.reduce(Op::Mean, &[largest; 2]), largest);
    }
}
