//! Addends in a byte each, the scale of each 32 included.
//!
//! An element is a whole number of steps, from -90 to 90. Two of those fit in 15 bits, so 32 leave
//! 16 bits for their scale. A run of 16-bit elements then fills two cache lines. With the usual 127
//! steps, its scales would need a third.
//!
//! Every plan rounds the addends to the values that this format can hold, so all give the same bits.
//! Rounding such a value again does not change it, so a plan that sends the format loses no more.

use core::array::from_fn;

use super::Run;
use crate::abi::Pack;
use crate::abi::stages::Stages;
use crate::block::Context;
use crate::hardware::{Element, Thread};

const GROUP: usize = 32;
const STEPS: u32 = 90;
const LEVELS: u32 = 2 * STEPS + 1;
/// A scale is these 16 bits of its group's largest magnitude as an f32: all but the sign's.
const SCALE_SHIFT: u32 = 15;
/// Adding this 1.5 * 2^23 rounds a small number to an integer, which lands in the low bits.
const ROUNDER: f32 = 12_582_912.0;
const _: () = assert!(STEPS as f32 * (1.0 / STEPS as f32) == 1.0, "a group must keep its scale");

/// A pack's elements as levels, and their group's scale. That is not finite if any element is not,
/// and the whole group then comes back as NaN.
#[derive(Clone, Copy)]
struct Quantized {
    levels: [u32; 8],
    scale: u32,
}

/// The whole warp: rounds this thread's addends, if the call has the INT8 wire.
pub(crate) fn round_addends<T: Thread, E: Element, const K: usize>(
    cx: Context<T>,
    packs: [Pack; K],
) -> [Pack; K] {
    if !cx.has(Stages::INT8_WIRE) {
        return packs;
    }
    packs.map(|pack| expand::<E>(cx.thread, quantize::<E>(cx.thread, pack)))
}

/// A plane holds four elements of each lane, as two pairs with a bit of the scale above each.
pub(super) fn store<T: Thread, E: Element>(run: Run<T>, pack: Pack) {
    let Quantized { levels, scale } = quantize::<E>(run.cx.thread, pack);
    let own_bits = scale >> first_bit::<E>(run.cx.lane);
    let pair = |i: usize| (levels[2 * i] + LEVELS * levels[2 * i + 1]) | (own_bits >> i & 1) << 15;
    for plane in 0..E::PER_PACK / 4 {
        run.store(run.plane(plane), pair(2 * plane) | pair(2 * plane + 1) << 16);
    }
}

pub(super) fn load<T: Thread, E: Element, const N: usize>(runs: [Run<T>; N]) -> [Pack; N] {
    let word = |run: Run<T>, plane| run.load(run.plane(plane).only_if(plane < E::PER_PACK / 4), 0);
    let words = runs.map(|run| [word(run, 0), word(run, 1)]);
    from_fn(|i| {
        if !runs[i].is_used {
            return Pack::ZERO;
        }
        let (cx, pair) = (runs[i].cx, |j: usize| words[i][j / 2] >> (j % 2 * 16) & 0xFFFF);
        let own_bits = (0..E::PER_PACK / 2).fold(0, |bits, j| bits | pair(j) >> 15 << j);
        let scale = across_group::<E>(cx.thread, own_bits << first_bit::<E>(cx.lane), |a, b| a | b);
        let level = |j: usize| (pair(j / 2) & 0x7FFF) / LEVELS.pow(j as u32 % 2) % LEVELS;
        expand::<E>(cx.thread, Quantized { levels: from_fn(level), scale })
    })
}

/// The first of the scale's bits that a lane carries, one for each of its pairs.
fn first_bit<E: Element>(lane: u32) -> u32 {
    lane * (E::PER_PACK / 2) as u32 % 16
}

/// Combines the values of the lanes that hold a group.
fn across_group<E: Element>(
    thread: impl Thread,
    own: u32,
    combine: impl Fn(u32, u32) -> u32,
) -> u32 {
    let steps = 0..(GROUP / E::PER_PACK).ilog2();
    steps.fold(own, |all, step| combine(all, thread.shuffle_xor(all, 1 << step)))
}

fn quantize<E: Element>(thread: impl Thread, pack: Pack) -> Quantized {
    let values = E::widen(thread, pack);
    // As integers, magnitudes keep their order and NaN is the largest.
    let own = (0..E::PER_PACK).fold(0, |most, i| values[i].abs().to_bits().max(most));
    let scale = across_group::<E>(thread, own, u32::max) >> SCALE_SHIFT;
    let (amax, most) = (f32::from_bits(scale << SCALE_SHIFT), STEPS as f32);
    let has_steps = (amax > 0.0) & amax.is_finite();
    let over_amax = divider(thread, amax);
    let level = |i: usize| {
        let steps = (over_amax(values[i % E::PER_PACK]) * most).clamp(-most, most);
        let rounded = (if has_steps { steps } else { 0.0 } + ROUNDER).to_bits();
        rounded.wrapping_add(STEPS).wrapping_sub(ROUNDER.to_bits())
    };
    Quantized { levels: from_fn(level), scale }
}

/// Divides by `divisor` with one reciprocal, since a division for each element takes microseconds a
/// round. The quotient is correctly rounded, unless it is far too small to reach a step.
fn divider(thread: impl Thread, divisor: f32) -> impl Fn(f32) -> f32 {
    // A power of two keeps the reciprocal and the remainder clear of overflow and of subnormals.
    let [tiny, huge] = [127 - 64, 127 + 64].map(|exponent: u32| f32::from_bits(exponent << 23));
    let factor = if divisor < 1.0 { huge } else { tiny };
    let (divisor, reciprocal) = (divisor * factor, 1.0 / (divisor * factor));
    move |dividend| {
        let estimate = dividend * factor * reciprocal;
        thread.fma(thread.fma(-estimate, divisor, dividend * factor), reciprocal, estimate)
    }
}

fn expand<E: Element>(thread: impl Thread, Quantized { levels, scale }: Quantized) -> Pack {
    let (mut values, amax) = (E::widen(thread, Pack::ZERO), f32::from_bits(scale << SCALE_SHIFT));
    for i in 0..E::PER_PACK {
        values[i] = (levels[i] as i32 - STEPS as i32) as f32 * (1.0 / STEPS as f32) * amax;
    }
    E::round(thread, values)
}
