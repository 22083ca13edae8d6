//! RMSNorm, in two steps: the row's sum of squares, and then the scaling.

use core::array::from_fn;

use crate::abi::stages::Stages;
use crate::block::{Context, Elements, Precision, Tile};
use crate::hardware::{Element, Thread};
use crate::sync::row_sum::{self, Total};

/// The sum of the row's squares.
pub(super) fn squares<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    total: Total,
    row: [Elements; K],
) -> f32 {
    let of_pack = |elements| sum_of_squares::<E>(tile.cx.thread, tile.sums().widen(elements));
    row_sum::total(tile, total, row.map(of_pack))
}

/// `row / sqrt(mean_square + eps)` times the gains, in the precision `output`.
pub(super) fn scale<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    row: [Elements; K],
    mean_square: f32,
    weight: [Elements; K],
    output: Precision<T, E>,
) -> [Elements; K] {
    let (cx, scale) = (tile.cx, inverse_root(tile.cx, mean_square));
    from_fn(|k| {
        let mut scaled = E::map(widen_again(tile, row[k]), |value| value * scale);
        if cx.has(Stages::ROUND_BEFORE_WEIGHT) {
            scaled = output.widen(output.round(scaled));
        }
        output.round(E::zip(scaled, gains(tile, weight[k]), |scaled, gain| scaled * gain))
    })
}

/// `weight_bias + weight`.
pub(super) fn gains<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    weight: Elements,
) -> E::Values {
    E::map(tile.weights().widen(weight), |weight| tile.cx.args.norm.weight_bias + weight)
}

/// Widens elements a second time. With several packs that is cheaper than holding the f32 values.
pub(super) fn widen_again<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    elements: Elements,
) -> E::Values {
    tile.sums().widen(if K == 1 { elements } else { elements.opaque(tile.cx.thread) })
}

pub(super) fn inverse_root<T: Thread>(cx: Context<T>, mean_square: f32) -> f32 {
    1.0 / cx.thread.sqrt(mean_square + cx.args.norm.eps)
}

/// `total / hidden`, correctly rounded unless subnormal. These are the steps of the GPU's own IEEE
/// division, with the host's reciprocal.
pub(super) fn mean<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>, total: f32) -> f32 {
    let (thread, reciprocal) = (tile.cx.thread, tile.cx.args.tiling.per_element);
    let estimate = total * reciprocal;
    let remainder = remainder(tile, total, estimate);
    if total == f32::INFINITY { total } else { thread.fma(remainder, reciprocal, estimate) }
}

/// `total - mean * hidden`, exactly.
pub(super) fn remainder<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    total: f32,
    mean: f32,
) -> f32 {
    let hidden = tile.cx.args.tiling.row_packs * E::PER_PACK as u32;
    tile.cx.thread.fma(-mean, hidden as f32, total)
}

pub(super) fn sum_of_squares<E: Element>(thread: impl Thread, values: E::Values) -> f32 {
    // Two chains of additions have half the latency of one.
    let mut sums = [0.0; 2];
    for i in 0..E::PER_PACK {
        sums[i % 2] = thread.fma(values[i], values[i], sums[i % 2]);
    }
    sums[0] + sums[1]
}
