//! RMSNorm of a row whose columns are spread over the ranks. Each sends its sum of squares and its width.

use core::array::from_fn;

use super::{Epilogue, Fusion, Prologue, Summary, gate, rms_norm};
use crate::abi::Pack;
use crate::abi::stages::Stages;
use crate::block::{Context, Elements, Precision, Tile};
use crate::hardware::{Element, Thread};
use crate::sync::row_sum::{self, Total};

#[derive(Clone, Copy)]
pub(crate) struct SplitNorm;

/// A thread's packs of the input, and of any gate.
#[derive(Clone, Copy)]
pub(crate) struct Row<const K: usize> {
    input: [Pack; K],
    gate: [Pack; K],
}

impl<const K: usize> Row<K> {
    fn load<T: Thread, E: Element>(tile: Tile<T, E, K>) -> Self {
        let (args, has_gate) = (tile.cx.args, tile.cx.has(Stages::NORM_GATE));
        let gate = if has_gate { tile.load(args.gate_rows()) } else { [Pack::ZERO; K] };
        Self { input: tile.load(args.input_rows()), gate }
    }

    /// What is normalised: the input, or `input * (gate * sigmoid(gate))` in f32.
    fn gated<T: Thread, E: Element>(self, tile: Tile<T, E, K>) -> [Elements; K] {
        if !tile.cx.has(Stages::NORM_GATE) {
            return self.input.map(Elements::from);
        }
        let thread = tile.cx.thread;
        from_fn(|k| {
            let (input, gate) = (E::widen(thread, self.input[k]), E::widen(thread, self.gate[k]));
            tile.sums().round(E::zip(input, gate, |x, z| x * (z * gate::sigmoid(thread, z))))
        })
    }
}

impl Prologue for SplitNorm {
    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) -> [Pack; K] {
        let squares = rms_norm::squares(tile, Total::Squares, Row::load(tile).gated(tile));
        [Pack([squares.to_bits(), tile.cx.args.tiling.row_packs * E::PER_PACK as u32, 0, 0]); K]
    }
}

impl Summary for SplitNorm {
    const NONE: Pack = Pack::ZERO;

    fn combine(Pack([squares, width, ..]): Pack, Pack([more, wider, ..]): Pack) -> Pack {
        let squares = f32::from_bits(squares) + f32::from_bits(more);
        Pack([squares.to_bits(), width.wrapping_add(wider), 0, 0])
    }
}

impl Epilogue for SplitNorm {
    /// The row, loaded a second time, and the weight.
    type Operands<const K: usize> = (Row<K>, [Elements; K]);

    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) -> Self::Operands<K> {
        (Row::load(tile), tile.load_weights(tile.cx.args.norm.weight))
    }

    fn store<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
        total: [Elements; K],
        (row, weight): Self::Operands<K>,
    ) {
        let (cx, Pack([squares, width, ..])) = (tile.cx, total[0].pack());
        let (row, mean_square) = (row.gated(tile), f32::from_bits(squares) / width as f32);
        let normed = rms_norm::scale(tile, row, mean_square, weight, Precision::of_rows(cx));
        tile.store(cx.args.normed_rows(), normed.map(Elements::pack));
    }
}

impl Fusion for SplitNorm {
    fn prepare<T: Thread>(self, cx: Context<T>) {
        row_sum::prepare(cx);
    }

    fn finish<T: Thread>(self, cx: Context<T>) {
        row_sum::join(cx);
    }
}
