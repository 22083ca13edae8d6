//! From the rounded `normed` to FP8 or NVFP4, and their scales.
//!
//! A group with a NaN or an infinity gets a NaN scale. So after a bad verdict, when `normed` is NaN,
//! these stages need no path of their own.

use core::array::from_fn;

use super::minifloat::{self, Denominator, E2M1_MAX, E4M3_MAX, E4M3_NAN, FRACTION_BITS};
use super::{maxima, scales};
use crate::context::Context;
use crate::element::Element;
use crate::hardware::{Target, Thread, WARP_SIZE};
use crate::pack::Pack;
use crate::stages::Stages;
use crate::tile::Tile;

/// The least scale of a token: FP8's smallest subnormal over its largest number.
const LEAST_TOKEN_SCALE: f32 = 1.0 / (512.0 * E4M3_MAX);
const LEAST_GROUP_SCALE: f32 = 1e-10;

pub(super) fn load_given_scale<T: Thread>(cx: Context<T>) -> f32 {
    let is_given = cx.has(Stages::FP8_STATIC | Stages::NVFP4);
    let from = Target::when(is_given, cx.args.staged.quant.given_scale);
    // SAFETY: those stages have an f32 there.
    f32::from_bits(unsafe { cx.thread.load_word(from, 0) })
}

/// The data warps: quantises the tile, if the call has a quantiser.
pub(super) fn store<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, K>,
    normed: [Pack; K],
    given_scale: f32,
) {
    let (cx, thread) = (tile.cx, tile.cx.thread);
    let largest: [_; K] =
        from_fn(|k| if tile.holds(k) { largest::<E>(thread, normed[k]) } else { 0 });
    if cx.has(Stages::FP8_STATIC) {
        let reciprocal = 1.0 / given_scale;
        for k in 0..K {
            store_fp8::<T, E, K>(tile, k, normed[k], |value| value * reciprocal);
        }
    }
    if cx.has(Stages::FP8_TOKEN | Stages::FP8_GROUP | Stages::FP8_PACKED) {
        let scales = if cx.has(Stages::FP8_TOKEN) {
            [fp8_scale(thread, maxima::of_row(tile, largest), LEAST_TOKEN_SCALE); K]
        } else {
            maxima::of_groups(tile, largest).map(|most| fp8_scale(thread, most, LEAST_GROUP_SCALE))
        };
        for k in 0..K {
            store_scaled_fp8::<T, E, K>(tile, k, normed[k], scales[k]);
        }
    }
    if E::PER_PACK == 8 && cx.has(Stages::NVFP4) {
        for k in 0..K {
            let most = largest[k].max(thread.shuffle_xor(largest[k], 1));
            store_nvfp4::<T, E, K>(tile, k, normed[k], most, given_scale);
        }
    }
}

/// The bits of the pack's largest magnitude as an f32. They order like it, with NaN above infinity.
fn largest<E: Element>(thread: impl Thread, pack: Pack) -> u32 {
    // Each element goes to the top of a word, without its sign. Only the winner is widened.
    let bits = 128 / E::PER_PACK;
    let at_top = |i: usize| pack.0[i * bits / 32] << (33 - bits - i * bits % 32);
    let most = (0..E::PER_PACK).fold(0, |most, i| at_top(i).max(most));
    E::widen(thread, Pack([most >> (33 - bits); 4]))[0].to_bits()
}

fn fp8_scale(thread: impl Thread, largest: u32, least: f32) -> f32 {
    let scale = const { Denominator::new(E4M3_MAX) }.divide(thread, f32::from_bits(largest));
    if minifloat::is_finite(largest) { scale.max(least) } else { f32::NAN }
}

fn store_scaled_fp8<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, K>,
    k: usize,
    normed: Pack,
    scale: f32,
) {
    if tile.cx.has(Stages::FP8_PACKED) {
        let rounded_up = (scale.to_bits() + (1 << FRACTION_BITS) - 1) >> FRACTION_BITS;
        let (exponent, reciprocal) = match scale.is_nan() {
            true => (u8::MAX.into(), f32::NAN),
            false => (rounded_up, f32::from_bits((2 * 127 - rounded_up) << FRACTION_BITS)),
        };
        store_fp8::<T, E, K>(tile, k, normed, |value| value * reciprocal);
        scales::store_packed(tile, k, exponent);
    } else {
        let by = Denominator::new(scale);
        store_fp8::<T, E, K>(tile, k, normed, |value| by.divide(tile.cx.thread, value));
        scales::store_f32(tile, k, scale);
    }
}

fn store_fp8<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, K>,
    k: usize,
    normed: Pack,
    scaled: impl Fn(f32) -> f32,
) {
    let thread = tile.cx.thread;
    let values = E::widen(thread, normed);
    let word = |i: usize| thread.round_e4m3x4(from_fn(|j| scaled(values[4 * i + j])));
    let to = values_of(tile, k, E::PER_PACK as u32);
    // SAFETY: the values have a byte for each element.
    unsafe {
        match E::PER_PACK {
            4 => thread.store_word(to, word(0)),
            _ => thread.store_pair(to, [word(0), word(1)]),
        }
    }
}

/// Two neighbouring lanes hold a group, whose largest magnitude both pass.
fn store_nvfp4<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, K>,
    k: usize,
    normed: Pack,
    largest: u32,
    global_scale: f32,
) {
    let thread = tile.cx.thread;
    let is_valid = minifloat::is_finite(largest) & (global_scale > 0.0) & global_scale.is_finite();
    // Saturating before each division keeps its operands finite.
    let limit = (global_scale * f32::from_bits(largest)).min(E2M1_MAX * E4M3_MAX);
    let scale = const { Denominator::new(E2M1_MAX) }.divide(thread, limit);
    let code = if is_valid { thread.round_e4m3x4([scale, 0.0, 0.0, 0.0]) } else { E4M3_NAN };

    let scale = minifloat::widen_e4m3(code);
    // The scale 0 would take the division's slow path, for values that are not used.
    let (by, values) = (Denominator::new(scale.max(f32::EPSILON)), E::widen(thread, normed));
    let word = (0..E::PER_PACK).fold(0, |word, i| {
        let scaled = (values[i].abs() * global_scale).min(E2M1_MAX * scale);
        let nibble =
            minifloat::round_e2m1(by.divide(thread, scaled)) | values[i].to_bits() >> 31 << 3;
        word | nibble << (4 * i)
    });
    // SAFETY: the values have half a byte for each element.
    unsafe {
        thread.store_word(values_of(tile, k, 4), if is_valid & (code != 0) { word } else { 0 })
    };
    scales::store_nvfp4(tile, k, code);
}

/// Where this thread's `k`th pack goes, when it shrinks to this many bytes.
fn values_of<T: Thread, const K: usize>(tile: Tile<T, K>, k: usize, bytes: u32) -> Target {
    let args = tile.cx.args;
    let row = u64::from(tile.row) * u64::from(args.tiling.row_packs * bytes);
    let start = args.staged.quant.values + row + u64::from(tile.place(0) * bytes);
    Target::when(tile.holds(k), start + k as u64 * u64::from(WARP_SIZE * bytes))
}
