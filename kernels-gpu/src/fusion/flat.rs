//! Tensors of any length, at any address. See [`SpanArgs`](crate::abi::spans::SpanArgs).

use core::array::from_fn;

use super::bytes::Bytes;
use super::{Epilogue, Fusion, Prologue};
use crate::abi::workspace::RUN_BYTES;
use crate::abi::{Address, PACK_BYTES, Pack};
use crate::block::{Elements, Tile};
use crate::hardware::{Element, Target, Thread};

/// A flat tensor whose output is laid out like its input.
#[derive(Clone, Copy)]
pub(crate) struct Flat;

impl Prologue for Flat {
    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) -> [Pack; K] {
        let bytes = |k| Piece::new(tile, k).of(tile.cx.args.input, 0);
        match whole_packs(tile, bytes(0)) {
            // SAFETY: the enabled packs lie within the tensor.
            Some(packs) => packs.map(|from| unsafe { tile.load_once(from, Pack::ZERO) }),
            None => from_fn(|k| bytes(k).load(tile.cx.thread)),
        }
    }
}

impl Epilogue for Flat {
    type Operands<const K: usize> = ();

    fn load<T: Thread, E: Element, const K: usize>(self, _: Tile<T, E, K>) {}

    fn store<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
        packs: [Elements; K],
        (): (),
    ) {
        store(tile, packs, |piece| piece.of(tile.cx.args.sum, 0));
    }
}

impl Fusion for Flat {}

/// A gather's tensors. In the output, a segment is followed by that segment of the next source.
#[derive(Clone, Copy)]
pub(crate) struct Joined;

impl Prologue for Joined {
    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) -> [Pack; K] {
        Prologue::load(Flat, tile)
    }
}

impl Epilogue for Joined {
    type Operands<const K: usize> = ();

    fn load<T: Thread, E: Element, const K: usize>(self, _: Tile<T, E, K>) {}

    fn store<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
        packs: [Elements; K],
        (): (),
    ) {
        let (args, spans) = (tile.cx.args, &tile.cx.args.spans);
        store(tile, packs, |piece| {
            // The number of other sources' segments before this one. For a rank that is no source
            // the number wraps, but its tile is empty.
            let others = u64::from(piece.segment) * u64::from(spans.sources - 1)
                + u64::from(tile.owner.wrapping_sub(spans.root));
            piece.of(args.sum, others.wrapping_mul(spans.segment_bytes))
        });
    }
}

impl Fusion for Joined {}

fn store<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    packs: [Elements; K],
    locate: impl Fn(Piece) -> Bytes,
) {
    let tile = if K > 2 { tile.unhoisted() } else { tile };
    let bytes = |k| locate(Piece::new(tile, k));
    match whole_packs(tile, bytes(0)) {
        // SAFETY: the enabled packs lie within the tensor.
        Some(to) => (0..K).for_each(|k| unsafe { tile.store_once(to[k], packs[k].pack()) }),
        None => (0..K).for_each(|k| bytes(k).store(tile.cx.thread, packs[k].pack())),
    }
}

/// The targets of this thread's packs if all are aligned and lie in the segment of `first`, or if
/// it has none. This usual case spares a division for each pack.
fn whole_packs<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    first: Bytes,
) -> Option<[Target; K]> {
    let span = (K as u64 - 1) * u64::from(RUN_BYTES) + u64::from(PACK_BYTES);
    let are_whole = first.is_pack() & (Piece::new(tile, 0).count >= span) & tile.holds(K - 1);
    let pack =
        |k| Target::when(are_whole, first.address.wrapping_add(k as u64 * u64::from(RUN_BYTES)));
    (are_whole | !tile.holds(0)).then(|| from_fn(pack))
}

/// The bytes of the input that one pack carries.
#[derive(Clone, Copy)]
struct Piece {
    segment: u32,
    offset: u64,
    /// The number of bytes from `offset` to the end of the segment.
    count: u64,
}

impl Piece {
    /// The piece of this thread's `k`th pack.
    fn new<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>, k: usize) -> Self {
        let spans = &tile.cx.args.spans;
        let pack = tile.row.wrapping_mul(tile.capacity()).wrapping_add(tile.position(k));
        let segment = pack / spans.segment_packs.max(1);
        let within = u64::from(pack - segment * spans.segment_packs) * u64::from(PACK_BYTES);
        let start = u64::from(segment).wrapping_mul(spans.segment_bytes);
        let length = spans.segment_bytes.min(spans.total_bytes.saturating_sub(start));
        let count = if tile.holds(k) { length.saturating_sub(within) } else { 0 };
        Self { segment, offset: start.wrapping_add(within), count }
    }

    /// The piece's bytes in a tensor of the arguments, where `others` more bytes come before them.
    fn of(self, tensor: Address, others: u64) -> Bytes {
        // SAFETY: the tensor has the bytes of each piece that a tile holds.
        unsafe { Bytes::new(tensor.wrapping_add(self.offset).wrapping_add(others), self.count) }
    }
}
