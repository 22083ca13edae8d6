//! Posting: a rank stores its packs in its own buffer, announces them, and its peers read them there.
//!
//! These are the steps that [staging](super::staging) and [flagged](super::flagged) buffers share.

use core::array::from_fn;
use core::marker::PhantomData;

use super::owners::owner;
use super::reduce::{Addend, Addends};
use crate::abi::workspace::RUN_BYTES;
use crate::abi::{PACK_BYTES, Pack};
use crate::block::{Elements, Tile};
use crate::hardware::{Element, Target, Thread};
use crate::sync::{Channel, Warp};

/// One of this thread's slots in some rank's buffer.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    /// False for a slot that is not accessed.
    pub is_used: bool,
    pub rank: u32,
    /// The slot is that of the thread's `k`th pack.
    pub k: usize,
    /// False if it holds an addend, or data that is only moved.
    pub holds_sum: bool,
}

impl Slot {
    /// The slot's address, if the tile starts at offset `buffer` of each workspace.
    pub(super) fn target<T: Thread, E: Element, const K: usize>(
        self,
        channel: &Channel<T>,
        tile: Tile<T, E, K>,
        buffer: u32,
    ) -> Target {
        let (Self { is_used, rank, k, .. }, cx) = (self, tile.cx);
        // `opaque` keeps one address in registers, instead of one for each rank and run.
        let first = cx.thread.opaque(cx.remote(0, buffer + tile.position(0) * PACK_BYTES));
        let address = first + cx.distance_to(rank) + u64::from(k as u32 * RUN_BYTES);
        channel.target(is_used & tile.holds(k), address)
    }

    fn own<T: Thread, E, const K: usize>(tile: Tile<T, E, K>, is_used: bool, k: usize) -> Self {
        Self { is_used, rank: tile.cx.rank(), k, holds_sum: false }
    }

    fn for_sum(self) -> Self {
        Self { holds_sum: true, ..self }
    }

    /// The slot of `rank`, used only if `is_used` and that rank is a peer.
    pub(super) fn of_peer<T: Thread, E, const K: usize>(
        tile: Tile<T, E, K>,
        is_used: bool,
        rank: u32,
        k: usize,
    ) -> Self {
        Self { is_used: is_used & (rank != tile.cx.rank()), rank, k, holds_sum: false }
    }
}

/// A kind of buffer: where its slots lie, and how a pack is encoded in one.
pub(crate) trait Buffers {
    /// Stores a pack for the next announcement.
    fn store<T: Thread, E: Element, const K: usize>(
        channel: &Channel<T>,
        tile: Tile<T, E, K>,
        slot: Slot,
        pack: Pack,
    );

    /// The whole warp: loads announced packs. `own` fills in for the slots that are not used.
    fn load<T: Thread, E: Element, const K: usize, const N: usize>(
        channel: &mut Channel<T>,
        tile: Tile<T, E, K>,
        slots: [Slot; N],
        own: [Pack; N],
    ) -> [Pack; N];
}

/// A warp's use of the channel's buffers of kind `B`.
pub(crate) struct Posting<'a, B, W, E, const K: usize> {
    pub(super) warp: &'a mut W,
    kind: PhantomData<(B, E)>,
}

impl<'a, B, T, W, E, const K: usize> Posting<'a, B, W, E, K>
where
    B: Buffers,
    T: Thread,
    W: Warp<Thread = T>,
    E: Element,
{
    pub(crate) fn new(warp: &'a mut W) -> Self {
        Self { warp, kind: PhantomData }
    }

    /// Posts this thread's packs.
    pub(crate) fn post(&mut self, tile: Tile<T, E, K>, own: [Pack; K]) {
        for k in 0..K {
            self.store(tile, Slot::own(tile, true, k), own[k]);
        }
    }

    /// Posts this thread's packs of the runs that other ranks own.
    pub(crate) fn post_for_owners(&mut self, tile: Tile<T, E, K>, own: [Pack; K]) {
        for k in 0..K {
            self.store(tile, Slot::own(tile, owner(tile, k) != tile.cx.rank(), k), own[k]);
        }
    }

    /// Posts the sum of a run that this rank owns, in the slots that its addend has left free.
    pub(crate) fn post_sum(&mut self, tile: Tile<T, E, K>, k: usize, sum: Elements) {
        tile.for_halves(sum, |tile, pack| {
            self.store(tile, Slot::own(tile, true, k).for_sum(), pack)
        });
    }

    /// Reads every other rank's announced packs, and adds them and `own` in rank order.
    pub(crate) fn sum_of_all(&mut self, tile: Tile<T, E, K>, own: [Pack; K]) -> [Elements; K] {
        self.sum(tile, from_fn(|k| k), own)
    }

    /// Like [`Self::sum_of_all`], for one run that this rank owns.
    pub(crate) fn sum_of_run(&mut self, tile: Tile<T, E, K>, k: usize, own: Pack) -> Elements {
        self.sum(tile, [k], [own])[0]
    }

    /// Reads the sums of the runs that other ranks own. `sums` holds those of this rank's runs.
    pub(crate) fn gather_sums(
        &mut self,
        tile: Tile<T, E, K>,
        sums: [Elements; K],
    ) -> [Elements; K] {
        self.warp.carry(sums, |channel| {
            tile.map_halves(sums, |tile, own| {
                B::load(
                    channel,
                    tile,
                    from_fn(|k| Slot::of_peer(tile, true, owner(tile, k), k).for_sum()),
                    own,
                )
            })
        })
    }

    fn store(&mut self, tile: Tile<T, E, K>, slot: Slot, pack: Pack) {
        self.warp.carry((), |channel| B::store(channel, tile, slot, pack));
    }

    fn sum<const N: usize>(
        &mut self,
        tile: Tile<T, E, K>,
        runs: [usize; N],
        own: [Pack; N],
    ) -> [Elements; N] {
        self.warp.carry([Elements::ZERO; N], |channel| {
            Addends::for_posting(tile.cx).reduce::<E>(|batch| {
                let slot = |Addend { rank, k, exists }| Slot::of_peer(tile, exists, rank, runs[k]);
                B::load(channel, tile, batch.map(slot), batch.map(|addend| addend.stand_in(own)))
            })
        })
    }
}
