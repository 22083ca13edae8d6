//! Pulling within one round: a rank posts its tile on a [board](super::board), a handshake
//! announces it, and the peers read it. No fence comes between the posting and the reading, and a
//! call of one round has none at system scope.
//!
//! A pack is stored twice, to post it and to wipe it, however many ranks there are. That suits
//! inputs too long for Lamport slots and too short to fill a [pipeline](super::pull). The
//! announcement may overtake the packs: it only keeps the readers from polling across the link.

use core::array::from_fn;

use super::link::Slot;
use super::{Link, Strategy};
use crate::element::Element;
use crate::hardware::{Thread, WARP_SIZE};
use crate::pack::{PACK_BYTES, Pack};
use crate::tile::{RUN_BYTES, Tile};

/// Every rank reads and adds all of every tile.
pub struct PostedOneStage;

impl Strategy for PostedOneStage {
    const ANNOUNCEMENTS: u32 = 1;

    fn fetches(packs_per_thread: u32, world_size: u32) -> u32 {
        packs_per_thread * world_size
    }

    fn send<T: Thread, E: Element, const K: usize>(
        link: &Link<T>,
        tile: Tile<T, K>,
        own: [Pack; K],
    ) {
        for k in 0..K {
            link.post(slot(tile, k), own[k].sendable());
        }
    }

    fn receive<T: Thread, E: Element, const K: usize>(
        link: &mut Link<T>,
        tile: Tile<T, K>,
        own: [Pack; K],
    ) -> [Pack; K] {
        link.await_announcements();
        let sums = link.read_sums::<E, K>(from_fn(|k| slot(tile, k)), own.map(Pack::sendable));
        link.swap_boards(tile.capacity());
        sums
    }
}

/// The runs of a tile are dealt to the ranks. Each adds its own, posts the sums where those addends
/// would have been, and reads the other sums.
pub struct PostedTwoStage;

impl Strategy for PostedTwoStage {
    const STREAMS: bool = true;
    const ANNOUNCEMENTS: u32 = 2;

    fn fetches(packs_per_thread: u32, _: u32) -> u32 {
        packs_per_thread
    }

    fn send<T: Thread, E: Element, const K: usize>(
        link: &Link<T>,
        tile: Tile<T, K>,
        own: [Pack; K],
    ) {
        let tile = tile.afresh();
        for k in 0..K {
            link.post(slot(tile, k).only_if(owner(tile, k) != tile.cx.rank()), own[k].sendable());
        }
    }

    fn relay<T: Thread, E: Element, const K: usize>(
        link: &mut Link<T>,
        tile: Tile<T, K>,
        own: [Pack; K],
    ) -> [Pack; K] {
        let (cx, tile) = (tile.cx, tile.afresh());
        let mut packs = own.map(Pack::sendable);
        link.await_announcements();
        let mut k = cx.deal(cx.rank() + cx.world_size - owner(tile, 0)).1 as usize;
        while k < K {
            // Choosing among the packs keeps them in registers, which indexing would not.
            let addend = (0..K).fold(packs[0], |other, i| Pack::select(i == k, packs[i], other));
            let [sum] = link.read_sums::<E, 1>([slot(tile, k)], [addend]).map(Pack::sendable);
            link.post(slot(tile, k), sum);
            packs = from_fn(|i| Pack::select(i == k, sum, packs[i]));
            k += cx.world_size as usize;
        }
        packs
    }

    fn receive<T: Thread, E: Element, const K: usize>(
        link: &mut Link<T>,
        tile: Tile<T, K>,
        own: [Pack; K],
    ) -> [Pack; K] {
        let tile = tile.afresh();
        link.await_announcements();
        let sums = link.read(from_fn(|k| (owner(tile, k), slot(tile, k))), own);
        link.swap_boards(tile.capacity());
        sums
    }
}

/// The rank that adds this warp's `k`th run. A block goes on dealing where the one before stopped.
fn owner<T: Thread, const K: usize>(tile: Tile<T, K>, k: usize) -> u32 {
    let earlier_runs = tile.cx.thread.block_idx() * (tile.capacity() / WARP_SIZE);
    tile.cx.deal(earlier_runs + tile.first_run() + k as u32).1
}

fn slot<T: Thread, const K: usize>(tile: Tile<T, K>, k: usize) -> Slot {
    Slot { used: tile.holds(k), start: tile.position(0) * PACK_BYTES, step: k as u32 * RUN_BYTES }
}
