//! The bias, the norm and the quantiser, each if the call has it.

use core::array::from_fn;

use super::{Norm, Output, Sum, maxima, norm, quantize};
use crate::context::Context;
use crate::element::Element;
use crate::hardware::Thread;
use crate::pack::Pack;
use crate::protocol::{Link, WIDTH};
use crate::stages::Stages;
use crate::tile::Tile;

/// Whichever outputs the call's [`Stages`] select.
pub struct Selected;

/// What the selected stages read.
pub struct Operands<const K: usize> {
    bias: Option<[Pack; K]>,
    norm: norm::Operands<K>,
    given_scale: f32,
}

impl Output for Selected {
    const NEEDS_REGISTERS: bool = true;

    type Operands<const K: usize> = Operands<K>;

    fn prepare<T: Thread>(cx: Context<T>) {
        if cx.has(Stages::NORM) {
            maxima::prepare(cx);
            Norm::prepare(cx);
        }
    }

    fn join<T: Thread>(cx: Context<T>) {
        if cx.has(Stages::NORM) {
            Norm::join(cx);
        }
    }

    fn prefetch<T: Thread, const K: usize>(tile: Tile<T, K>) {
        Norm::prefetch(tile);
    }

    fn load<T: Thread, E: Element, const K: usize>(tile: Tile<T, K>) -> Operands<K> {
        let has_norm = tile.cx.has(Stages::NORM);
        Operands {
            norm: if has_norm { Norm::load::<T, E, K>(tile) } else { norm::Operands::UNUSED },
            // With more packs, or a full batch of ranks, the poll needs the registers.
            bias: (K == 1 && tile.cx.world_size < WIDTH as u32).then(|| load_bias(tile)),
            given_scale: quantize::load_given_scale(tile.cx),
        }
    }

    fn finish<T: Thread, E: Element, const K: usize>(
        link: &mut Link<T>,
        tile: Tile<T, K>,
        mut sum: [Pack; K],
        operands: Operands<K>,
    ) {
        let cx = tile.cx;
        if cx.has(Stages::BIAS) {
            let bias = operands.bias.unwrap_or_else(|| load_bias(tile));
            sum = from_fn(|k| E::add(cx.thread, sum[k], bias[k]));
        }
        if !cx.has(Stages::NORM) {
            return Sum::finish::<T, E, K>(link, tile, sum, ());
        }
        let normed = norm::normalize::<T, E, K>(link, tile, sum, operands.norm);
        tile.store(cx.args.norm.normed, normed);
        quantize::store::<T, E, K>(
            if K == 1 { tile } else { tile.afresh() },
            normed,
            operands.given_scale,
        );
    }
}

fn load_bias<T: Thread, const K: usize>(tile: Tile<T, K>) -> [Pack; K] {
    let cx = tile.cx;
    if cx.has(Stages::BIAS) { tile.load_row(cx.args.staged.bias) } else { [Pack::ZERO; K] }
}
