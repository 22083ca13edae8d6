//! No fusion: the input is read as it is, and the sum written as it is.

use super::{Epilogue, Fusion, Prologue, Span};
use crate::abi::stages::Stages;
use crate::abi::workspace::RUN_BYTES;
use crate::abi::{PACK_BYTES, Pack};
use crate::block::{Elements, Rows, Tile};
use crate::hardware::{Element, Thread, rarely};

#[derive(Clone, Copy)]
pub(crate) struct Plain;

impl Prologue for Plain {
    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) -> [Pack; K] {
        let input = tile.cx.args.input_rows();
        if tile.cx.has(Stages::ANY) || has_whole_packs(tile, input) {
            return tile.load(input);
        }
        rarely();
        span(tile, input).load(tile.cx, [Pack::ZERO; K])
    }
}

impl Epilogue for Plain {
    type Operands<const K: usize> = ();

    fn load<T: Thread, E: Element, const K: usize>(self, _: Tile<T, E, K>) {}

    fn store<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
        sum: [Elements; K],
        (): (),
    ) {
        let output = tile.cx.args.sum_rows();
        if tile.cx.has(Stages::ANY) || has_whole_packs(tile, output) {
            return tile.store(output, sum.map(Elements::pack));
        }
        rarely();
        span(tile, output).store(tile.cx, sum.map(Elements::pack));
    }
}

fn has_whole_packs<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>, rows: Rows) -> bool {
    rows.is_aligned() & (tile.missing_bytes() == 0)
}

/// The warp's part of a tensor that is aligned only to an element, or ends within a pack.
fn span<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>, rows: Rows) -> Span {
    let tile = tile.unhoisted();
    let of_tile = (tile.len * PACK_BYTES).saturating_sub(tile.missing_bytes());
    let bytes = of_tile.saturating_sub(tile.run(0) * RUN_BYTES).min(K as u32 * RUN_BYTES);
    // SAFETY: the tile's bytes lie within the tensor.
    unsafe { Span::new(tile.cx, tile.start_of_warp(rows), 0, bytes) }
}

impl Fusion for Plain {
    fn prefetch<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) {
        tile.prefetch(tile.cx.args.input_rows(), 1);
    }
}
