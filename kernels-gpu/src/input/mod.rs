//! Where a rank's addend comes from: the stage before the protocol.

mod experts;

use self::experts::Slot;
use crate::element::Element;
use crate::hardware::Thread;
use crate::pack::Pack;
use crate::protocol::fault::Finding;
use crate::stages::Stages;
use crate::tile::Tile;

/// The first stage of an all-reduce.
pub trait Input {
    /// Whether [`Self::load`] may branch. The assembler would wait there for any earlier load.
    const BRANCHES: bool = false;

    /// What a thread's first trip to memory brings.
    type Loaded<const K: usize>;

    /// The control warp, before it vouches for a tile to the peers: what is wrong with its operands.
    fn inspect<T: Thread, const K: usize>(_: Tile<T, K>) -> Option<Finding> {
        None
    }

    /// One thread, a round before [`Self::load`].
    fn prefetch<T: Thread, const K: usize>(tile: Tile<T, K>);

    /// The data warps: starts that trip. It waits for nothing, as the next kernel is released after it.
    fn load<T: Thread, E: Element, const K: usize>(tile: Tile<T, K>) -> Self::Loaded<K>;

    /// In place of [`Self::load`], in a round that sends nothing.
    fn nothing<const K: usize>() -> Self::Loaded<K>;

    /// The data warps, all lanes together: this thread's packs, and zeros where there are none.
    fn finish<T: Thread, E: Element, const K: usize>(
        tile: Tile<T, K>,
        loaded: Self::Loaded<K>,
    ) -> [Pack; K];
}

/// Reads the input as it is.
pub struct Dense;

impl Input for Dense {
    type Loaded<const K: usize> = [Pack; K];

    fn prefetch<T: Thread, const K: usize>(tile: Tile<T, K>) {
        tile.prefetch(tile.cx.args.input);
    }

    fn load<T: Thread, E: Element, const K: usize>(tile: Tile<T, K>) -> [Pack; K] {
        tile.load(tile.cx.args.input, Pack::ZERO)
    }

    fn nothing<const K: usize>() -> [Pack; K] {
        [Pack::ZERO; K]
    }

    fn finish<T: Thread, E: Element, const K: usize>(_: Tile<T, K>, packs: [Pack; K]) -> [Pack; K] {
        packs
    }
}

/// Whichever input the call's [`Stages`] select.
pub struct Selected;

impl Input for Selected {
    const BRANCHES: bool = true;

    type Loaded<const K: usize> = ([Pack; K], Slot);

    fn inspect<T: Thread, const K: usize>(tile: Tile<T, K>) -> Option<Finding> {
        if tile.cx.has(Stages::MOE_FINALIZE) { experts::find_bad_index(tile) } else { None }
    }

    fn prefetch<T: Thread, const K: usize>(tile: Tile<T, K>) {
        let args = tile.cx.args;
        tile.prefetch(if has_experts(tile) { args.staged.experts.shared } else { args.input });
    }

    fn load<T: Thread, E: Element, const K: usize>(tile: Tile<T, K>) -> Self::Loaded<K> {
        if has_experts(tile) {
            experts::load::<T, E, K>(sparing(tile))
        } else {
            (Dense::load::<T, E, K>(tile), Slot::NONE)
        }
    }

    fn nothing<const K: usize>() -> Self::Loaded<K> {
        (Dense::nothing(), Slot::NONE)
    }

    fn finish<T: Thread, E: Element, const K: usize>(
        tile: Tile<T, K>,
        (packs, slot): Self::Loaded<K>,
    ) -> [Pack; K] {
        if has_experts(tile) {
            experts::combine::<T, E, K>(sparing(tile), packs, slot)
        } else {
            packs
        }
    }
}

fn sparing<T: Thread, const K: usize>(tile: Tile<T, K>) -> Tile<T, K> {
    if K == 1 { tile } else { tile.afresh() }
}

fn has_experts<T: Thread, const K: usize>(tile: Tile<T, K>) -> bool {
    tile.cx.has(Stages::MOE_FINALIZE | Stages::MOE_REDUCTION)
}
