//! What a call does before and after the sum. Nothing here knows how packs travel.
//!
//! After a fault the sum is NaN, and an epilogue only has to pass that on.

mod argmax;
mod bytes;
mod experts;
mod flat;
mod gate;
mod norm;
mod plain;
mod quantize;
mod rms_norm;
mod selected;
mod split_norm;
mod unaligned;

pub(crate) use argmax::Argmax;
pub(crate) use flat::{Flat, Joined};
pub(crate) use plain::Plain;
pub(crate) use selected::Selected;
pub(crate) use split_norm::SplitNorm;

use crate::abi::Pack;
use crate::abi::fault::Finding;
use crate::block::{Context, Elements, Tile};
use crate::hardware::{Element, Thread};

/// Where a rank's addend comes from.
pub(crate) trait Prologue: Copy {
    /// The whole warp: this thread's packs of the tile, and zeros where it has none.
    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) -> [Pack; K];
}

/// What becomes of the sum.
pub(crate) trait Epilogue: Copy {
    /// What a thread loads before the sum is known.
    type Operands<const K: usize>;

    /// Starts those loads, and waits for none.
    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) -> Self::Operands<K>;

    /// All the data warps of the tile's cluster: writes the results.
    fn store<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
        sum: [Elements; K],
        operands: Self::Operands<K>,
    );

    /// The same warps: the part of `store` that only a row's owner need do. On other ranks the tile
    /// is empty. Returns what they must be sent.
    fn store_share<T: Thread, E: Element, const K: usize>(
        self,
        _: Tile<T, E, K>,
        sum: [Elements; K],
    ) -> [Pack; K] {
        sum.map(Elements::pack)
    }

    /// The rest, on every rank.
    fn store_gathered<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
        packs: [Pack; K],
    ) {
        self.store(tile, packs.map(Elements::from), self.load(tile));
    }
}

/// One pack that stands for a rank's part of a row. A prologue gives it to every thread.
/// It must mean the same once it is [sendable](Pack::sendable).
pub(crate) trait Summary {
    /// That of no rank.
    const NONE: Pack;

    /// That of some ranks and of the next one.
    fn combine(earlier: Pack, later: Pack) -> Pack;
}

/// A prologue and an epilogue, with what they ask of the helper warps.
pub(crate) trait Fusion: Prologue + Epilogue {
    /// Every thread, while the previous kernel may still run.
    fn prepare<T: Thread>(self, _: Context<T>) {}

    /// Every helper thread, at its end.
    fn finish<T: Thread>(self, _: Context<T>) {}

    /// One thread, a round before the tile is loaded.
    fn prefetch<T: Thread, E: Element, const K: usize>(self, _: Tile<T, E, K>) {}

    /// The control warp: what is wrong with the tile's operands. Every lane gets the same.
    fn inspect<T: Thread, E: Element, const K: usize>(self, _: Tile<T, E, K>) -> Option<Finding> {
        None
    }
}

/// The prologue and epilogue of a warp that carries no packs.
#[derive(Clone, Copy)]
pub(crate) struct Idle;

impl Prologue for Idle {
    fn load<T: Thread, E: Element, const K: usize>(self, _: Tile<T, E, K>) -> [Pack; K] {
        [Pack::ZERO; K]
    }
}

impl Epilogue for Idle {
    type Operands<const K: usize> = ();

    fn load<T: Thread, E: Element, const K: usize>(self, _: Tile<T, E, K>) {}

    fn store<T: Thread, E: Element, const K: usize>(
        self,
        _: Tile<T, E, K>,
        _: [Elements; K],
        (): (),
    ) {
    }
}
