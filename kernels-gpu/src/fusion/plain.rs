//! No fusion: the input is read as it is, and the sum written as it is.

use super::{Epilogue, Fusion, Prologue, Span};
use crate::abi::stages::Stages;
use crate::abi::{PACK_BYTES, Pack};
use crate::block::{Elements, Rows, Tile};
use crate::hardware::{Element, Thread, rarely};

#[derive(Clone, Copy)]
pub(crate) struct Plain;

impl Prologue for Plain {
    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) -> [Pack; K] {
        let input = tile.cx.args.input_rows();
        if tile.cx.has(Stages::ANY) || input.is_aligned() {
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
        if tile.cx.has(Stages::ANY) || output.is_aligned() {
            return tile.store(output, sum.map(Elements::pack));
        }
        rarely();
        span(tile, output).store(tile.cx, sum.map(Elements::pack));
    }
}

/// The warp's part of a tensor that is aligned only to an element.
fn span<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>, rows: Rows) -> Span {
    let tile = tile.unhoisted();
    // SAFETY: the packs that a tile holds lie within the tensor.
    unsafe { Span::new(tile.cx, tile.start_of_warp(rows), 0, tile.packs_of_warp() * PACK_BYTES) }
}

impl Fusion for Plain {
    fn prefetch<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) {
        tile.prefetch(tile.cx.args.input_rows(), 1);
    }
}
