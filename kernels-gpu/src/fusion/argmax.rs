//! The largest element of a row whose columns are spread over the ranks. Each rank sends its best.

use core::array::from_fn;

use super::bytes::Bytes;
use super::{Epilogue, Fusion, Prologue, Summary};
use crate::abi::kernel::MAX_LOADS;
use crate::abi::{Address, PACK_BYTES, Pack};
use crate::block::{Context, Elements, Tile};
use crate::hardware::{Element, Target, Thread, rarely};
use crate::sync::row_best::{self, Candidate};

const PACK: u64 = PACK_BYTES as u64;

#[derive(Clone, Copy)]
pub(crate) struct Argmax;

impl Prologue for Argmax {
    /// The block reads this rank's whole row: the packs that are aligned in memory, and the two ends.
    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) -> [Pack; K] {
        let (cx, spans) = (tile.cx, &tile.cx.args.spans);
        let length = if tile.len == 0 { 0 } else { spans.segment_bytes };
        let row = cx.args.input + u64::from(tile.row) * spans.row_stride;
        let head = length.min(row.wrapping_neg() % PACK);
        let packs = (length - head) / PACK;
        let tail = head + packs * PACK;
        let best_of = |pack, offset: u64, bytes: u64| {
            let column = spans.first_column.wrapping_add((offset / element_bytes::<E>()) as u32);
            best_in::<E>(E::widen(cx.thread, pack), column, (bytes / element_bytes::<E>()) as u32)
        };

        // SAFETY: the packs lie within the row.
        let found = unsafe { best_pack::<T, E>(cx, row + head, packs as u32) };
        let bytes = if found.key == 0 { 0 } else { PACK };
        let mut best = best_of(found.pack, head + u64::from(found.index) * PACK, bytes);

        let (start, end) = if cx.lane == 0 { (0, head) } else { (tail, length) };
        if cx.thread.thread_idx() < 2 && start < end {
            rarely();
            // SAFETY: that end of the row.
            let pack = unsafe { Bytes::new(row + start, end - start) }.load(cx.thread);
            best = best.or(best_of(pack, start, end - start));
        }
        [row_best::of_block(cx, tile.number, best).pack(); K]
    }
}

/// The first of a thread's packs that holds its largest key. The key is zero if it has no packs.
#[derive(Clone, Copy)]
struct BestPack {
    key: u32,
    pack: Pack,
    index: u32,
}

/// Finds each thread's best pack. Finding the column in every pack would take longer than the load.
///
/// # Safety
/// `count` packs of the input lie at `first`.
unsafe fn best_pack<T: Thread, E: Element>(cx: Context<T>, first: Address, count: u32) -> BestPack {
    let (thread, step) = (cx.thread, cx.args.tiling.data_threads);
    let (mut best, mut start) = (BestPack { key: 0, pack: Pack::ZERO, index: 0 }, 0);
    while start < count {
        let indices: [_; MAX_LOADS] = from_fn(|i| start + thread.thread_idx() + i as u32 * step);
        let at = |index| Target::when(index < count, first + u64::from(index) * PACK);
        // SAFETY: the caller's promise.
        let packs = indices.map(|index| unsafe { thread.load(at(index), Pack::ZERO) });
        for i in 0..MAX_LOADS {
            if start + i as u32 * step >= count {
                break;
            }
            let values = E::widen(thread, packs[i]);
            let key =
                key((1..E::PER_PACK).fold(values[0], |most, i| thread.max_or_nan(most, values[i])));
            if (indices[i] < count) & (key > best.key) {
                best = BestPack { key, pack: packs[i], index: indices[i] };
            }
        }
        start += MAX_LOADS as u32 * step;
    }
    best
}

/// The best of the first `count` values, of which the first is at `column`.
fn best_in<E: Element>(values: E::Values, column: u32, count: u32) -> Candidate {
    let mut best = Candidate::NONE;
    for i in 0..E::PER_PACK {
        let key = if (i as u32) < count { key(values[i]) } else { 0 };
        if key > best.key {
            best = Candidate { key, index: column + i as u32, value: values[i].to_bits() };
        }
    }
    best
}

/// A key that orders like the values, with both zeros equal and NaN above all. Never zero.
fn key(value: f32) -> u32 {
    let bits = (value + 0.0).to_bits();
    let ordered = if bits >> 31 == 0 { bits | 1 << 31 } else { !bits };
    if value.is_nan() { u32::MAX } else { ordered }
}

const fn element_bytes<E: Element>() -> u64 {
    PACK / E::PER_PACK as u64
}

impl Summary for Argmax {
    const NONE: Pack = Candidate::NONE.pack();

    fn combine(earlier: Pack, later: Pack) -> Pack {
        Candidate::from(earlier).or(later.into()).pack()
    }
}

impl Epilogue for Argmax {
    type Operands<const K: usize> = ();

    fn load<T: Thread, E: Element, const K: usize>(self, _: Tile<T, E, K>) {}

    fn store<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
        best: [Elements; K],
        (): (),
    ) {
        let (thread, args, row) = (tile.cx.thread, tile.cx.args, u64::from(tile.row));
        let Candidate { index, value, .. } = best[0].pack().into();
        let mut values = E::widen(thread, Pack::ZERO);
        values[0] = f32::from_bits(value);
        let size = element_bytes::<E>();
        // SAFETY: both outputs have an element for each row, and one thread holds the row's pack.
        unsafe {
            thread.store_word(Target::when(tile.holds(0), args.spans.indices + 4 * row), index);
            let bytes = Bytes::new(args.sum + size * row, if tile.holds(0) { size } else { 0 });
            bytes.store(thread, E::round(thread, values));
        }
    }
}

impl Fusion for Argmax {}
