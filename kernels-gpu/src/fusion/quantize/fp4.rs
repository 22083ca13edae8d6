//! Four bits a value: NVFP4 with an FP8 scale for each 16, and MXFP4 with a power of two for each 32.

use super::minifloat::{self, Denominator, E2M1_MAX, E4M3_MAX, E4M3_NAN, PowerOfTwo};
use super::values_of;
use crate::block::Tile;
use crate::hardware::{Element, Target, Thread};

/// Stores this thread's `k`th pack as NVFP4, and returns its scale as an E4M3.
pub(super) fn store_nvfp4<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    k: usize,
    values: E::Values,
    largest: u32,
    global_scale: f32,
) -> u32 {
    let thread = tile.cx.thread;
    let is_valid = minifloat::is_finite(largest) & (global_scale > 0.0) & global_scale.is_finite();
    // Saturating before each division keeps its operands finite.
    let limit = (global_scale * f32::from_bits(largest)).min(E2M1_MAX * E4M3_MAX);
    let scale = const { Denominator::new(E2M1_MAX) }.divide(thread, limit);
    let code = if is_valid { thread.round_e4m3x4([scale, 0.0, 0.0, 0.0]) } else { E4M3_NAN };

    let scale = minifloat::widen_e4m3(code);
    // A scale of 0 would take the division's slow path, although its quotients are not used.
    let by = Denominator::new(scale.max(f32::EPSILON));
    let scaled =
        |magnitude: f32| by.divide(thread, (magnitude * global_scale).min(E2M1_MAX * scale));
    store_nibbles(tile, k, values, is_valid & (code != 0), scaled);
    code
}

/// Stores this thread's `k`th pack as MXFP4, and returns its scale's exponent.
pub(super) fn store_mxfp4<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    k: usize,
    values: E::Values,
    largest: u32,
) -> u32 {
    let scale = PowerOfTwo::of_block(largest, E2M1_MAX);
    let scaled = |magnitude: f32| (magnitude * scale.reciprocal()).min(E2M1_MAX);
    store_nibbles(tile, k, values, minifloat::is_finite(largest), scaled);
    scale.exponent()
}

/// Writes zeros unless the group `has_scale`. `scaled` maps a magnitude to the range 0 to 6.
fn store_nibbles<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    k: usize,
    values: E::Values,
    has_scale: bool,
    scaled: impl Fn(f32) -> f32,
) {
    let word = (0..E::PER_PACK).fold(0, |word, i| {
        let nibble =
            minifloat::round_e2m1(scaled(values[i].abs())) | values[i].to_bits() >> 31 << 3;
        word | nibble << (4 * i)
    });
    let (thread, word) = (tile.cx.thread, if has_scale { word } else { 0 });
    let to = values_of(tile, k, E::PER_PACK as u32 / 2);
    // SAFETY: the values have half a byte for each element.
    unsafe {
        if E::PER_PACK == 8 {
            thread.store_word(to, word);
        } else {
            thread.store_byte(to, word);
            thread.store_byte(Target::when(to.enabled, to.address + 1), word >> 8);
        }
    }
}
