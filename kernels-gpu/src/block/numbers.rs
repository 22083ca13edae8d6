//! Elements of a type that is known only at run time.
//!
//! Each step branches on the type, which takes longer than its arithmetic. So it handles half a pack,
//! which is as much as a thread has registers for.

use core::array::from_fn;

use super::queued;
use crate::abi::Pack;
use crate::abi::kernel::MAX_WORLD;
use crate::abi::numbers::NumberType::{self, *};
use crate::abi::spans::Operation;
use crate::hardware::Thread;
use crate::hardware::stand_ins::round_e5m2;

/// No sum of doubles overflows once they have been divided by this.
const HEADROOM: f64 = MAX_WORLD.next_power_of_two() as f64;

/// The elements of two words, ready for arithmetic: narrow floats as f32, and bytes as 32-bit integers. Fewer
/// than eight are repeated. A double is followed by itself over [`HEADROOM`], which a mean falls back on.
#[derive(Clone, Copy)]
pub(crate) struct Numbers([u32; 8]);

/// The [`Numbers`] of each half of a pack.
#[derive(Clone, Copy)]
pub(crate) struct PackOfNumbers([Numbers; 2]);

impl PackOfNumbers {
    pub(crate) const ZERO: Self = Self([Numbers([0; 8]); 2]);

    /// Replaces each half's numbers by what `fold` makes of them and of those of `pack`.
    pub(crate) fn fold(
        self,
        thread: impl Thread,
        of: NumberType,
        Pack(mut words): Pack,
        fold: impl Fn(Numbers, Numbers) -> Numbers,
    ) -> Self {
        let Self(mut queue) = self;
        // `opaque` keeps the loop rolled, since the code of every type is large. The arrays rotate, since an
        // index would put them in local memory.
        for _ in 0..thread.opaque(2) {
            queue = queued(queue, fold(queue[0], Numbers::widen(thread, of, [words[0], words[1]])));
            words = from_fn(|i| words[(i + 2) % 4]);
        }
        Self(queue)
    }

    /// Takes each half's numbers through `finish`, and rounds them to their type.
    pub(crate) fn narrow(
        self,
        thread: impl Thread,
        to: NumberType,
        finish: impl Fn(Numbers) -> Numbers,
    ) -> Pack {
        let (Self(mut queue), mut words) = (self, [[0; 2]; 2]);
        for _ in 0..thread.opaque(2) {
            words = queued(words, finish(queue[0]).narrow(thread, to));
            queue = queued(queue, queue[0]);
        }
        Pack(from_fn(|i| words[i / 2][i % 2]))
    }
}

impl Numbers {
    pub(crate) fn widen(thread: impl Thread, of: NumberType, words: [u32; 2]) -> Self {
        let byte = |i: usize| words[i / 4] >> (i % 4 * 8) & 0xFF;
        let half = |i: usize| words[i / 2 % 2] >> (i % 2 * 16) & 0xFFFF;
        let whole = Self(from_fn(|i| words[i % 2]));
        match of {
            F32 | I32 | U32 | I64 | U64 => whole,
            F16 => Self::of_floats(|i| thread.widen_f16(half(i) as u16)),
            Bf16 => Self(from_fn(|i| half(i) << 16)),
            E4m3 => Self::of_floats(|i| widen_e4m3(thread, byte(i))),
            E5m2 => Self::of_floats(|i| thread.widen_f16((byte(i) << 8) as u16)),
            I8 => Self(from_fn(|i| byte(i) as i8 as u32)),
            U8 => Self(from_fn(byte)),
            F64 => Self::of_doubles(whole.double(0), whole.double(0) / HEADROOM),
        }
    }

    /// Combines the elements of the earlier ranks with those of the next. A mean takes the sum.
    pub(crate) fn combine(
        self,
        thread: impl Thread,
        later: Self,
        of: NumberType,
        operation: Operation,
    ) -> Self {
        // With these bits flipped, the result of either extreme is the larger unsigned integer.
        let flip = u64::from(of.is_signed_integer()) << 63
            ^ if operation == Operation::Min { u64::MAX } else { 0 };
        let (a, b, upper_flip) = (self, later, (flip >> 32) as u32);
        match of {
            I8 | U8 | I32 | U32 => Self(operate(
                operation,
                |i| a.0[i].wrapping_add(b.0[i]),
                |i| a.0[i].wrapping_mul(b.0[i]),
                |i| (a.0[i] ^ upper_flip).max(b.0[i] ^ upper_flip) ^ upper_flip,
            )),
            I64 | U64 => Self::of_wide(operate::<_, 1>(
                operation,
                |i| a.wide(i).wrapping_add(b.wide(i)),
                |i| a.wide(i).wrapping_mul(b.wide(i)),
                |i| (a.wide(i) ^ flip).max(b.wide(i) ^ flip) ^ flip,
            )),
            F64 => {
                let sum = |i| a.double(i) + b.double(i);
                let extreme = |i| extreme_double(operation, a.double(i), b.double(i));
                let [result] = operate(operation, sum, |i| a.double(i) * b.double(i), extreme);
                Self::of_doubles(result, sum(1))
            }
            F32 | F16 | Bf16 | E4m3 | E5m2 => Self(
                operate(
                    operation,
                    |i| a.float(i) + b.float(i),
                    |i| a.float(i) * b.float(i),
                    |i| extreme(thread, operation, a.float(i), b.float(i)),
                )
                .map(f32::to_bits),
            ),
        }
    }

    /// Turns sums into means. An integer sum wraps first, and its quotient is rounded towards zero.
    pub(crate) fn divide(self, of: NumberType, ranks: u32) -> Self {
        let (ranks, is_signed) = (ranks.max(1), of.is_signed_integer());
        match of {
            I8 | U8 | I32 | U32 => Self(self.0.map(|sum| {
                let spare_bits = if matches!(of, I8 | U8) { 24 } else { 0 };
                let is_negative = is_signed & (((sum << spare_bits) as i32) < 0);
                let negate = |value: u32| if is_negative { value.wrapping_neg() } else { value };
                negate((negate(sum) & u32::MAX >> spare_bits) / ranks)
            })),
            I64 | U64 => {
                let is_negative = is_signed & ((self.wide(0) as i64) < 0);
                let negate = |value: u64| if is_negative { value.wrapping_neg() } else { value };
                Self::of_wide([negate(negate(self.wide(0)) / u64::from(ranks))])
            }
            F64 => Self::of_doubles(mean(self.double(0), self.double(1), ranks), 0.0),
            F32 | F16 | Bf16 | E4m3 | E5m2 => Self::of_floats(|i| self.float(i) / ranks as f32),
        }
    }

    /// Rounds floats to nearest even, and wraps integers. A finite value saturates in FP8.
    fn narrow(self, thread: impl Thread, to: NumberType) -> [u32; 2] {
        let four = |i: usize| from_fn(|j| self.float(4 * i + j));
        match to {
            F32 | I32 | U32 | F64 | I64 | U64 => from_fn(|i| self.0[i]),
            F16 => from_fn(|i| thread.round_f16x2(self.float(2 * i), self.float(2 * i + 1))),
            Bf16 => from_fn(|i| thread.round_bf16x2(self.float(2 * i), self.float(2 * i + 1))),
            E4m3 => from_fn(|i| thread.round_e4m3x4(four(i))),
            E5m2 => from_fn(|i| u32::from_le_bytes(four(i).map(round_e5m2))),
            I8 | U8 => from_fn(|i| u32::from_le_bytes(from_fn(|j| self.0[4 * i + j] as u8))),
        }
    }

    fn of_floats(float: impl Fn(usize) -> f32) -> Self {
        Self(from_fn(|i| float(i).to_bits()))
    }

    fn of_doubles(double: f64, with_headroom: f64) -> Self {
        Self::of_wide([double, with_headroom].map(f64::to_bits))
    }

    fn of_wide<const N: usize>(wide: [u64; N]) -> Self {
        Self(from_fn(|i| (wide[i / 2 % N] >> (i % 2 * 32)) as u32))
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

/// The operation's result for each element, given how to find each kind of result.
fn operate<N, const COUNT: usize>(
    operation: Operation,
    sum: impl Fn(usize) -> N,
    product: impl Fn(usize) -> N,
    extreme: impl Fn(usize) -> N,
) -> [N; COUNT] {
    match operation {
        Operation::Sum | Operation::Mean => from_fn(sum),
        Operation::Product => from_fn(product),
        Operation::Max | Operation::Min => from_fn(extreme),
    }
}

/// The larger of two values for `Max`, and otherwise the smaller. A NaN beats any number.
pub(crate) fn extreme(thread: impl Thread, operation: Operation, a: f32, b: f32) -> f32 {
    let sign = u32::from(operation != Operation::Max) << 31;
    let flip = |value: f32| f32::from_bits(value.to_bits() ^ sign);
    flip(thread.max_or_nan(flip(a), flip(b)))
}

/// Like [`extreme`], for doubles, which have no such instruction.
fn extreme_double(operation: Operation, a: f64, b: f64) -> f64 {
    let is_further = b.total_cmp(&a).is_gt() == (operation == Operation::Max);
    if !a.is_nan() & (b.is_nan() | is_further) { b } else { a }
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
