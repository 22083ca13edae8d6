//! FP8, with a given scale or with one for each token or group.

use core::array::from_fn;

use super::minifloat::{self, Denominator, E4M3_MAX, PowerOfTwo};
use super::store_bytes;
use crate::abi::stages::Stages;
use crate::block::Tile;
use crate::hardware::{Element, Thread, rarely};

/// The smallest scale of a token: FP8's smallest subnormal over its largest number.
const LEAST_TOKEN_SCALE: f32 = 1.0 / (512.0 * E4M3_MAX);
const LEAST_GROUP_SCALE: f32 = 1e-10;

/// Stores this thread's `k`th pack as FP8, and returns its scale: an f32's bits, or an exponent.
pub(super) fn store<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    k: usize,
    values: E::Values,
    largest: u32,
    given: f32,
) -> u32 {
    let (cx, thread) = (tile.cx, tile.cx.thread);
    let times = |factor: f32| E::map(values, |value| value * factor);
    let by_power = |scale: PowerOfTwo| (times(scale.reciprocal()), scale.exponent());
    let (scaled, scale) = if cx.has(Stages::FP8_STATIC) {
        (times(1.0 / given), 0)
    } else if cx.has(Stages::FP8_TOKEN) {
        per_token::<E>(thread, values, largest, given)
    } else if cx.has(Stages::FP8_GROUP) {
        per_group::<E>(thread, values, largest, cx.args.staged.quant.power_of_two)
    } else if cx.has(Stages::FP8_PACKED) {
        by_power(PowerOfTwo::at_least(scale(thread, largest, None, LEAST_GROUP_SCALE)))
    } else {
        by_power(PowerOfTwo::of_block(largest, E4M3_MAX))
    };
    store_bytes(tile, k, |first| thread.round_e4m3x4(from_fn(|i| scaled[first + i])));
    scale
}

fn per_token<E: Element>(
    thread: impl Thread,
    mut values: E::Values,
    largest: u32,
    bound: f32,
) -> (E::Values, u32) {
    let scale = scale(thread, largest, Some(bound), LEAST_TOKEN_SCALE);
    if f32::from_bits(largest) > bound {
        rarely();
        // Values beyond this limit saturate anyway, and clamping keeps their quotients finite.
        let limit = 2.0 * E4M3_MAX * scale;
        values = E::map(values, |value| value.max(-limit).min(limit));
    }
    divided::<E>(thread, values, scale)
}

fn per_group<E: Element>(
    thread: impl Thread,
    values: E::Values,
    largest: u32,
    power_of_two: bool,
) -> (E::Values, u32) {
    let scale = scale(thread, largest, None, LEAST_GROUP_SCALE);
    let scale = if power_of_two { PowerOfTwo::at_least(scale).value() } else { scale };
    divided::<E>(thread, values, scale)
}

fn scale(thread: impl Thread, largest: u32, bound: Option<f32>, least: f32) -> f32 {
    let amax = bound.map_or(f32::from_bits(largest), |bound| f32::from_bits(largest).min(bound));
    let scale = const { Denominator::new(E4M3_MAX) }.divide(thread, amax);
    if minifloat::is_finite(largest) { scale.max(least) } else { f32::NAN }
}

fn divided<E: Element>(thread: impl Thread, values: E::Values, scale: f32) -> (E::Values, u32) {
    let by = Denominator::new(scale);
    (E::map(values, |value| by.divide(thread, value)), scale.to_bits())
}
