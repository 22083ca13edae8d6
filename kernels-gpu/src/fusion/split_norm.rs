//! RMSNorm of a row whose columns are spread over the ranks. They exchange sums of squares.

use super::{Epilogue, Fusion, Prologue, Summary, rms_norm};
use crate::abi::Pack;
use crate::block::{Context, Elements, Precision, Tile};
use crate::hardware::{Element, Thread};
use crate::sync::row_sum::{self, Total};

#[derive(Clone, Copy)]
pub(crate) struct SplitNorm;

impl Prologue for SplitNorm {
    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) -> [Pack; K] {
        let own = tile.load(tile.cx.args.input_rows()).map(Elements::from);
        [Pack([rms_norm::squares(tile, Total::Squares, own).to_bits(), 0, 0, 0]); K]
    }
}

impl Summary for SplitNorm {
    const NONE: Pack = Pack::ZERO;

    fn combine(Pack([earlier, ..]): Pack, Pack([later, ..]): Pack) -> Pack {
        Pack([(f32::from_bits(earlier) + f32::from_bits(later)).to_bits(), 0, 0, 0])
    }
}

impl Epilogue for SplitNorm {
    /// The input, loaded a second time, and the weight.
    type Operands<const K: usize> = [[Elements; K]; 2];

    fn load<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
    ) -> [[Elements; K]; 2] {
        let args = tile.cx.args;
        [tile.load(args.input_rows()).map(Elements::from), tile.load_weights(args.norm.weight)]
    }

    fn store<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
        total: [Elements; K],
        [own, weight]: [[Elements; K]; 2],
    ) {
        let cx = tile.cx;
        let columns = cx.world_size * cx.args.tiling.row_packs * E::PER_PACK as u32;
        let mean_square = f32::from_bits(total[0].pack().0[0]) / columns as f32;
        let normed = rms_norm::scale(tile, own, mean_square, weight, Precision::of_rows(cx));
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
