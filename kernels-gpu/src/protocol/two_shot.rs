//! Two hops: every rank adds one slice of the tile and broadcasts it.
//!
//! The tile is dealt to the ranks a cache line at a time. The slots are `[tile]` for the sums, then
//! `[line of the slice][source rank][pack]` for the addends. A rank's own share goes through its
//! slots like any other, so any thread can do the adding.

use core::array::from_fn;

use super::link::Slot;
use super::{Link, Strategy};
use crate::element::Element;
use crate::hardware::Thread;
use crate::pack::{PACK_BYTES, Pack};
use crate::tile::{RUN_BYTES, Tile};

const LINE_PACKS: u32 = 8;

/// The strategy with the fewest bytes.
pub struct TwoShot;

impl Strategy for TwoShot {
    fn slots(capacity: u32, world_size: u32) -> u32 {
        capacity + capacity.next_multiple_of(world_size * LINE_PACKS)
    }

    fn polls(_: u32, world_size: u32) -> u32 {
        world_size
    }

    fn send<T: Thread, const K: usize>(link: &Link<T>, tile: Tile<T, K>, own: [Pack; K]) {
        let cx = tile.cx;
        for k in 0..K {
            let (line, turn) = cx.deal(tile.position(k) / LINE_PACKS);
            let owner = wrap(first_owner(tile) + turn, cx.world_size);
            let addend = addend_slot(tile, line, cx.rank(), 0);
            link.send(owner, Slot { used: tile.holds(k), ..addend }, own[k]);
        }
    }

    fn receive<T: Thread, E: Element, const K: usize>(
        link: &mut Link<T>,
        tile: Tile<T, K>,
        _: [Pack; K],
    ) -> [Pack; K] {
        reduce_own_slice::<T, E, K>(link, tile);
        let start = tile.position(0) * PACK_BYTES;
        let sums = from_fn(|k| Slot { used: tile.holds(k), start, step: k as u32 * RUN_BYTES });
        link.take(sums, [Pack::ZERO; K])
    }
}

/// Adds the packs that this rank owns, a pack to each thread, and broadcasts the sums.
fn reduce_own_slice<T: Thread, E: Element, const K: usize>(link: &mut Link<T>, tile: Tile<T, K>) {
    let cx = tile.cx;
    let first_line = wrap(cx.rank() + cx.world_size - first_owner(tile), cx.world_size);
    let mut line = cx.thread.thread_idx() / LINE_PACKS;
    loop {
        let position = (first_line + line * cx.world_size) * LINE_PACKS + cx.lane() % LINE_PACKS;
        if position >= tile.len {
            return;
        }
        let [sum] =
            link.reduce::<E, 1>(|source, _| addend_slot(tile, line, 0, source), [Pack::ZERO]);
        let slot = Slot { used: true, start: position * PACK_BYTES, step: 0 };
        link.broadcast([slot], [sum.sendable()], true);
        line += cx.args.tiling.data_threads / LINE_PACKS;
    }
}

/// The owner of the tile's first line. Each block goes on dealing where the one before it stopped.
fn first_owner<T: Thread, const K: usize>(tile: Tile<T, K>) -> u32 {
    tile.cx.deal(tile.cx.thread.block_idx() * (tile.capacity() / LINE_PACKS)).1
}

/// The remainder of a number below twice the world size.
fn wrap(rank: u32, world_size: u32) -> u32 {
    rank.min(rank.wrapping_sub(world_size))
}

/// This lane's slot in a line of the slice, for the source rank `varying + constant`.
fn addend_slot<T: Thread, const K: usize>(
    tile: Tile<T, K>,
    line: u32,
    varying: u32,
    constant: u32,
) -> Slot {
    let line = line * tile.cx.world_size + varying;
    let start = (tile.capacity() + line * LINE_PACKS + tile.cx.lane() % LINE_PACKS) * PACK_BYTES;
    Slot { used: true, start, step: constant * LINE_PACKS * PACK_BYTES }
}
