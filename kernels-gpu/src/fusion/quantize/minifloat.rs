//! The arithmetic of quantising: E4M3, E2M1, powers of two, and division by a shared scale.

use crate::hardware::Thread;

/// The largest E4M3.
pub(super) const E4M3_MAX: f32 = 448.0;
/// The E4M3 that is not a number.
pub(super) const E4M3_NAN: u32 = 0x7F;
/// The largest E2M1.
pub(super) const E2M1_MAX: f32 = 6.0;

/// The number of bits below an f32's exponent.
const FRACTION_BITS: u32 = 23;
const EXPONENT: u32 = f32::INFINITY.to_bits();

/// A number to divide by, which must be far from both ends of f32's range.
#[derive(Clone, Copy)]
pub(super) struct Denominator {
    value: f32,
    reciprocal: f32,
}

impl Denominator {
    pub(super) const fn new(value: f32) -> Self {
        Self { value, reciprocal: 1.0 / value }
    }

    /// The IEEE quotient, unless that is subnormal, or NaN if it is infinite. One correction by the
    /// exact remainder does what a division would, without its branch to the special cases.
    pub(super) fn divide(self, thread: impl Thread, numerator: f32) -> f32 {
        let estimate = numerator * self.reciprocal;
        // Negated twice, so that a zero keeps its sign.
        let excess = thread.fma(estimate, self.value, -numerator);
        thread.fma(excess, -self.reciprocal, estimate)
    }
}

/// A scale of at least 2^-127, held as its biased exponent, or NaN.
#[derive(Clone, Copy)]
pub(super) struct PowerOfTwo(u32);

impl PowerOfTwo {
    const NAN: Self = Self(0xFF);

    /// The smallest power of two that is at least `scale`, which must be NaN or above 2^-127.
    pub(super) fn at_least(scale: f32) -> Self {
        let exponent = (scale.to_bits() + (1 << FRACTION_BITS) - 1) >> FRACTION_BITS;
        if scale.is_nan() { Self::NAN } else { Self(exponent) }
    }

    /// The smallest power of two that scales a block's `largest` magnitude down to at most `most`.
    pub(super) fn of_block(largest: u32, most: f32) -> Self {
        let scale = f32::from_bits(largest) / most;
        match is_finite(largest) {
            true if scale <= f32::MIN_POSITIVE / 2.0 => Self(0),
            true => Self::at_least(scale),
            false => Self::NAN,
        }
    }

    pub(super) fn exponent(self) -> u32 {
        self.0
    }

    /// The scale as an f32. Wrong for 2^-127, which is subnormal.
    pub(super) fn value(self) -> f32 {
        self.with_exponent(self.0)
    }

    pub(super) fn reciprocal(self) -> f32 {
        self.with_exponent((2 * 127_u32).wrapping_sub(self.0))
    }

    fn with_exponent(self, exponent: u32) -> f32 {
        if self.0 == Self::NAN.0 { f32::NAN } else { f32::from_bits(exponent << FRACTION_BITS) }
    }
}

/// `magnitude` holds the bits of an f32 without its sign.
pub(super) fn is_finite(magnitude: u32) -> bool {
    magnitude < EXPONENT
}

/// The value of an E4M3 that is not negative. The NaN code gives a number above all others.
pub(super) fn widen_e4m3(code: u32) -> f32 {
    // The product moves the exponent's bias from 7 to 127, for subnormals too.
    f32::from_bits(code << (FRACTION_BITS - 3)) * f32::from_bits((127 + 120) << FRACTION_BITS)
}

/// The nearest E2M1 to a value from 0 to 6, ties to even. Hopper has no instruction for it.
pub(super) fn round_e2m1(value: f32) -> u32 {
    let binade = (value.to_bits() & EXPONENT).max(1f32.to_bits());
    // One ulp of this sum is the spacing of E2M1 around the value, so the addition rounds to E2M1.
    let steps = (value + f32::from_bits(binade + (22 << FRACTION_BITS))).to_bits();
    (steps + (binade >> (FRACTION_BITS - 1)) - 2 * 127) % 8
}
