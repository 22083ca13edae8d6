//! INT8, with a scale for each token.

use super::minifloat::{self, Denominator};
use super::store_bytes;
use crate::block::Tile;
use crate::hardware::{Element, Thread};

const INT8_MAX: f32 = 127.0;
/// Adding this 1.5 * 2^23 rounds a small number to an integer, which lands in the low bits.
const ROUNDER: f32 = 12_582_912.0;
/// 2^64.
const LARGE: f32 = 18_446_744_073_709_551_616.0;

/// Stores this thread's `k`th pack as INT8, and returns its scale's bits.
pub(super) fn store<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    k: usize,
    values: E::Values,
    largest: u32,
) -> u32 {
    let scale =
        if minifloat::is_finite(largest) { f32::from_bits(largest) / INT8_MAX } else { f32::NAN };
    // A tiny scale's reciprocal would overflow, so both scale and values are multiplied by 2^64.
    let lift = if scale < 1.0 / LARGE { LARGE } else { 1.0 };
    let by = Denominator::new(scale * lift);
    let byte = |value: f32| {
        let quotient = by.divide(tile.cx.thread, value * lift).clamp(-INT8_MAX, INT8_MAX);
        (quotient + ROUNDER).to_bits() as u8
    };
    let word = |first: usize| u32::from_le_bytes([0, 1, 2, 3].map(|i| byte(values[first + i])));
    store_bytes(tile, k, |first| if scale > 0.0 { word(first) } else { 0 });
    scale.to_bits()
}
