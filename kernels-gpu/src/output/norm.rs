//! The residual add and RMSNorm.

use core::array::from_fn;

use super::{Output, row_sum};
use crate::context::Context;
use crate::element::Element;
use crate::hardware::Thread;
use crate::pack::Pack;
use crate::protocol::Link;
use crate::tile::Tile;

/// Adds the residual to the sum and normalises each row.
pub struct Norm;

/// A thread's share of the tensors that the norm reads.
pub struct Operands<const K: usize> {
    residual_in: [Pack; K],
    weight: Option<[Pack; K]>,
}

impl<const K: usize> Operands<K> {
    /// For a call without a norm.
    pub(super) const UNUSED: Self = Self {
        residual_in: [Pack::ZERO; K],
        weight: if K <= 2 { Some([Pack::ZERO; K]) } else { None },
    };
}

impl Output for Norm {
    type Operands<const K: usize> = Operands<K>;

    fn prepare<T: Thread>(cx: Context<T>) {
        row_sum::prepare(cx);
    }

    fn join<T: Thread>(cx: Context<T>) {
        row_sum::join(cx);
    }

    fn prefetch<T: Thread, const K: usize>(tile: Tile<T, K>) {
        tile.prefetch(tile.cx.args.norm.residual_in);
    }

    fn load<T: Thread, E: Element, const K: usize>(tile: Tile<T, K>) -> Operands<K> {
        let norm = &tile.cx.args.norm;
        row_sum::expect(tile);
        Operands {
            residual_in: tile.load(norm.residual_in, E::IDENTITY),
            // With more packs the poll needs the registers.
            weight: (K <= 2).then(|| tile.load_row(norm.weight)),
        }
    }

    fn finish<T: Thread, E: Element, const K: usize>(
        link: &mut Link<T>,
        tile: Tile<T, K>,
        sum: [Pack; K],
        operands: Operands<K>,
    ) {
        tile.store(tile.cx.args.norm.normed, normalize::<T, E, K>(link, tile, sum, operands));
    }
}

/// Takes the round's verdict, writes the residual and returns the normalised packs, or else NaN.
pub(super) fn normalize<T: Thread, E: Element, const K: usize>(
    link: &mut Link<T>,
    tile: Tile<T, K>,
    sum: [Pack; K],
    operands: Operands<K>,
) -> [Pack; K] {
    let Context { thread, args, .. } = tile.cx;
    let norm = &args.norm;
    // A short call takes it first, so that passing the turn on overlaps the norm. Long calls are
    // quicker with one barrier less.
    let verdict = (K <= 2).then(|| link.verdict());
    let weight = operands.weight.unwrap_or_else(|| tile.load_row(norm.weight));
    let residual = from_fn(|k| E::add(thread, sum[k], operands.residual_in[k]));
    let squares = residual.map(|pack| sum_of_squares::<E>(thread, pack));

    let is_good = row_sum::contribute(link, tile, squares, verdict);
    let Some(total) = row_sum::total(tile, is_good) else {
        tile.store(args.sum, [Pack::EMPTY; K]);
        return [Pack::EMPTY; K];
    };
    // Not earlier: the fence with which the control warp passes the turn would wait for it.
    tile.store(args.sum, residual);

    let mean = divide(thread, total, (args.tiling.row_packs * E::PER_PACK as u32) as f32);
    let scale = 1.0 / thread.sqrt(mean + norm.eps);
    from_fn(|k| {
        // Widening again is cheaper than holding twice the registers since the squares.
        let residual = if K == 1 { residual[k] } else { residual[k].opaque(thread) };
        let (residual, weight) = (E::widen(thread, residual), E::widen(thread, weight[k]));
        E::round(thread, E::zip(residual, weight, |r, w| r * scale * (norm.weight_bias + w)))
    })
}

/// `total / hidden`, correctly rounded unless subnormal. These are the steps of the GPU's own IEEE
/// division, written out so that the reciprocal is ready before the total is.
fn divide(thread: impl Thread, total: f32, hidden: f32) -> f32 {
    let reciprocal = 1.0 / hidden;
    let estimate = total * reciprocal;
    let remainder = thread.fma(-estimate, hidden, total);
    if total == f32::INFINITY { total } else { thread.fma(remainder, reciprocal, estimate) }
}

fn sum_of_squares<E: Element>(thread: impl Thread, pack: Pack) -> f32 {
    let values = E::widen(thread, pack);
    // Two chains, for half the latency.
    let mut sums = [0.0; 2];
    for i in 0..E::PER_PACK {
        sums[i % 2] = thread.fma(values[i], values[i], sums[i % 2]);
    }
    sums[0] + sums[1]
}
