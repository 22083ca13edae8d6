//! One hop: every rank sends its whole tile to every other, and each adds them all.
//!
//! The slots are `[run][source rank][lane]`.

use core::array::from_fn;

use super::link::Slot;
use super::{Link, Strategy};
use crate::element::Element;
use crate::hardware::Thread;
use crate::pack::{PACK_BYTES, Pack};
use crate::tile::{RUN_BYTES, Tile};

/// The strategy with the least latency.
pub struct OneShot;

impl OneShot {
    /// The number of slots that a tile with room for `capacity` packs needs.
    pub const fn slots(capacity: u32, world_size: u32) -> u32 {
        world_size * capacity
    }
}

impl Strategy for OneShot {
    fn fetches(packs_per_thread: u32, world_size: u32) -> u32 {
        packs_per_thread * world_size
    }

    fn send<T: Thread, E: Element, const K: usize>(
        link: &Link<T>,
        tile: Tile<T, K>,
        own: [Pack; K],
    ) {
        let slots = from_fn(|k| {
            let slot = slot(tile, 0, k);
            Slot { start: slot.start + tile.cx.rank() * RUN_BYTES, ..slot }
        });
        link.broadcast(slots, own.map(Pack::sendable), false);
    }

    fn receive<T: Thread, E: Element, const K: usize>(
        link: &mut Link<T>,
        tile: Tile<T, K>,
        own: [Pack; K],
    ) -> [Pack; K] {
        // A multicast also comes back to its sender, and could land after an unpolled clear.
        let unpolled = if link.is_multicast() { u32::MAX } else { tile.cx.rank() };
        let slot_of = |source, k| slot(tile, source, k).only_if(source != unpolled);
        let sums = link.poll_sums::<E, K>(slot_of, own.map(Pack::sendable));
        link.clear_addends::<K>(slot_of);
        sums
    }
}

fn slot<T: Thread, const K: usize>(tile: Tile<T, K>, source: u32, k: usize) -> Slot {
    let world_size = tile.cx.world_size;
    Slot {
        used: tile.holds(k),
        start: tile.first_run() * world_size * RUN_BYTES + tile.cx.lane() * PACK_BYTES,
        step: (k as u32 * world_size + source) * RUN_BYTES,
    }
}
