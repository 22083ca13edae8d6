//! FP8 (E4M3) and FP4 (E2M1), as lists of the numbers that they can hold.

use std::sync::LazyLock;

/// The FP8 that is not a number.
pub(crate) const FP8_NAN: u8 = 0x7F;

/// The magnitudes of FP8, in the order of their codes.
static FP8: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let value = |code: u8| match (i32::from(code / 8), f32::from(code % 8) / 8.0) {
        (0, fraction) => fraction / 64.0,
        (exponent, fraction) => (1.0 + fraction) * (1 << exponent) as f32 / 128.0,
    };
    (0..FP8_NAN).map(value).collect()
});
const FP4: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

pub(crate) fn fp8(value: f32) -> u8 {
    if value.is_nan() { FP8_NAN } else { sign(value) << 7 | nearest(&FP8, value.abs()) }
}

/// The value of a code, which must be neither negative nor NaN.
pub(crate) fn fp8_value(code: u8) -> f32 {
    FP8[usize::from(code)]
}

/// The code of a value, which must not be NaN, since FP4 has none.
pub(crate) fn fp4(value: f32) -> u8 {
    sign(value) << 3 | nearest(&FP4, value.abs())
}

fn sign(value: f32) -> u8 {
    value.is_sign_negative().into()
}

/// The index of the nearest number: the even index in a tie, and the last for a magnitude beyond them all.
pub(crate) fn nearest(numbers: &[f32], magnitude: f32) -> u8 {
    let below = numbers.partition_point(|&number| number <= magnitude) - 1;
    let rounds_up = numbers.get(below + 1).is_some_and(|above| {
        let middle = (numbers[below] + above) / 2.0;
        magnitude > middle || (magnitude == middle && below % 2 == 1)
    });
    below as u8 + u8::from(rounds_up)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_codes() {
        let smallest = 1.0 / 512.0;
        let values = [-0.0, smallest / 2.0, smallest, 1.0, 17.0, 19.0, -448.0, f32::INFINITY];
        assert_eq!(values.map(fp8), [0x80, 0x00, 0x01, 0x38, 0x58, 0x5A, 0xFE, 0x7E]);
        let ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, -7.0];
        assert_eq!(ties.map(fp4), [0, 2, 2, 4, 4, 6, 6, 15]);
    }
}
