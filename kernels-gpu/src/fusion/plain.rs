//! No fusion: the input is read as it is, and the sum written as it is.

use core::array::from_fn;

use super::{Epilogue, Fusion, Prologue, unaligned};
use crate::abi::Pack;
use crate::abi::stages::Stages;
use crate::block::{Elements, Tile};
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
        // SAFETY: an enabled target lies within the tensor, which is aligned to an element.
        from_fn(|k| unsafe { unaligned::load(tile.cx.thread, tile.target(input, k)) })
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
        for k in 0..K {
            // SAFETY: an enabled target lies within the tensor, which is aligned to an element.
            unsafe { unaligned::store(tile.cx.thread, tile.target(output, k), sum[k].pack()) };
        }
    }
}

impl Fusion for Plain {
    fn prefetch<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) {
        tile.prefetch(tile.cx.args.input_rows(), 1);
    }
}
