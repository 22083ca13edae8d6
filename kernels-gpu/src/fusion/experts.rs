//! The end of a mixture of experts: a token's addend is a weighted sum of some experts' rows.
//!
//! Each lane fetches the row number and weight of one slot, so up to 32 slots cost one trip to
//! memory. The rows then come in batches, a trip each.

use core::array::from_fn;

use super::gate;
use crate::abi::fault::{Cause, Finding, Header};
use crate::abi::kernel::MAX_LOADS;
use crate::abi::stages::Stages;
use crate::abi::workspace::RUN_BYTES;
use crate::abi::{PACK_BYTES, Pack, WARP_SIZE};
use crate::block::Tile;
use crate::hardware::{Element, Target, Thread};

/// The index -1: a slot without a row.
const SKIP: u32 = u32::MAX;

/// One of a token's slots: an expert's row, and the bits of its weight as they were loaded.
#[derive(Clone, Copy)]
struct Slot {
    row: u32,
    weight: u32,
}

/// The weighted sum of the token's rows, in f32 and in the order of its slots, rounded once.
pub(super) fn combine<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>) -> [Pack; K] {
    let tile = if K == 1 { tile } else { tile.unhoisted() };
    let mut own = fetch(tile, tile.lane);
    let load_shared = || tile.load_addend(tile.cx.args.shared_expert_rows());
    // With more packs the sums need the registers, so the shared expert is loaded afterwards.
    let shared = (K <= 2).then(load_shared);
    let gate = tile.cx.has(Stages::SHARED_GATE).then(|| gate::load(tile));
    let (thread, experts) = (tile.cx.thread, &tile.cx.args.staged.experts);
    let mut sums = [E::widen(thread, Pack::ZERO); K];
    let mut first = 0;
    loop {
        if (first % WARP_SIZE == 0) & (first != 0) {
            own = fetch(tile, first + tile.lane);
        }
        add_batch(tile, own, first, &mut sums);
        first += batch(K) as u32;
        if first >= experts.slots {
            break;
        }
    }
    let shared = shared.unwrap_or_else(load_shared);
    let shared = gate.map_or(shared, |gate| gate::apply::<E, K>(thread, gate, shared));
    from_fn(|k| {
        let finish = |sum, shared| thread.fma(sum, experts.routed_scale, shared);
        let pack = E::round(thread, E::zip(sums[k], E::widen(thread, shared[k]), finish));
        if tile.holds(k) { pack } else { Pack::ZERO }
    })
}

/// The number of experts' rows that a thread loads at once.
const fn batch(packs_per_thread: usize) -> usize {
    if packs_per_thread <= 2 { MAX_LOADS / packs_per_thread } else { 1 }
}

fn add_batch<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    own: Slot,
    first: u32,
    sums: &mut [E::Values; K],
) {
    let (thread, args) = (tile.cx.thread, tile.cx.args);
    let experts = &args.staged.experts;
    let of_slots = |word| -> [u32; MAX_LOADS] {
        from_fn(
            |j| if j < batch(K) { thread.shuffle(word, first % WARP_SIZE + j as u32) } else { 0 },
        )
    };
    let narrow = E::widen(thread, Pack([own.weight; 4]))[0];
    let weight = if experts.narrow_weights { narrow } else { f32::from_bits(own.weight) };
    // Routers leave the row of a zero weight uninitialised, and zero times NaN is NaN.
    let is_used = (own.row < experts.rows) & (weight != 0.0);
    let rows = of_slots(if is_used { own.row } else { SKIP });
    let start = args.input + u64::from(tile.index_in_row(0) * PACK_BYTES);
    let stride = match tile.cx.has(Stages::STRIDED) {
        true => args.more.strides.input,
        false => args.tiling.row_packs * PACK_BYTES,
    };
    // With zeros for the absent packs, the assembler would wait for each load before the next.
    let mut packs = [[E::IDENTITY; K]; MAX_LOADS];
    for j in 0..batch(K) {
        let start = start + u64::from(rows[j]) * u64::from(stride);
        for k in 0..K {
            let address = start + k as u64 * u64::from(RUN_BYTES);
            let from = Target::when((rows[j] < experts.rows) & tile.holds(k), address);
            // SAFETY: the row is one of the input's, and the pack lies within it.
            packs[j][k] = unsafe { tile.cx.load_once(from, E::IDENTITY) };
        }
    }
    // An unused slot gets weight 0 and so adds -0, which changes no sum.
    let weights = of_slots(if is_used { weight } else { 0.0 }.to_bits());
    for j in 0..batch(K) {
        for k in 0..K {
            let add = |sum, value| thread.fma(value, f32::from_bits(weights[j]), sum);
            sums[k] = E::zip(sums[k], E::widen(thread, packs[j][k]), add);
        }
    }
}

/// Loads one slot of the tile's token.
fn fetch<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>, slot: u32) -> Slot {
    let (thread, args) = (tile.cx.thread, tile.cx.args);
    let experts = &args.staged.experts;
    let (row, entry) = if tile.cx.has(Stages::MOE_FINALIZE) {
        (load_index(tile, slot), entry_of(tile, slot))
    } else {
        let row = slot.wrapping_mul(args.tiling.rows).wrapping_add(tile.row);
        (if exists(tile, slot) { row } else { SKIP }, row.into())
    };
    let weight_at = |bytes: u64| {
        Target::when(exists(tile, slot) & (experts.weights != 0), experts.weights + entry * bytes)
    };
    // SAFETY: the weights have one number for each slot of each token.
    let weight = unsafe {
        if E::PER_PACK == 8 && experts.narrow_weights {
            thread.load_half(weight_at(2))
        } else {
            thread.load_word(weight_at(4), 1f32.to_bits())
        }
    };
    Slot { row, weight }
}

/// The whole warp: finds the token's first index that names no row. All lanes get the same result.
pub(super) fn find_bad_index<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
) -> Option<Finding> {
    let (cx, experts) = (tile.cx, &tile.cx.args.staged.experts);
    let mut first = 0;
    while first < experts.slots {
        let index = load_index(tile, first + cx.lane);
        let bad_lanes = cx.thread.ballot(index != SKIP && index >= experts.rows);
        if bad_lanes != 0 {
            let lane = bad_lanes.trailing_zeros();
            let index = cx.thread.shuffle(index, lane);
            let header = Header::new(Pack([tile.row, first + lane, index, experts.rows]), 0);
            return Some(Finding { header, ..Finding::of(Cause::ExpertIndex) });
        }
        first += WARP_SIZE;
    }
    None
}

fn exists<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>, slot: u32) -> bool {
    (slot < tile.cx.args.staged.experts.slots) & (tile.len != 0)
}

fn entry_of<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>, slot: u32) -> u64 {
    u64::from(tile.row) * u64::from(tile.cx.args.staged.experts.slots) + u64::from(slot)
}

/// A slot's index, or [`SKIP`] for padding.
fn load_index<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>, slot: u32) -> u32 {
    let (cx, exists) = (tile.cx, exists(tile, slot));
    let address = cx.args.staged.experts.indices + entry_of(tile, slot) * 4;
    // SAFETY: the indices have one number for each slot of each token.
    let index = unsafe { cx.thread.load_word(Target::when(exists, address), SKIP) };
    if !cx.has(Stages::VALID_ROWS) {
        return index;
    }
    // SAFETY: with `VALID_ROWS`, that operand is the address of an i32.
    let valid = unsafe { cx.thread.load_word(Target::when(exists, cx.args.more.valid_rows), 0) };
    if index.cast_signed() >= valid.cast_signed().max(0) { SKIP } else { index }
}
