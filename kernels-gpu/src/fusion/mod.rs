//! What a call does before and after the sum. Nothing here knows how packs travel.
//!
//! After a fault the sum is NaN, and an epilogue only has to pass that on.

mod any_type;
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
mod span;
mod split_norm;
mod streams;

pub(crate) use any_type::AnyType;
pub(crate) use argmax::Argmax;
pub(crate) use flat::Flat;
pub(crate) use plain::Plain;
pub(crate) use selected::Selected;
pub(crate) use span::Span;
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
    type Operands<const K: usize>: Copy;

    /// Starts loading the operands, and waits for none.
    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) -> Self::Operands<K>;

    /// Replaces the residual among the operands, if the epilogue has one.
    fn map_residual<T: Thread, E: Element, const K: usize>(
        self,
        _: Tile<T, E, K>,
        operands: Self::Operands<K>,
        _: impl FnOnce([Elements; K]) -> [Elements; K],
    ) -> Self::Operands<K> {
        operands
    }

    /// All the data warps of the tile's cluster: writes the results.
    fn store<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
        sum: [Elements; K],
        operands: Self::Operands<K>,
    );

    /// All the data warps of the tile's cluster: the part of `store` that only a row's owner does.
    /// On other ranks the tile is empty. Returns the packs to send to those ranks.
    fn store_share<T: Thread, E: Element, const K: usize>(
        self,
        _: Tile<T, E, K>,
        sum: [Elements; K],
    ) -> [Pack; K] {
        sum.map(Elements::pack)
    }

    /// The part of `store` that follows `store_share`, on every rank.
    fn store_gathered<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
        packs: [Pack; K],
    ) {
        self.store(tile, packs.map(Elements::from), self.load(tile));
    }
}

/// One pack that summarises a rank's part of a row. A prologue returns it to every thread. A
/// summary must mean the same after [`Pack::sendable`].
pub(crate) trait Summary {
    /// The identity of `combine`.
    const NONE: Pack;

    /// Combines the summary of the earlier ranks with that of the next rank.
    fn combine(earlier: Pack, later: Pack) -> Pack;
}

/// A prologue and an epilogue, with what they ask of the helper warps.
pub(crate) trait Fusion: Prologue + Epilogue {
    /// Every thread: readies shared memory, while the previous kernel may still be running.
    fn prepare<T: Thread>(self, _: Context<T>) {}

    /// Every thread of the control and clearing warps, at its end.
    fn finish<T: Thread>(self, _: Context<T>) {}

    /// One thread: starts fetching a tile into the L2 cache, a round before it is loaded.
    fn prefetch<T: Thread, E: Element, const K: usize>(self, _: Tile<T, E, K>) {}

    /// The control warp: finds what is wrong with the tile's operands. All lanes get the same.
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
