//! Where a rank's addend comes from: the stage before the protocol.

mod experts;

use crate::element::Element;
use crate::hardware::Thread;
use crate::pack::Pack;
use crate::protocol::fault::Finding;
use crate::stages::Stages;
use crate::tile::Tile;

/// The first stage of an all-reduce.
pub trait Input {
    /// The control warp, before it vouches for a tile to the peers: what is wrong with its operands.
    fn inspect<T: Thread, const K: usize>(_: Tile<T, K>) -> Option<Finding> {
        None
    }

    /// One thread, a round before [`Self::load`].
    fn prefetch<T: Thread, const K: usize>(tile: Tile<T, K>);

    /// The data warps, all lanes together: this thread's packs, and zeros where there are none.
    fn load<T: Thread, E: Element, const K: usize>(tile: Tile<T, K>) -> [Pack; K];
}

/// Reads the input as it is.
pub struct Dense;

impl Input for Dense {
    fn prefetch<T: Thread, const K: usize>(tile: Tile<T, K>) {
        tile.prefetch(tile.cx.args.input);
    }

    fn load<T: Thread, E: Element, const K: usize>(tile: Tile<T, K>) -> [Pack; K] {
        tile.load(tile.cx.args.input, Pack::ZERO)
    }
}

/// Whichever input the call's [`Stages`] select.
pub struct Selected;

impl Input for Selected {
    fn inspect<T: Thread, const K: usize>(tile: Tile<T, K>) -> Option<Finding> {
        if tile.cx.has(Stages::MOE_FINALIZE) { experts::find_bad_index(tile) } else { None }
    }

    fn prefetch<T: Thread, const K: usize>(tile: Tile<T, K>) {
        let args = tile.cx.args;
        tile.prefetch(if has_experts(tile) { args.staged.experts.shared } else { args.input });
    }

    fn load<T: Thread, E: Element, const K: usize>(tile: Tile<T, K>) -> [Pack; K] {
        if has_experts(tile) {
            experts::combine::<T, E, K>(if K == 1 { tile } else { tile.afresh() })
        } else {
            Dense::load::<T, E, K>(tile)
        }
    }
}

fn has_experts<T: Thread, const K: usize>(tile: Tile<T, K>) -> bool {
    tile.cx.has(Stages::MOE_FINALIZE | Stages::MOE_REDUCTION)
}
