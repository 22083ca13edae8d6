//! The optional stages in their order. The driver compiles only those that the call has.

use core::array::from_fn;

use super::{Epilogue, Fusion, Plain, Prologue, experts, norm, quantize, streams};
use crate::abi::Pack;
use crate::abi::fault::Finding;
use crate::abi::needs::Adder;
use crate::abi::stages::Stages;
use crate::block::{Context, Elements, Preloaded, Tile};
use crate::hardware::{Element, Thread};
use crate::sync::row_sum;

/// Whichever [`Stages`] the kernel was loaded for.
#[derive(Clone, Copy)]
pub(crate) struct Selected;

/// What the stages after the sum read.
#[derive(Clone, Copy)]
pub(crate) struct Operands<const K: usize> {
    streams: streams::Operands,
    norm: norm::Operands<K>,
    bias: Preloaded<K>,
    given: f32,
}

impl Prologue for Selected {
    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) -> [Pack; K] {
        if tile.cx.has(Stages::EXPERTS) {
            experts::combine(tile)
        } else {
            Prologue::load(Plain, tile)
        }
    }
}

impl Epilogue for Selected {
    type Operands<const K: usize> = Operands<K>;

    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) -> Operands<K> {
        let cx = tile.cx;
        Operands {
            streams: match cx.has(Stages::HYPER_CONNECTIONS) {
                true => streams::load(tile),
                false => streams::Operands::NONE,
            },
            norm: if cx.has(Stages::NORM) { norm::load(tile) } else { norm::Operands::NONE },
            bias: match cx.has(Stages::BIAS) {
                true => tile.preload(5, || load_bias(tile)),
                false => Preloaded::NONE,
            },
            given: quantize::begin(tile),
        }
    }

    fn map_residual<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
        operands: Operands<K>,
        map: impl FnOnce([Elements; K]) -> [Elements; K],
    ) -> Operands<K> {
        Operands { norm: operands.norm.map_residual(tile, map), ..operands }
    }

    fn store<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
        sum: [Elements; K],
        operands: Operands<K>,
    ) {
        let mut sum = add_bias(tile, sum, operands.bias);
        if tile.cx.has(Stages::HYPER_CONNECTIONS) {
            sum = streams::mix(tile, sum, operands.streams);
        }
        if !tile.cx.has(Stages::NORM) {
            return Plain.store(tile, sum, ());
        }
        let normed = norm::apply(tile, sum, operands.norm);
        quantize::store(tile, normed, operands.given);
    }

    fn store_share<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
        sum: [Elements; K],
    ) -> [Pack; K] {
        norm::apply(tile, add_bias(tile, sum, Preloaded::NONE), norm::Operands::NONE)
    }

    fn store_gathered<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
        normed: [Pack; K],
    ) {
        tile.store(tile.cx.args.normed_rows(), normed);
        quantize::store(tile, normed, quantize::begin(tile));
    }
}

fn add_bias<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    sum: [Elements; K],
    bias: Preloaded<K>,
) -> [Elements; K] {
    if !tile.cx.has(Stages::BIAS) {
        return sum;
    }
    let (bias, sums) = (bias.or_load(|| load_bias(tile)), tile.sums());
    from_fn(|k| sums.add(sum[k], sums.convert(bias[k].pack())))
}

fn load_bias<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>) -> [Elements; K] {
    tile.load_row(tile.cx.args.staged.bias).map(Elements::from)
}

impl Fusion for Selected {
    fn prepare<T: Thread>(self, cx: Context<T>) {
        quantize::prepare(cx);
        if cx.has(Stages::NORM) {
            row_sum::prepare(cx);
        }
    }

    fn finish<T: Thread>(self, cx: Context<T>) {
        if cx.has(Stages::NORM) {
            row_sum::join(cx);
        }
    }

    fn prefetch<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) {
        let (args, has_experts) = (tile.cx.args, tile.cx.has(Stages::EXPERTS));
        tile.prefetch(if has_experts { args.shared_expert_rows() } else { args.input_rows() }, 1);
        // Where ranks own rows, each has only its own rows' residuals.
        let own = if tile.cx.needs().adder == Adder::RowOwner { tile.if_owned() } else { tile };
        own.prefetch(args.residual_in_rows(), tile.sums().packs());
    }

    fn inspect<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
    ) -> Option<Finding> {
        if tile.cx.has(Stages::MOE_FINALIZE) { experts::find_bad_index(tile) } else { None }
    }
}
