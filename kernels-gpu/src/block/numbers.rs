//! Elements of a type that is known only at run time.
//!
//! The code of every type is large, so it handles one word of a pack, in a loop that is not unrolled.

use core::array::from_fn;

use crate::abi::Pack;
use crate::abi::kernel::MAX_WORLD;
use crate::abi::numbers::NumberType::{self, *};
use crate::abi::spans::Operation;
use crate::hardware::Thread;
use crate::hardware::stand_ins::round_e5m2;

/// No sum of doubles overflows once they have been divided by this.
const HEADROOM: f64 = MAX_WORLD.next_power_of_two() as f64;

/// The elements that start in one word of a pack, ready for arithmetic: narrow floats as f32, and bytes
/// as 32-bit integers. A double is followed by itself over [`HEADROOM`], which a mean falls back on.
#[derive(Clone, Copy)]
pub(crate) struct Numbers([u32; 4]);

/// The [`Numbers`] of each word of a pack. With 64-bit types those of the odd words mean nothing.
#[derive(Clone, Copy)]
pub(crate) struct PackOfNumbers([Numbers; 4]);

impl PackOfNumbers {
    pub(crate) const ZERO: Self = Self([Numbers([0; 4]); 4]);

    /// Replaces each word's numbers by what `fold` makes of them and of those of `pack`.
    pub(crate) fn fold(
        self,
        thread: impl Thread,
        of: NumberType,
        Pack(mut words): Pack,
        fold: impl Fn(Numbers, Numbers) -> Numbers,
    ) -> Self {
        let Self(mut queue) = self;
        // `opaque` prevents unrolling. The arrays rotate, since an index would put them in local memory.
        for _ in 0..thread.opaque(4) {
            let folded = fold(queue[0], Numbers::widen(thread, of, [words[0], words[1]]));
            (queue, words) =
                ([queue[1], queue[2], queue[3], folded], from_fn(|i| words[(i + 1) % 4]));
        }
        Self(queue)
    }

    /// Takes each word's numbers through `finish`, and rounds them to their type.
    pub(crate) fn narrow(
        self,
        thread: impl Thread,
        to: NumberType,
        finish: impl Fn(Numbers) -> Numbers,
    ) -> Pack {
        let (Self(mut queue), mut words, mut upper_half) = (self, [0; 4], 0);
        for index in 0..thread.opaque(4) {
            let [low, high] = finish(queue[0]).narrow(thread, to);
            let word = if to.bytes() == 8 && index % 2 == 1 { upper_half } else { low };
            (queue, words) =
                (from_fn(|i| queue[(i + 1) % 4]), [words[1], words[2], words[3], word]);
            upper_half = high;
        }
        Pack(words)
    }
}

impl Numbers {
    /// Only the 64-bit types read `next`.
    pub(crate) fn widen(thread: impl Thread, of: NumberType, [word, next]: [u32; 2]) -> Self {
        let (byte, whole) = (|i: usize| word >> (8 * i) & 0xFF, Self([word, next, 0, 0]));
        let half = |i: usize| word >> (i % 2 * 16) & 0xFFFF;
        match of {
            F32 | I32 | U32 | I64 | U64 => whole,
            F16 => Self(from_fn(|i| thread.widen_f16(half(i) as u16).to_bits())),
            Bf16 => Self(from_fn(|i| half(i) << 16)),
            E4m3 => Self(from_fn(|i| widen_e4m3(thread, byte(i)).to_bits())),
            E5m2 => Self(from_fn(|i| thread.widen_f16((byte(i) << 8) as u16).to_bits())),
            I8 => Self(from_fn(|i| byte(i) as i8 as u32)),
            U8 => Self(from_fn(byte)),
            F64 => Self::of_wide([whole.wide(0), (whole.double(0) / HEADROOM).to_bits()]),
        }
    }

    /// Combines the elements of the earlier ranks with those of the next. A mean takes the sum.
    pub(crate) fn combine(self, later: Self, of: NumberType, operation: Operation) -> Self {
        // Flipping the top bit gives signed integers the order of unsigned ones.
        let flip = u64::from(of.is_signed_integer()) << 63;
        match of {
            I8 | U8 | I32 | U32 => Self(from_fn(|i| {
                let (a, b, flip) = (self.0[i], later.0[i], (flip >> 32) as u32);
                choose(
                    operation,
                    [a.wrapping_add(b), a.wrapping_mul(b)],
                    [a, b],
                    b ^ flip > a ^ flip,
                )
            })),
            I64 | U64 => {
                let (a, b) = (self.wide(0), later.wide(0));
                let arithmetic = [a.wrapping_add(b), a.wrapping_mul(b)];
                Self::of_wide([choose(operation, arithmetic, [a, b], b ^ flip > a ^ flip), 0])
            }
            F64 => {
                let (a, b) = (self.double(0), later.double(0));
                let is_above =
                    with_nans(operation, [a.is_nan(), b.is_nan()], b.total_cmp(&a).is_gt());
                let result = choose(operation, [a + b, a * b], [a, b], is_above);
                Self::of_wide([result, self.double(1) + later.double(1)].map(f64::to_bits))
            }
            F32 | F16 | Bf16 | E4m3 | E5m2 => Self(from_fn(|i| {
                let (a, b) = (self.float(i), later.float(i));
                let is_above =
                    with_nans(operation, [a.is_nan(), b.is_nan()], b.total_cmp(&a).is_gt());
                choose(operation, [a + b, a * b], [a, b], is_above).to_bits()
            })),
        }
    }

    /// Turns sums into means. An integer sum wraps first, and its quotient is rounded towards zero.
    pub(crate) fn divide(self, of: NumberType, ranks: u32) -> Self {
        let (ranks, is_signed) = (ranks.max(1), of.is_signed_integer());
        match of {
            I8 | U8 | I32 | U32 => Self(self.0.map(|sum| {
                let sum = if of == I8 {
                    sum as i8 as u32
                } else if of == U8 {
                    sum % 256
                } else {
                    sum
                };
                let is_negative = is_signed & ((sum as i32) < 0);
                let negate = |value: u32| if is_negative { value.wrapping_neg() } else { value };
                negate(negate(sum) / ranks)
            })),
            I64 | U64 => {
                let is_negative = is_signed & ((self.wide(0) as i64) < 0);
                let negate = |value: u64| if is_negative { value.wrapping_neg() } else { value };
                Self::of_wide([negate(negate(self.wide(0)) / u64::from(ranks)), 0])
            }
            F64 => Self::of_wide([mean(self.double(0), self.double(1), ranks).to_bits(), 0]),
            F32 | F16 | Bf16 | E4m3 | E5m2 => {
                Self(from_fn(|i| (self.float(i) / ranks as f32).to_bits()))
            }
        }
    }

    /// Rounds floats to nearest even, and wraps integers. A finite value saturates in FP8.
    fn narrow(self, thread: impl Thread, to: NumberType) -> [u32; 2] {
        let word = match to {
            F32 | I32 | U32 | F64 | I64 | U64 => self.0[0],
            F16 => thread.round_f16x2(self.float(0), self.float(1)),
            Bf16 => thread.round_bf16x2(self.float(0), self.float(1)),
            E4m3 => thread.round_e4m3x4(from_fn(|i| self.float(i))),
            E5m2 => u32::from_le_bytes(from_fn(|i| round_e5m2(self.float(i)))),
            I8 | U8 => u32::from_le_bytes(self.0.map(|number| number as u8)),
        };
        [word, self.0[1]]
    }

    fn of_wide(wide: [u64; 2]) -> Self {
        Self(from_fn(|i| (wide[i / 2] >> (i % 2 * 32)) as u32))
    }

    fn wide(self, i: usize) -> u64 {
        u64::from(self.0[2 * i + 1]) << 32 | u64::from(self.0[2 * i])
    }

    fn double(self, i: usize) -> f64 {
        f64::from_bits(self.wide(i))
    }

    fn float(self, i: usize) -> f32 {
        f32::from_bits(self.0[i])
    }
}

/// The operation's result, given the sum and the product, and whether `later` is above `earlier`.
fn choose<N>(
    operation: Operation,
    [sum, product]: [N; 2],
    [earlier, later]: [N; 2],
    is_above: bool,
) -> N {
    let extreme = if is_above == (operation == Operation::Max) { later } else { earlier };
    let arithmetic = if operation == Operation::Product { product } else { sum };
    if matches!(operation, Operation::Max | Operation::Min) { extreme } else { arithmetic }
}

/// The order of two floats as [`choose`] takes it, changed so that it chooses the first NaN.
fn with_nans(
    operation: Operation,
    [earlier_is_nan, later_is_nan]: [bool; 2],
    is_above: bool,
) -> bool {
    let is_max = operation == Operation::Max;
    if earlier_is_nan | later_is_nan { earlier_is_nan != is_max } else { is_above }
}

/// The mean of finite doubles is finite, also where their sum is not.
fn mean(sum: f64, sum_with_headroom: f64, ranks: u32) -> f64 {
    let has_overflowed = !sum.is_finite();
    let quotient = if has_overflowed { sum_with_headroom } else { sum } / f64::from(ranks);
    match has_overflowed & quotient.is_finite() {
        true => (quotient * HEADROOM).clamp(f64::MIN, f64::MAX),
        false => quotient,
    }
}

fn widen_e4m3(thread: impl Thread, code: u32) -> f32 {
    // As an f16 the bits have an exponent that is 8 too small, for subnormals too.
    let value = thread.widen_f16((code >> 7 << 15 | (code % 128) << 7) as u16) * 256.0;
    if code % 128 == 0x7F { f32::NAN } else { value }
}
