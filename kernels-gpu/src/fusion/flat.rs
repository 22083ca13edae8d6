//! Tensors of any length, at any address. See [`SpanArgs`](crate::abi::spans::SpanArgs).

use core::array::from_fn;

use super::bytes::Bytes;
use super::{Epilogue, Fusion, Prologue, Span};
use crate::abi::needs::Adder;
use crate::abi::workspace::RUN_BYTES;
use crate::abi::{Address, PACK_BYTES, Pack, WARP_SIZE};
use crate::block::{Elements, Tile, queued};
use crate::hardware::{Element, Target, Thread, rarely};

/// A call's input and output, as sequences of segments.
#[derive(Clone, Copy)]
pub(crate) struct Flat;

impl Prologue for Flat {
    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) -> [Pack; K] {
        let locate = |piece: Piece| piece.input;
        if let (true, from) = whole_packs(tile, locate) {
            // SAFETY: the enabled packs lie within the tensor.
            return from_fn(|k| unsafe { tile.cx.load_once(from(k), Pack::ZERO) });
        }
        rarely();
        let (tile, mut packs) = (tile.unhoisted(), [Pack::ZERO; K]);
        // At decode single bytes are quicker than a span's trip for each segment, and another for its end.
        if tile.cx.is_one_round() || has_short_segments(tile) {
            for_each_pack(tile, locate, |bytes| packs = queued(packs, bytes.load(tile.cx.thread)));
        } else {
            for_each_span(tile, locate, |span| packs = span.load(tile.cx, packs));
        }
        packs
    }
}

impl Epilogue for Flat {
    type Operands<const K: usize> = ();

    /// At decode, computes the output's address while the packs travel.
    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) {
        if tile.cx.is_one_round() {
            tile.cx.thread.compute_now(Piece::new(tile, tile.position(0)).output);
        }
    }

    fn store<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
        packs: [Elements; K],
        (): (),
    ) {
        let (locate, mut packs) = (|piece: Piece| piece.output, packs.map(Elements::pack));
        let tile = if K > 2 { tile.unhoisted() } else { tile };
        if let (true, to) = whole_packs(tile, locate) {
            // SAFETY: the enabled packs lie within the tensor.
            return (0..K).for_each(|k| unsafe { tile.cx.store_once(to(k), packs[k]) });
        }
        rarely();
        let tile = tile.unhoisted();
        if has_short_segments(tile) {
            for_each_pack(tile, locate, |bytes| {
                bytes.store(tile.cx.thread, packs[0]);
                packs = queued(packs, packs[0]);
            });
        } else {
            for_each_span(tile, locate, |span| span.store(tile.cx, packs));
        }
    }
}

impl Fusion for Flat {}

/// The whole warp: whether each lane's packs, if it has any, are aligned and lie in one segment, and
/// their targets in that usual case. An `Option` of the targets would hold registers across the loop.
fn whole_packs<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    locate: impl Fn(Piece) -> Address,
) -> (bool, impl Fn(usize) -> Target) {
    let (piece, last) = (Piece::new(tile, tile.position(0)), K as u64 - 1);
    let first = locate(piece);
    let are_whole = first.is_multiple_of(PACK_BYTES.into())
        & (piece.count >= last * u64::from(RUN_BYTES) + u64::from(PACK_BYTES))
        & tile.holds(K - 1);
    let pack =
        move |k| Target::when(are_whole, first.wrapping_add(k as u64 * u64::from(RUN_BYTES)));
    (tile.cx.thread.ballot(!are_whole & (piece.count != 0)) == 0, pack)
}

/// Whether a run can have so many segments that a span for each would be slower than single bytes.
fn has_short_segments<T: Thread, E, const K: usize>(tile: Tile<T, E, K>) -> bool {
    tile.cx.args.spans.segment_packs < WARP_SIZE
}

/// Visits the bytes of each of this thread's packs.
fn for_each_pack<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    locate: impl Fn(Piece) -> Address,
    mut visit: impl FnMut(Bytes),
) {
    // Unrolling would repeat the long code for single bytes.
    for k in 0..tile.cx.rolled(K) {
        let piece = Piece::new(tile, tile.position(k));
        // SAFETY: the tensor has the bytes of each piece.
        visit(unsafe { Bytes::new(locate(piece), piece.count) });
    }
}

/// The whole warp: visits its part of each segment that it holds bytes of.
fn for_each_span<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    locate: impl Fn(Piece) -> Address,
    mut visit: impl FnMut(Span),
) {
    let (packs, mut first) = (tile.packs_of_warp(), 0);
    while first < packs {
        let piece = Piece::new(tile, tile.run(0) * WARP_SIZE + first);
        let count = piece.count.min(((packs - first) * PACK_BYTES).into()) as u32;
        // SAFETY: the tensor has the bytes of each piece.
        visit(unsafe { Span::new(tile.cx, locate(piece), first, count) });
        first += piece.packs_left;
    }
}

/// The bytes from one pack to the end of that pack's segment.
#[derive(Clone, Copy)]
struct Piece {
    input: Address,
    output: Address,
    /// The number of its bytes: none if the tile does not hold the pack.
    count: u64,
    /// The number of its packs, any padding included.
    packs_left: u32,
}

impl Piece {
    fn new<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>, position: u32) -> Self {
        let (args, spans, adder) = (tile.cx.args, &tile.cx.args.spans, tile.cx.needs().adder);
        // For a rank that is no source the turn wraps, but its tile is empty.
        let turn = tile.owner.wrapping_sub(spans.root);
        let earlier_rows =
            if adder == Adder::RowOwner { turn.wrapping_mul(spans.share_rows) } else { 0 };
        let pack = tile
            .row
            .wrapping_sub(earlier_rows)
            .wrapping_mul(tile.capacity())
            .wrapping_add(position);
        let segment = pack / spans.segment_packs.max(1);
        let index = pack - segment * spans.segment_packs;

        let start = |segment: u64| segment.wrapping_mul(spans.segment_bytes);
        let own = start(segment.into());
        let joined = start(u64::from(segment) * u64::from(spans.sources) + u64::from(turn));
        let input = if adder == Adder::RowOwner { joined } else { own };
        let output = if adder == Adder::Nobody { joined } else { own };

        let within = u64::from(index) * u64::from(PACK_BYTES);
        let length = spans.segment_bytes.min(spans.total_bytes.saturating_sub(input));
        Self {
            input: args.input.wrapping_add(input).wrapping_add(within),
            output: args.sum.wrapping_add(output).wrapping_add(within),
            count: if position < tile.len { length.saturating_sub(within) } else { 0 },
            packs_left: spans.segment_packs - index,
        }
    }
}
