//! Which rank adds which runs of a tile, where ranks share the additions within one round.
//!
//! The runs are dealt to the ranks in turn, and each block goes on where the one before it stopped.
//! So even one row keeps every rank busy, and the owner's addend never leaves its registers.

use core::array::from_fn;

use crate::abi::Pack;
use crate::block::{Elements, Select, Tile};
use crate::hardware::{Element, Thread};

/// The rank that adds this warp's `k`th run.
pub(super) fn owner<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>, k: usize) -> u32 {
    tile.cx.deal(tile.cx.channel * tile.cx.tile_runs() + tile.run(k)).1
}

/// The whole warp: replaces this thread's pack of each run that this rank owns by `work(k, pack)`.
pub(crate) fn for_owned_runs<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    packs: [Pack; K],
    mut work: impl FnMut(usize, Pack) -> Elements,
) -> [Elements; K] {
    let (cx, mut all) = (tile.cx, packs.map(Elements::from));
    let mut k = cx.deal(cx.rank() + cx.world_size - owner(tile, 0)).1 as usize;
    while k < K {
        // Selecting among the packs keeps them in registers, which indexing would not.
        let own = (0..K).fold(all[0], |other, i| Elements::select(i == k, all[i], other));
        let result = work(k, own.pack());
        all = from_fn(|i| Elements::select(i == k, result, all[i]));
        k += cx.world_size as usize;
    }
    all
}
