//! Which rank adds which packs of a tile, in the two-stage pipeline.
//!
//! A tile is dealt to the ranks a cache line at a time, and a rank's lines are its *slice*.

use crate::abi::WARP_SIZE;
use crate::abi::workspace::LINE_PACKS;
use crate::block::Tile;
use crate::hardware::{Element, Thread};

/// The rank that adds this thread's `k`th pack, and the pack's line in that rank's slice.
pub(super) fn locate<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    k: usize,
) -> (u32, u32) {
    let (line, turn) = tile.cx.deal(tile.position(k) / LINE_PACKS);
    (wrap(first_owner(tile) + turn, tile.cx.world_size), line)
}

/// A thread's pack of this rank's slice.
#[derive(Clone, Copy)]
pub(super) struct Share {
    /// False for the lanes beyond the slice's end, which load and store nothing.
    pub exists: bool,
    /// The index of the pack's cache line in the slice.
    pub line: u32,
    /// The index of the pack in the tile.
    pub position: u32,
}

/// Deals this rank's slice to the data threads, a pack to each. Whole warps call `visit`.
pub(super) fn for_own<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    mut visit: impl FnMut(Share),
) {
    let cx = tile.cx;
    // With many packs, recomputing what depends on the rank is cheaper than holding it.
    let rank = if K > 2 { tile.unhoist(cx.rank()) } else { cx.rank() };
    let turn = wrap(rank + cx.world_size - first_owner(tile), cx.world_size);
    let start_of = |line| (line * cx.world_size + turn) * LINE_PACKS;
    let mut first_line = cx.warp * (WARP_SIZE / LINE_PACKS);
    while start_of(first_line) < tile.len {
        let line = first_line + cx.lane / LINE_PACKS;
        let position = start_of(line) + cx.lane % LINE_PACKS;
        visit(Share { exists: position < tile.len, line, position });
        first_line += cx.args.tiling.data_threads / LINE_PACKS;
    }
}

/// The owner of the tile's first line. Each block goes on dealing where the one before it stopped.
fn first_owner<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>) -> u32 {
    tile.cx.deal(tile.cx.channel * (tile.capacity() / LINE_PACKS)).1
}

/// `rank % world_size`, for a `rank` below twice the world size.
fn wrap(rank: u32, world_size: u32) -> u32 {
    rank.min(rank.wrapping_sub(world_size))
}
