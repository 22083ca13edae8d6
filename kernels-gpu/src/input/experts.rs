//! The end of a mixture of experts: a token's addend is a weighted sum of some of their rows.
//!
//! Each lane fetches the row number and weight of one slot, so up to 32 slots cost one trip to
//! memory. The rows then come in batches, a trip each.

use core::array::from_fn;

use crate::element::Element;
use crate::hardware::{Target, Thread, WARP_SIZE};
use crate::pack::{PACK_BYTES, Pack};
use crate::protocol::WIDTH;
use crate::protocol::fault::{Cause, Finding};
use crate::stages::Stages;
use crate::tile::{RUN_BYTES, Tile};

/// The index -1: a slot without a row.
const SKIP: u32 = u32::MAX;

/// One of a token's slots.
#[derive(Clone, Copy)]
struct Slot {
    row: u32,
    weight: u32,
}

/// The weighted sum of the token's rows, in f32 and in the order of its slots, rounded once.
pub(super) fn combine<T: Thread, E: Element, const K: usize>(tile: Tile<T, K>) -> [Pack; K] {
    let (thread, experts) = (tile.cx.thread, &tile.cx.args.staged.experts);
    // With more packs the sums need the registers.
    let shared = (K <= 2).then(|| tile.load(experts.shared, E::IDENTITY));
    let mut sums = [E::widen(thread, Pack::ZERO); K];
    let mut mine = Slot { row: SKIP, weight: 0 };
    let mut first = 0;
    loop {
        if first % WARP_SIZE == 0 {
            mine = fetch::<T, E, K>(tile, first + tile.cx.lane());
        }
        add_batch::<T, E, K>(tile, mine, first, &mut sums);
        first += batch(K) as u32;
        if first >= experts.slots {
            break;
        }
    }
    let shared = shared.unwrap_or_else(|| tile.load(experts.shared, E::IDENTITY));
    from_fn(|k| {
        let finish = |sum, shared| thread.fma(sum, experts.routed_scale, shared);
        let pack = E::round(thread, E::zip(sums[k], E::widen(thread, shared[k]), finish));
        if tile.holds(k) { pack } else { Pack::ZERO }
    })
}

/// The number of rows in flight.
const fn batch(packs_per_thread: usize) -> usize {
    if packs_per_thread <= 2 { WIDTH / packs_per_thread } else { 1 }
}

fn add_batch<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, K>,
    mine: Slot,
    first: u32,
    sums: &mut [E::Values; K],
) {
    let (thread, args) = (tile.cx.thread, tile.cx.args);
    let of_slot = |word, j: usize| thread.shuffle(word, first % WARP_SIZE + j as u32);
    let start = args.input + u64::from(tile.place(0) * PACK_BYTES);
    let mut packs = [[E::IDENTITY; K]; WIDTH];
    for j in 0..batch(K) {
        let row = of_slot(mine.row, j);
        let start = start + u64::from(row) * u64::from(args.tiling.row_packs * PACK_BYTES);
        for k in 0..K {
            let address = start + k as u64 * u64::from(RUN_BYTES);
            let from = Target::when((row != SKIP) & tile.holds(k), address);
            // SAFETY: `fetch` passes only rows of the input, and the pack lies within the row.
            packs[j][k] = unsafe { tile.cx.load_once(from, E::IDENTITY) };
        }
    }
    for j in 0..batch(K) {
        let weight = f32::from_bits(of_slot(mine.weight, j));
        for k in 0..K {
            let add = |sum, value| thread.fma(value, weight, sum);
            sums[k] = E::zip(sums[k], E::widen(thread, packs[j][k]), add);
        }
    }
}

/// A slot of the tile's token. Without a row it gets the weight zero, whatever the tensor holds.
fn fetch<T: Thread, E: Element, const K: usize>(tile: Tile<T, K>, slot: u32) -> Slot {
    let (thread, args) = (tile.cx.thread, tile.cx.args);
    let experts = &args.staged.experts;
    let (row, place) = if tile.cx.has(Stages::MOE_FINALIZE) {
        (load_index(tile, slot), index_place(tile, slot))
    } else {
        let row = slot.wrapping_mul(args.tiling.rows).wrapping_add(tile.row);
        (if exists(tile, slot) { row } else { SKIP }, row.into())
    };
    let weight_at = |bytes: u64| {
        Target::when(exists(tile, slot) & (experts.weights != 0), experts.weights + place * bytes)
    };
    // SAFETY: the weights have one number for each slot of each token.
    let weight = unsafe {
        if E::PER_PACK == 8 && experts.narrow_weights {
            E::widen(thread, Pack([thread.load_half(weight_at(2)); 4]))[0].to_bits()
        } else {
            thread.load_word(weight_at(4), 1f32.to_bits())
        }
    };
    if row < experts.rows { Slot { row, weight } } else { Slot { row: SKIP, weight: 0 } }
}

/// The token's first index that names no row. The whole warp takes part, and all get the same.
pub(super) fn find_bad_index<T: Thread, const K: usize>(tile: Tile<T, K>) -> Option<Finding> {
    let (cx, experts) = (tile.cx, &tile.cx.args.staged.experts);
    let mut first = 0;
    while first < experts.slots {
        let index = load_index(tile, first + cx.lane());
        let bad_lanes = cx.thread.ballot(index != SKIP && index >= experts.rows);
        if bad_lanes != 0 {
            let lane = bad_lanes.trailing_zeros();
            let header =
                Pack([tile.row, first + lane, cx.thread.shuffle(index, lane), experts.rows]);
            return Some(Finding { cause: Cause::ExpertIndex, peer: Finding::NOBODY, header });
        }
        first += WARP_SIZE;
    }
    None
}

fn exists<T: Thread, const K: usize>(tile: Tile<T, K>, slot: u32) -> bool {
    (slot < tile.cx.args.staged.experts.slots) & (tile.len != 0)
}

fn index_place<T: Thread, const K: usize>(tile: Tile<T, K>, slot: u32) -> u64 {
    u64::from(tile.row) * u64::from(tile.cx.args.staged.experts.slots) + u64::from(slot)
}

fn load_index<T: Thread, const K: usize>(tile: Tile<T, K>, slot: u32) -> u32 {
    let address = tile.cx.args.staged.experts.indices + index_place(tile, slot) * 4;
    // SAFETY: the indices have one number for each slot of each token.
    unsafe { tile.cx.thread.load_word(Target::when(exists(tile, slot), address), SKIP) }
}
