//! Sending any bits through Lamport slots, the sentinel's included.
//!
//! The sentinel is sent as `SENTINEL - 1`, so a receiver cannot tell those two words apart. Where a
//! pack has either, the low bits of its words follow in a second row.

use core::array::from_fn;

use super::lamport_buffer::{Buffer, Row};
use super::reduce::Addend;
use crate::abi::Pack;
use crate::abi::kernel::MAX_LOADS;
use crate::block::Tile;
use crate::hardware::{Element, Thread, rarely};

/// Writes this thread's packs to every other rank.
pub(super) fn broadcast<T: Thread, E: Element, const K: usize>(
    buffer: &Buffer<T>,
    tile: Tile<T, E, K>,
    own: [Pack; K],
) {
    buffer.broadcast(from_fn(|k| Row::of_run(tile, k)), own.map(Pack::sendable));
    if any_is_ambiguous(own) {
        rarely();
        buffer.broadcast(from_fn(|k| row_of_low_bits(tile, k, own[k])), own.map(Pack::low_bits));
    }
}

/// The whole warp: waits for the packs of those ranks of a batch that are sources.
pub(super) fn receive<T: Thread, E: Element, const K: usize>(
    buffer: &mut Buffer<T>,
    tile: Tile<T, E, K>,
    batch: [Addend; MAX_LOADS],
    own: [Pack; K],
) -> [Pack; MAX_LOADS] {
    let (tiles, own) = (batch.map(|peer| peer.tile(tile)), batch.map(|peer| peer.stand_in(own)));
    let sources = from_fn(|i| (batch[i].rank, Row::of_run(tiles[i], batch[i].k)));
    let packs = buffer.receive(sources, own.map(Pack::sendable), true);
    if !tile.cx.thread.spread(any_is_ambiguous(packs)) {
        return packs;
    }
    rarely();
    let sources: [_; MAX_LOADS] =
        from_fn(|i| (batch[i].rank, row_of_low_bits(tiles[i], batch[i].k, packs[i])));
    let is_own = batch.map(|peer| peer.rank == tile.cx.rank());
    let low_bits =
        buffer.take(sources, from_fn(|i| if is_own[i] { own[i].low_bits() } else { Pack::ZERO }));
    // Release: completes the clears before the next call loads the turn words, as the clearing warp's
    // release does for the other rows.
    tile.cx.thread.fence_gpu();
    from_fn(|i| packs[i].with_low_bits(low_bits[i]))
}

fn any_is_ambiguous<const N: usize>(packs: [Pack; N]) -> bool {
    (0..N).fold(false, |any, i| any | packs[i].is_ambiguous())
}

/// The row for a pack's low bits, used only if the pack is ambiguous. These follow the runs' rows.
fn row_of_low_bits<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    k: usize,
    pack: Pack,
) -> Row {
    Row::of_run(tile, k).only_if(pack.is_ambiguous()).after(tile.cx.tile_runs())
}
