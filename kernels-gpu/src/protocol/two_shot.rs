//! Two hops: every rank adds one slice of the tile and broadcasts it.
//!
//! The slots are `[tile]` for the sums, then `[line of the slice][source rank][pack]` for the
//! addends. A rank's own share goes through its slots like any other, so any thread can add it.

use core::array::from_fn;

use super::link::Slot;
use super::slices::{self, LINE_PACKS, Share, slice_capacity};
use super::{Link, Strategy};
use crate::element::Element;
use crate::hardware::Thread;
use crate::pack::{PACK_BYTES, Pack};
use crate::tile::{RUN_BYTES, Tile};

/// The Lamport strategy with the fewest bytes.
pub struct TwoShot;

impl TwoShot {
    /// The number of slots that a tile with room for `capacity` packs needs.
    pub const fn slots(capacity: u32, world_size: u32) -> u32 {
        capacity + world_size * slice_capacity(capacity, world_size)
    }
}

impl Strategy for TwoShot {
    fn fetches(_: u32, world_size: u32) -> u32 {
        world_size
    }

    fn send<T: Thread, E: Element, const K: usize>(
        link: &Link<T>,
        tile: Tile<T, K>,
        own: [Pack; K],
    ) {
        let tile = if K > 2 { tile.afresh() } else { tile };
        for k in 0..K {
            let (owner, line) = slices::locate(tile, k);
            let addend = addend_slot(tile, line, tile.cx.rank(), 0);
            link.send(owner, addend.only_if(tile.holds(k)), own[k].sendable());
        }
    }

    fn receive<T: Thread, E: Element, const K: usize>(
        link: &mut Link<T>,
        tile: Tile<T, K>,
        _: [Pack; K],
    ) -> [Pack; K] {
        slices::for_own(tile, |Share { exists: used, line, position }| {
            let addend = |source, _| addend_slot(tile, line, 0, source).only_if(used);
            let [sum] = link.poll_sums::<E, 1>(addend, [Pack::ZERO]);
            let slot = Slot { used, start: position * PACK_BYTES, step: 0 };
            link.broadcast([slot], [sum.sendable()], true);
            // Only now, because every rank is waiting for the broadcast.
            link.clear_addends::<1>(addend);
        });
        let start = tile.position(0) * PACK_BYTES;
        let slots = from_fn(|k| Slot { used: tile.holds(k), start, step: k as u32 * RUN_BYTES });
        let sums = link.poll(slots, [Pack::ZERO; K]);
        link.clear(slots);
        sums
    }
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
