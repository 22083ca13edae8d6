//! From the sum to `normed`: the pre-norm, the multiplier, the residual add, its scale and the last norm.

mod layer_norm;

use core::array::from_fn;

use super::rms_norm;
use crate::abi::Pack;
use crate::abi::stages::{MAX_STREAMS, Stages};
use crate::block::{Elements, Precision, Preloaded, Tile};
use crate::hardware::{Element, Thread};
use crate::sync::row_sum::Total;

/// A thread's share of the tensors that the norm's stages read.
#[derive(Clone, Copy)]
pub(super) struct Operands<const K: usize> {
    residual_in: Preloaded<K>,
    weight: Preloaded<K>,
    pre_weight: Preloaded<K>,
    bias: Preloaded<K>,
}

impl<const K: usize> Operands<K> {
    pub(super) const NONE: Self = Self {
        residual_in: Preloaded::NONE,
        weight: Preloaded::NONE,
        pre_weight: Preloaded::NONE,
        bias: Preloaded::NONE,
    };

    pub(super) fn map_residual<T: Thread, E: Element>(
        self,
        tile: Tile<T, E, K>,
        map: impl FnOnce([Elements; K]) -> [Elements; K],
    ) -> Self {
        Self { residual_in: Preloaded::of(map(self.residual_in(tile))), ..self }
    }

    fn residual_in<T: Thread, E: Element>(self, tile: Tile<T, E, K>) -> [Elements; K] {
        self.residual_in.or_load(|| tile.load_residual(tile.cx.args.residual_in_rows()))
    }
}

pub(super) fn load<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>) -> Operands<K> {
    let (args, row) = (tile.cx.args, tile.weights().packs());
    // The streams of hyper-connections take the residual's registers, and leave nothing to add.
    let has_streams = tile.cx.has(Stages::HYPER_CONNECTIONS);
    let residual = if has_streams { MAX_STREAMS.div_ceil(K) as u32 } else { tile.sums().packs() };
    Operands {
        residual_in: match has_streams {
            true => Preloaded::of([E::IDENTITY.into(); K]),
            false => tile.preload(residual, || tile.load_residual(args.residual_in_rows())),
        },
        weight: tile.preload(residual + row, || tile.load_weights(args.norm.weight)),
        pre_weight: match tile.cx.has(Stages::PRE_NORM) {
            true => tile.preload(residual + 2 * row, || tile.load_weights(args.staged.pre_weight)),
            false => Preloaded::NONE,
        },
        bias: match tile.cx.has(Stages::LAYER_NORM) && !tile.cx.has(Stages::PRE_NORM) {
            true => tile.preload(residual + 2 * row, || layer_norm::load_bias(tile)),
            false => Preloaded::NONE,
        },
    }
}

/// Writes the residual and its norm, and returns the norm.
pub(super) fn apply<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    mut sum: [Elements; K],
    operands: Operands<K>,
) -> [Pack; K] {
    let (cx, args, sums) = (tile.cx, tile.cx.args, tile.sums());
    if cx.has(Stages::PRE_NORM) {
        let weight = operands.pre_weight.or_load(|| tile.load_weights(args.staged.pre_weight));
        let squares = rms_norm::squares(tile, Total::PreSquares, sum);
        sum = rms_norm::scale(tile, sum, rms_norm::mean(tile, squares), weight, sums);
    }
    let times =
        |factor: f32| move |row| sums.round(E::map(sums.widen(row), |value| value * factor));
    if cx.has(Stages::MULTIPLIER) {
        sum = sum.map(times(args.more.multiplier));
    }
    let residual_in = operands.residual_in(tile);
    let weight = || operands.weight.or_load(|| tile.load_weights(args.norm.weight));
    let mut residual = from_fn(|k| sums.add(sum[k], residual_in[k]));
    if cx.has(Stages::RESIDUAL_SCALE) {
        residual = residual.map(times(args.more.residual_scale));
    }

    let normed = match cx.has(Stages::LAYER_NORM) {
        true => finish_layer_norm(tile, residual, weight, operands.bias),
        false => finish_rms_norm(tile, residual, weight()),
    };
    tile.store(args.normed_rows(), normed);
    normed
}

fn finish_rms_norm<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    residual: [Elements; K],
    weight: [Elements; K],
) -> [Pack; K] {
    if K == 1 {
        let gains = rms_norm::gains(tile, weight[0]);
        (0..E::PER_PACK).for_each(|i| tile.cx.thread.compute_now(gains[i].to_bits().into()));
    }
    let squares = rms_norm::squares(tile, Total::Squares, residual);
    tile.store_residual(tile.cx.args.sum_rows(), residual);
    let (mean_square, output) = (rms_norm::mean(tile, squares), Precision::of_rows(tile.cx));
    rms_norm::scale(tile, residual, mean_square, weight, output).map(Elements::pack)
}

fn finish_layer_norm<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    residual: [Elements; K],
    weight: impl Fn() -> [Elements; K],
    bias: Preloaded<K>,
) -> [Pack; K] {
    // Loaded before the two passes, which hide the latency, if there are registers to hold them.
    let rows = || (weight(), bias.or_load(|| layer_norm::load_bias(tile)));
    let early = (K <= 2).then(rows);
    let moments = layer_norm::measure(tile, residual);
    tile.store_residual(tile.cx.args.sum_rows(), residual);
    let (weight, bias) = early.unwrap_or_else(rows);
    from_fn(|k| layer_norm::apply(tile, moments, [residual[k], weight[k], bias[k]]))
}
