//! Quantising the rounded `normed`: find each group's largest magnitude, make a scale of it, and
//! write the values in one format and the scales in one layout.
//!
//! A group with a NaN or an infinity gets a NaN scale. So after a fault, when `normed` is NaN, no
//! quantiser needs a special case.

mod fp4;
mod fp8;
mod int8;
mod minifloat;
mod scales;

use core::array::from_fn;

use crate::abi::stages::Stages;
use crate::abi::{Pack, WARP_SIZE};
use crate::block::{Context, Tile};
use crate::hardware::{Element, Target, Thread};
use crate::sync::row_max;

const BY_TOKEN: Stages = Stages::FP8_TOKEN.union(Stages::INT8_TOKEN);
/// The quantisers whose groups have any size.
const BY_GROUP: Stages = Stages::FP8_GROUP.union(Stages::FP8_PACKED);
/// The quantisers whose groups are a few neighbouring lanes.
const BY_BLOCK: Stages = Stages::NVFP4.union(Stages::MXFP8).union(Stages::MXFP4);

/// Every thread, at the start: readies shared memory for the maxima.
pub(super) fn prepare<T: Thread>(cx: Context<T>) {
    if cx.has(BY_TOKEN | BY_GROUP) {
        row_max::prepare(cx);
    }
}

/// Does the work that needs no sum. Returns FP8's static scale, NVFP4's global scale, or the bound
/// on a token's largest magnitude.
pub(super) fn begin<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>) -> f32 {
    let given = load_given(tile.cx);
    // At decode the exchange hides the padding. A loop lacks the registers, and pads in `store`.
    if tile.cx.is_one_round() {
        scales::pad_tiles(tile);
    }
    given
}

fn load_given<T: Thread>(cx: Context<T>) -> f32 {
    let address = cx.args.staged.quant.given;
    let is_given =
        cx.has(Stages::FP8_STATIC | Stages::NVFP4) | (cx.has(Stages::FP8_TOKEN) & (address != 0));
    let from = Target::when(is_given, address);
    // SAFETY: where enabled, `given` is the address of an f32.
    f32::from_bits(unsafe { cx.thread.load_word(from, f32::INFINITY.to_bits()) })
}

/// All the data warps of the tile's cluster: stores values and scales, if there is a quantiser.
pub(super) fn store<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    normed: [Pack; K],
    given: f32,
) {
    let (cx, tile) = (tile.cx, if K == 1 { tile } else { tile.unhoisted() });
    if !cx.has(const { Stages::QUANTIZERS }) {
        return;
    }
    let largest = largest_of_groups(tile, magnitudes(tile, normed));
    for k in 0..K {
        let values = E::widen(cx.thread, normed[k]);
        let scale = if cx.has(Stages::NVFP4) && E::PER_PACK == 8 {
            fp4::store_nvfp4(tile, k, values, largest[k], given)
        } else if cx.has(Stages::MXFP4) {
            fp4::store_mxfp4(tile, k, values, largest[k])
        } else if cx.has(Stages::INT8_TOKEN) {
            int8::store(tile, k, values, largest[k])
        } else {
            fp8::store(tile, k, values, largest[k], given)
        };
        scales::store(tile, k, scale);
    }
    if !cx.is_one_round() {
        scales::pad_tiles(tile);
    }
}

fn largest_of_groups<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    magnitudes: [u32; K],
) -> [u32; K] {
    let (cx, quant) = (tile.cx, &tile.cx.args.staged.quant);
    if cx.has(BY_TOKEN) {
        [row_max::of_row(tile, magnitudes); K]
    } else if cx.has(BY_GROUP) {
        row_max::of_groups(tile, magnitudes, quant.group_packs.into(), quant.per_group)
    } else if cx.has(BY_BLOCK) {
        row_max::of_lanes(cx.thread, magnitudes, 1 << block_log(tile))
    } else {
        magnitudes
    }
}

/// The base-2 logarithm of the number of packs in a block of NVFP4's 16 or MX's 32 elements.
fn block_log<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>) -> u32 {
    let log = if tile.cx.has(Stages::NVFP4) { 16_u32.ilog2() } else { 32_u32.ilog2() };
    log - E::PER_PACK.ilog2()
}

/// The bits of each pack's largest magnitude as an f32, and zero outside the row. As integers the
/// bits order like the magnitudes, with NaN above infinity.
fn magnitudes<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    normed: [Pack; K],
) -> [u32; K] {
    from_fn(|k| if tile.holds(k) { largest::<E>(tile.cx.thread, normed[k]) } else { 0 })
}

fn largest<E: Element>(thread: impl Thread, pack: Pack) -> u32 {
    // Each element goes to the top of a word, without its sign. Only the winner is widened.
    let bits = 128 / E::PER_PACK;
    let at_top = |i: usize| pack.0[i * bits / 32] << (33 - bits - i * bits % 32);
    let most = (0..E::PER_PACK).fold(0, |most, i| at_top(i).max(most));
    E::widen(thread, Pack([most >> (33 - bits); 4]))[0].to_bits()
}

/// Writes this thread's `k`th pack as a byte an element. `word(i)` packs elements `i` to `i + 3`.
fn store_bytes<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    k: usize,
    word: impl Fn(usize) -> u32,
) {
    let (thread, to) = (tile.cx.thread, values_of(tile, k, E::PER_PACK as u32));
    // SAFETY: the values have a byte for each element.
    unsafe {
        match E::PER_PACK {
            4 => thread.store_word(to, word(0)),
            _ => thread.store_pair(to, [word(0), word(4)]),
        }
    }
}

/// The target of this thread's `k`th pack in the quantised rows, where it takes `bytes`.
fn values_of<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    k: usize,
    bytes: u32,
) -> Target {
    let args = tile.cx.args;
    let stride = match tile.cx.has(Stages::STRIDED) {
        true => args.more.strides.quantized,
        false => args.tiling.row_packs * bytes,
    };
    let row = u64::from(tile.row) * u64::from(stride);
    let start = args.staged.quant.values + row + u64::from(tile.index_in_row(0) * bytes);
    Target::when(tile.holds(k), start + k as u64 * u64::from(WARP_SIZE * bytes))
}
