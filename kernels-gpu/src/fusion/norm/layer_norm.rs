//! LayerNorm, in two passes.
//!
//! Where the mean dwarfs the spread, even the mean's rounding error is a large part of a deviation.
//! So the first pass gives a rough mean, and the second measures its error beside the squares.

use core::array::from_fn;

use crate::abi::Pack;
use crate::block::{Elements, Tile};
use crate::fusion::rms_norm::{gains, inverse_root, mean, remainder, sum_of_squares, widen_again};
use crate::hardware::{Element, Thread};
use crate::sync::row_sum::{self, Total};

/// A row's mean, as a sum of three ever smaller terms, and one over its standard deviation.
#[derive(Clone, Copy)]
pub(super) struct Moments {
    mean: [f32; 3],
    scale: f32,
}

pub(super) fn measure<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    row: [Elements; K],
) -> Moments {
    let thread = tile.cx.thread;
    let elements = row.map(|elements| sum::<E>(tile.sums().widen(elements)));
    let rough = mean(tile, row_sum::total(tile, Total::Elements, elements));

    let of_packs: [_; K] = from_fn(|k| {
        let deviations = E::map(widen_again(tile, row[k]), |value| value - rough);
        let sums = (sum::<E>(deviations), sum_of_squares::<E>(thread, deviations));
        if tile.holds(k) { sums } else { (0.0, 0.0) }
    });
    let [deviations, squares] = row_sum::totals(
        tile,
        [
            (Total::Deviations, of_packs.map(|sums| sums.0)),
            (Total::Squares, of_packs.map(|sums| sums.1)),
        ],
    );

    let error = mean(tile, deviations);
    let rest = remainder(tile, deviations, error);
    let variance = mean(tile, thread.fma(-deviations, error, squares) - error * rest);
    // Unlike `max`, this keeps a NaN.
    let scale = inverse_root(tile.cx, if variance < 0.0 { 0.0 } else { variance });
    // The root and the division may be calls, around which any later loads would spill.
    thread.compute_now(scale.to_bits().into());
    Moments { mean: [rough, error, rest * tile.cx.args.tiling.per_element], scale }
}

/// `(elements - mean) / deviation * gains + bias`, rounded to the element type.
pub(super) fn apply<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    Moments { mean: [rough, error, rest], scale }: Moments,
    [elements, weight, bias]: [Elements; 3],
) -> Pack {
    let thread = tile.cx.thread;
    let (gains, bias) = (gains(tile, weight), tile.weights().widen(bias));
    let mut values = widen_again(tile, elements);
    for i in 0..E::PER_PACK {
        let scaled = thread.fma(values[i] - rough - error, scale, -rest * scale);
        values[i] = thread.fma(scaled, gains[i], bias[i]);
    }
    E::round(thread, values)
}

/// Loads LayerNorm's bias, or returns zeros if the call has none.
pub(super) fn load_bias<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
) -> [Elements; K] {
    let bias = tile.cx.args.more.norm_bias;
    tile.empty_if(bias == 0).load_weights(bias)
}

fn sum<E: Element>(values: E::Values) -> f32 {
    let four = |i: usize| (values[i] + values[i + 1]) + (values[i + 2] + values[i + 3]);
    if E::PER_PACK == 4 { four(0) } else { four(0) + four(E::PER_PACK - 4) }
}
