//! [Posting](super::posting) without a fence.
//!
//! A pack is stored twice, to post it and to clear it, however many ranks there are. An empty slot
//! holds the sentinel, so a reader that comes too early can tell: accesses are relaxed, and no
//! fence is needed. The announcement only keeps the readers from polling across the link.
//!
//! Peers may read a buffer until they send their next header, which can be in a later call. So the
//! next round that posts fills the channel's other buffer and clears this one, and the handshake
//! after that publishes the clearing.

use super::posting::{Buffers, Posting, Slot};
use crate::abi::workspace::RUN_BYTES;
use crate::abi::{PACK_BYTES, Pack};
use crate::block::{Elements, Tile};
use crate::hardware::{Element, Thread};
use crate::sync::{Channel, Warp};

/// A warp's use of the staging buffers for one tile.
pub(crate) type Staging<'a, W, E, const K: usize> = Posting<'a, StagingBuffers, W, E, K>;

impl<'a, W: Warp, E: Element, const K: usize> Staging<'a, W, E, K> {
    /// Starts the tile's round.
    pub(crate) fn begin_round(warp: &'a mut W, tile: Tile<W::Thread, E, K>) -> Self {
        warp.begin_round(tile.round);
        if tile.round != 0 {
            warp.publish();
        }
        Self::new(warp)
    }

    /// Tells the peers that the block has posted, and waits until they have said the same. The
    /// handshake also checks that they are in the same call.
    pub(crate) fn announce(&mut self) {
        self.warp.barrier();
        self.warp.handshake();
        self.warp.barrier();
    }

    /// Returns `sums` if every peer was in the same call and all their packs arrived, and else NaN.
    pub(crate) fn end_round(self, sums: [Elements; K]) -> [Elements; K] {
        self.warp.carry((), clear_other_buffer);
        let Channel { cx, epoch, .. } = self.warp.channel();
        epoch.staging_buffer ^= 1;
        epoch.stale_runs = cx.tile_runs();
        self.warp.verdict(sums)
    }
}

pub(crate) struct StagingBuffers;

impl Buffers for StagingBuffers {
    fn store<T: Thread, E: Element, const K: usize>(
        channel: &Channel<T>,
        tile: Tile<T, E, K>,
        slot: Slot,
        pack: Pack,
    ) {
        let to = slot.target(channel, tile, current_buffer(channel));
        // SAFETY: the slot lies in this rank's buffer. Relaxed: every word is its own flag.
        unsafe { caching(channel).store_relaxed_sys(to, pack.sendable()) };
    }

    fn load<T: Thread, E: Element, const K: usize, const N: usize>(
        channel: &mut Channel<T>,
        tile: Tile<T, E, K>,
        slots: [Slot; N],
        own: [Pack; N],
    ) -> [Pack; N] {
        let slots = slots.map(|slot| slot.target(channel, tile, current_buffer(channel)));
        // SAFETY: the slots lie in the ranks' buffers.
        unsafe { channel.poll(caching(channel), slots, own.map(Pack::sendable)) }
    }
}

fn current_buffer<T: Thread>(&Channel { cx, epoch, .. }: &Channel<T>) -> u32 {
    cx.args.group.layout.staging_buffer(cx.channel, epoch.staging_buffer)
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
