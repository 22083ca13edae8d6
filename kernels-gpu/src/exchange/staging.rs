//! Posting: a rank stores its packs in its own staging buffer, and its peers read them there.
//!
//! A pack is stored twice, to post it and to clear it, however many ranks there are. An empty slot
//! holds the sentinel, so a reader that comes too early can tell: accesses are relaxed, and no
//! fence is needed. The announcement only keeps the readers from polling across the link.
//!
//! Peers may read a buffer until they send their next header, which can be in a later call. So the
//! next round that posts fills the channel's other buffer and clears this one, and the handshake
//! after that publishes the clearing.

use core::array::from_fn;

use super::owners::owner;
use super::reduce::{Addend, Addends};
use crate::abi::workspace::RUN_BYTES;
use crate::abi::{PACK_BYTES, Pack};
use crate::block::{Elements, Tile};
use crate::hardware::{Element, Target, Thread};
use crate::sync::{Channel, Warp};

/// A warp's use of the staging buffers for one tile.
pub(crate) struct Staging<'a, W: Warp, E, const K: usize> {
    warp: &'a mut W,
    tile: Tile<W::Thread, E, K>,
}

impl<'a, W: Warp, E: Element, const K: usize> Staging<'a, W, E, K> {
    /// Starts the tile's round.
    pub(crate) fn begin_round(warp: &'a mut W, tile: Tile<W::Thread, E, K>) -> Self {
        warp.begin_round(tile.round);
        if tile.round != 0 {
            warp.publish();
        }
        Self { warp, tile }
    }

    /// Posts this thread's packs.
    pub(crate) fn post(&mut self, own: [Pack; K]) {
        for k in 0..K {
            self.post_if(true, k, own[k]);
        }
    }

    /// Posts this thread's packs of the runs that other ranks own.
    pub(crate) fn post_for_owners(&mut self, own: [Pack; K]) {
        for k in 0..K {
            self.post_if(owner(self.tile, k) != self.tile.cx.rank(), k, own[k]);
        }
    }

    /// For a run that this rank owns: posts its sum, where its addend would have been.
    pub(crate) fn post_sum(&mut self, k: usize, sum: Elements) {
        self.post_if(true, k, sum.pack());
    }

    /// Tells the peers that the block has posted, and waits until they have said the same. The
    /// handshake also checks that they are in the same call.
    pub(crate) fn announce(&mut self) {
        self.warp.barrier();
        self.warp.handshake();
        self.warp.barrier();
    }

    /// Reads every other rank's packs, and adds them and `own` in rank order.
    pub(crate) fn sum_of_all(&mut self, own: [Pack; K]) -> [Elements; K] {
        self.sum(from_fn(|k| k), own)
    }

    /// Like [`Self::sum_of_all`], for one run that this rank owns.
    pub(crate) fn sum_of_run(&mut self, k: usize, own: Pack) -> Elements {
        self.sum([k], [own])[0]
    }

    /// Reads the sums of the runs that other ranks own. `sums` holds those of this rank's runs.
    pub(crate) fn gather_sums(&mut self, sums: [Elements; K]) -> [Elements; K] {
        let (tile, own) = (self.tile, sums.map(|sum| sum.pack().sendable()));
        let sources = from_fn(|k| (true, owner(tile, k), k));
        self.warp.carry(sums, |channel| read(channel, tile, sources, own).map(Elements::from))
    }

    /// Returns `sums` if every peer was in the same call and all their packs arrived, and else NaN.
    pub(crate) fn end_round(self, sums: [Elements; K]) -> [Elements; K] {
        self.warp.carry((), clear_other_buffer);
        let epoch = &mut self.warp.channel().epoch;
        epoch.staging_buffer ^= 1;
        epoch.stale_runs = self.tile.cx.tile_runs();
        self.warp.verdict(sums)
    }

    fn post_if(&mut self, posts: bool, k: usize, pack: Pack) {
        let tile = self.tile;
        self.warp.carry((), |channel| {
            let to = slot(channel, tile, posts, tile.cx.rank(), k);
            // SAFETY: the slot lies in this rank's buffer. Relaxed: every word is its own flag.
            unsafe { caching(channel).store_relaxed_sys(to, pack.sendable()) };
        });
    }

    fn sum<const N: usize>(&mut self, runs: [usize; N], own: [Pack; N]) -> [Elements; N] {
        let (tile, own) = (self.tile, own.map(Pack::sendable));
        self.warp.carry([Elements::ZERO; N], |channel| {
            Addends::with_few_registers(tile.cx).reduce::<E>(|batch| {
                let sources = batch.map(|Addend { rank, k, exists }| (exists, rank, runs[k]));
                read(channel, tile, sources, batch.map(|addend| addend.stand_in(own)))
            })
        })
    }
}

/// The whole warp: for each `(is_read, rank, k)`, waits for that rank's pack. `own`, which must be
/// sendable, fills in for this rank and where nothing is read.
fn read<T: Thread, E: Element, const K: usize, const N: usize>(
    channel: &mut Channel<T>,
    tile: Tile<T, E, K>,
    sources: [(bool, u32, usize); N],
    own: [Pack; N],
) -> [Pack; N] {
    let slots = sources
        .map(|(is_read, rank, k)| slot(channel, tile, is_read & (rank != tile.cx.rank()), rank, k));
    // SAFETY: the slots lie in the ranks' buffers.
    unsafe { channel.poll(caching(channel), slots, own) }
}

/// This thread's `k`th slot in the current buffer of `rank`.
fn slot<T: Thread, E: Element, const K: usize>(
    channel: &Channel<T>,
    tile: Tile<T, E, K>,
    is_used: bool,
    rank: u32,
    k: usize,
) -> Target {
    let cx = tile.cx;
    let buffer = cx.args.group.layout.staging_buffer(cx.channel, channel.epoch.staging_buffer);
    // `opaque` keeps one address in registers, instead of one for each rank and run.
    let first = cx.thread.opaque(cx.remote(0, buffer + tile.position(0) * PACK_BYTES));
    let address = first + cx.distance_to(rank) + u64::from(k as u32 * RUN_BYTES);
    channel.target(is_used & tile.holds(k), address)
}

/// The data warps: clears the buffer posted last, which the peers have left once they announce.
fn clear_other_buffer<T: Thread>(channel: &mut Channel<T>) {
    let (cx, epoch) = (channel.cx, channel.epoch);
    let buffer = cx.args.group.layout.staging_buffer(cx.channel, epoch.staging_buffer ^ 1);
    let mut run = cx.warp;
    while run < epoch.stale_runs {
        let to = channel.target(true, cx.local(buffer + run * RUN_BYTES + cx.lane * PACK_BYTES));
        // SAFETY: the slot lies in this rank's buffer. Relaxed: the next handshake publishes it.
        unsafe { caching(channel).store_relaxed_sys(to, Pack::EMPTY) };
        run += cx.data_warps();
    }
}

fn caching<T: Thread>(channel: &Channel<T>) -> T {
    channel.cx.thread.keeping_in_cache(channel.cx.is_cached())
}
