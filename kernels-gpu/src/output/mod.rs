//! What becomes of the sum: the stage after the protocol.

mod maxima;
mod minifloat;
mod norm;
mod quantize;
mod row_sum;
mod scales;
mod selected;

pub use norm::Norm;
pub use selected::Selected;

use crate::context::Context;
use crate::element::Element;
use crate::hardware::Thread;
use crate::pack::Pack;
use crate::protocol::Link;
use crate::tile::Tile;

/// The last stage of an all-reduce.
pub trait Output {
    /// Whether its kernels for f32, or for several packs a thread, would otherwise spill.
    const NEEDS_REGISTERS: bool = false;

    /// What a thread loads while it waits for the sum.
    type Operands<const K: usize>;

    /// Every thread, while the previous kernel may still run.
    fn prepare<T: Thread>(_: Context<T>) {}

    /// The control warp, once: its part in the barriers that [`Self::prepare`] began.
    fn join<T: Thread>(_: Context<T>) {}

    /// One thread, a round before [`Self::load`].
    fn prefetch<T: Thread, const K: usize>(_: Tile<T, K>) {}

    /// The data warps, between sending and receiving.
    fn load<T: Thread, E: Element, const K: usize>(tile: Tile<T, K>) -> Self::Operands<K>;

    /// The data warps: takes the round's verdict, once, and writes the results or else NaN.
    fn finish<T: Thread, E: Element, const K: usize>(
        link: &mut Link<T>,
        tile: Tile<T, K>,
        sum: [Pack; K],
        operands: Self::Operands<K>,
    );
}

/// Writes the sum as it is.
pub struct Sum;

impl Output for Sum {
    type Operands<const K: usize> = ();

    fn load<T: Thread, E: Element, const K: usize>(_: Tile<T, K>) {}

    fn finish<T: Thread, E: Element, const K: usize>(
        link: &mut Link<T>,
        tile: Tile<T, K>,
        sum: [Pack; K],
        (): (),
    ) {
        tile.store(tile.cx.args.sum, if link.verdict() { sum } else { [Pack::EMPTY; K] });
    }
}
