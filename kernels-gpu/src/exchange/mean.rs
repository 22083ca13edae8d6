//! The sum behind a mean, which may be too large for f32 although the mean is not.
//!
//! From the addition that would overflow, an element's sum is kept divided by [`HEADROOM`]. Scaling
//! by a power of two is exact, and an element that never overflows keeps the bits of the plain sum.

use crate::abi::kernel::MAX_WORLD;
use crate::hardware::Element;

const HEADROOM: f32 = MAX_WORLD.next_power_of_two() as f32;

/// A bit for each element of up to four packs, set once that element's sum has been scaled.
#[derive(Clone, Copy)]
pub(super) struct Overflows(u32);

impl Overflows {
    pub(super) const NONE: Self = Self(0);

    /// Adds one rank's values to the sums of the thread's `k`th pack.
    pub(super) fn add<E: Element>(
        &mut self,
        k: usize,
        mut sums: E::Values,
        values: E::Values,
    ) -> E::Values {
        for i in 0..E::PER_PACK {
            let (was_scaled, plain) = (self.0 & bit::<E>(k, i) != 0, sums[i] + values[i]);
            let scaled = if was_scaled { sums[i] } else { sums[i] / HEADROOM };
            let is_scaled = was_scaled | plain.is_infinite();
            sums[i] = if is_scaled { scaled + values[i] / HEADROOM } else { plain };
            self.0 |= if is_scaled { bit::<E>(k, i) } else { 0 };
        }
        sums
    }

    /// Turns the sums of the thread's `k`th pack into means.
    pub(super) fn divide<E: Element>(self, k: usize, mut sums: E::Values, ranks: u32) -> E::Values {
        for i in 0..E::PER_PACK {
            let quotient = sums[i] / ranks as f32;
            // Rounding in the sum could push the mean of finite numbers past `f32::MAX`.
            let limit = if quotient.is_finite() { f32::MAX } else { f32::INFINITY };
            let restored = (quotient * HEADROOM).abs();
            let restored = if restored > limit { limit } else { restored }.copysign(quotient);
            sums[i] = if self.0 & bit::<E>(k, i) != 0 { restored } else { quotient };
        }
        sums
    }
}

fn bit<E: Element>(k: usize, i: usize) -> u32 {
    1_u32.wrapping_shl((k * E::PER_PACK + i) as u32)
}
