//! [Posting](super::posting) behind a fence: a rank writes its packs once, raises a flag, and its
//! peers read them once.
//!
//! No pack is polled or cleared, which suits host memory, and no bit pattern is reserved, which
//! suits data that is only moved. The flag is the handshake's header, which follows a fence and is
//! read with acquire, so the packs' own accesses can be relaxed.
//!
//! What is posted before handshake `n` lies in the channel's buffer `n % 2`, and is read before the
//! reader's handshake `n + 1`. So the next tile can be posted while one is read, which keeps both
//! directions of the link busy.

use core::array::from_fn;

use super::posting::{Buffers, Posting, Slot};
use super::reduce::{Addend, Addends};
use super::wire::{Format, Run};
use crate::abi::kernel::MAX_LOADS;
use crate::abi::needs::{MAX_DATA_THREADS, MAX_TILE_PACKS};
use crate::abi::workspace::{self, FLAGGED_BYTES, RUN_BYTES};
use crate::abi::{PACK_BYTES, Pack, WARP_SIZE};
use crate::block::{Elements, Select, Tile, queued};
use crate::hardware::{Element, Target, Thread};
use crate::sync::{Channel, Warp};

/// A warp's use of the channel's two flagged buffers.
pub(crate) type Flagged<'a, W, E, const K: usize> = Posting<'a, FlaggedBuffers, W, E, K>;

impl<T: Thread, W: Warp<Thread = T>, E: Element, const K: usize> Flagged<'_, W, E, K> {
    /// Gives `work` the tile to post, which is empty in the last round, and the previous tile.
    pub(crate) fn for_each_round(
        &mut self,
        mut work: impl FnMut(&mut Self, Tile<T, E, K>, Option<Tile<T, E, K>>),
    ) {
        let (cx, mut round) = (self.warp.cx(), 0_u32);
        loop {
            let previous = Some(Tile::new(cx, round.wrapping_sub(1))).filter(|_| round != 0);
            work(self, Tile::new_or_empty(cx, round), previous);
            if !cx.has_tile(round) {
                return;
            }
            round += 1;
        }
    }

    pub(crate) fn begin_round(&mut self, tile: Tile<T, E, K>) {
        self.warp.begin_round(tile.round);
    }

    /// Starts the round, and posts the rows of a band that other ranks own. Then adds up this
    /// rank's row, and returns its tile and its sum. The tile is empty if the band has no such row.
    ///
    /// Unlike a plain scatter it loads in one place, since a prologue with experts is too long to repeat.
    pub(crate) fn reduce_scatter(
        &mut self,
        band: Tile<T, E, K>,
        load: impl Fn(Tile<T, E, K>) -> [Pack; K],
    ) -> (Tile<T, E, K>, [Elements; K]) {
        self.warp.begin_round(band.round);
        // This rank's row is loaded last, so that no registers hold it while others are posted.
        let mut packs = [Pack::ZERO; K];
        band.owned_of_band(0).next_of_band().for_each_of_band(|tile| {
            packs = load(tile);
            self.post(tile.unless_owned(), packs);
        });
        self.announce();

        let share = band.owned_of_band(0);
        (share, self.sum_by_runs(share, packs))
    }

    /// Posts a pack for each row of the band, one to a lane. All warps pass the same.
    pub(crate) fn post_summaries(&mut self, tile: Tile<T, E, K>, own: Pack) {
        self.warp.carry((), |channel| {
            let to = Buffer::Next.summary(channel, tile.cx.rank()).only_if(tile.cx.warp == 0);
            // SAFETY: a slot of this rank's buffer. Relaxed: the fence in `announce` releases it.
            unsafe { channel.cx.uncached().store_relaxed_sys(to, own) };
        });
    }

    /// Raises this rank's flag for all that the block has posted, and waits for the peers' flags.
    /// The handshake also checks that they are in the same call.
    pub(crate) fn announce(&mut self) {
        self.exchange_flags();
        self.warp.carry((), |channel| channel.epoch.count_handshake());
        self.warp.barrier();
        // In host memory this load takes a microsecond, which the reads of the packs then hide.
        self.warp.look_at_alarm();
    }

    /// Runs `read` on what was announced last. If `is_early`, the control warp announces the next tile
    /// meanwhile, and the barrier that must follow ends that announcement.
    pub(crate) fn announcing_if<R>(
        &mut self,
        is_early: bool,
        read: impl FnOnce(&mut Self) -> R,
    ) -> R {
        if is_early {
            self.exchange_flags();
            self.warp.look_at_alarm();
        }
        let result = read(self);
        if is_early {
            self.warp.carry((), |channel| channel.epoch.count_handshake());
        }
        result
    }

    fn exchange_flags(&mut self) {
        self.warp.quick_barrier();
        self.warp.publish();
        self.warp.handshake();
    }

    /// Like [`Self::sum_of_all`], but a run at a time: with few registers that takes fewer trips.
    pub(crate) fn sum_by_runs(&mut self, tile: Tile<T, E, K>, own: [Pack; K]) -> [Elements; K] {
        let is_tight = tile.cx.compresses() || tile.cx.is_before_hopper();
        let lacks_registers =
            tile.cx.kernel.has_any_type || (is_tight && tile.cx.kernel.has_operation);
        if K as u32 * tile.cx.world_size <= MAX_LOADS as u32 && !lacks_registers {
            return self.sum_of_all(tile, own);
        }
        // Unrolled, the loop would start all the loads at once and spill.
        let mut queue = own.map(Elements::from);
        for k in 0..tile.cx.rolled(K) {
            let sum = self.sum_of_run(tile, k, queue[0].pack());
            queue = queued(queue, sum);
        }
        queue
    }

    /// Gives `take` the result of each row of a band, or the sentinel after a fault. `own` is the
    /// result of this rank's row.
    pub(crate) fn read_results(
        &mut self,
        band: Tile<T, E, K>,
        own: [Pack; K],
        take: impl Fn(Tile<T, E, K>, [Pack; K]),
    ) {
        self.warp.carry((), |channel| {
            // This rank's row goes first: that frees its registers, and staggers the ranks' reads.
            let mut stand_in = own.map(|pack| Pack::select(channel.is_broken(), Pack::EMPTY, pack));
            band.owned_of_band(0).for_each_of_band(|tile| {
                take(tile, read_tile(channel, tile, tile.owner, stand_in));
                stand_in = [Pack::EMPTY; K];
            });
        });
        // The turn must not pass to the next call while a warp is still reading.
        self.warp.barrier();
    }

    /// Gives `take` the packs of every source but this rank, before the verdict has confirmed them.
    pub(crate) fn read_other_sources(
        &mut self,
        tile: Tile<T, E, K>,
        take: impl Fn(Tile<T, E, K>, [Pack; K]),
    ) {
        self.warp.carry((), |channel| {
            for source in tile.cx.other_sources() {
                take(tile.of_source(source), read_tile(channel, tile, source, [Pack::EMPTY; K]));
            }
        });
    }

    /// Reads every other rank's summary in this lane, and combines them and `own` in rank order.
    pub(crate) fn fold_summaries(
        &mut self,
        tile: Tile<T, E, K>,
        own: Pack,
        mut all: Pack,
        combine: impl Fn(Pack, Pack) -> Pack,
    ) -> Pack {
        self.warp.carry((), |channel| {
            let cx = tile.cx;
            Addends::<_, 1>::new(cx).for_each(|batch| {
                let packs = batch.map(|Addend { rank, exists, .. }| {
                    let from = Buffer::Previous
                        .summary(channel, rank)
                        .only_if(exists & (rank != cx.rank()));
                    // SAFETY: a slot of that rank's buffer. Relaxed: `announce` has acquired it.
                    unsafe { cx.uncached().load_relaxed_sys(from, own) }
                });
                for i in 0..MAX_LOADS {
                    all = if batch[i].exists { combine(all, packs[i]) } else { all };
                }
            });
        });
        all
    }

    /// Returns `sums` if every peer has been in the same call so far, and else NaN.
    pub(crate) fn verdict<S: Select>(&mut self, sums: [S; K]) -> [S; K] {
        self.warp.verdict(sums)
    }
}

/// Tiles that fill at most half a buffer take turns in the four halves. Such a tile can be announced
/// while the one before it is still being read, since its sender then overwrites neither.
impl<T: Thread, E: Element, const K: usize> Tile<T, E, K> {
    const FITS_HALF: bool = 2 * K as u32 * MAX_DATA_THREADS <= MAX_TILE_PACKS;

    /// The tile in its round's half of a buffer.
    pub(crate) fn in_turns(mut self) -> Self {
        self.half = if Self::FITS_HALF { self.round / 2 % 2 } else { 0 };
        self
    }

    /// False for a block's last tile, since the next call may write anywhere in the other buffer.
    pub(crate) fn may_be_announced_early(self) -> bool {
        Self::FITS_HALF && self.cx.has_tile(self.round + 1)
    }
}

pub(crate) struct FlaggedBuffers;

impl Buffers for FlaggedBuffers {
    fn store<T: Thread, E: Element, const K: usize>(
        channel: &Channel<T>,
        tile: Tile<T, E, K>,
        slot: Slot,
        pack: Pack,
    ) {
        if let Some(format) = Format::of::<T, E>(tile.cx, slot.holds_sum) {
            let [run] = Buffer::Next.runs(channel, tile, [slot]);
            return format.store::<T, E>(run, pack);
        }
        let to = Buffer::Next.target(channel, tile, slot);
        // SAFETY: a slot of this rank's buffer. Relaxed: the fence in `announce` releases it.
        unsafe { channel.cx.uncached().store_relaxed_sys(to, pack) };
    }

    fn load<T: Thread, E: Element, const K: usize, const N: usize>(
        channel: &mut Channel<T>,
        tile: Tile<T, E, K>,
        slots: [Slot; N],
        own: [Pack; N],
    ) -> [Pack; N] {
        if let Some(format) = Format::of::<T, E>(tile.cx, slots[0].holds_sum) {
            return format.load::<T, E, N>(Buffer::Previous.runs(channel, tile, slots), own);
        }
        let from = |i: usize| Buffer::Previous.target(channel, tile, slots[i]);
        // SAFETY: slots of the ranks' buffers. Relaxed: `announce` has acquired them.
        from_fn(|i| unsafe { channel.cx.uncached().load_relaxed_sys(from(i), own[i]) })
    }
}

/// This thread's packs of the tile that `rank` has announced, or `own` if that is this rank.
fn read_tile<T: Thread, E: Element, const K: usize>(
    channel: &mut Channel<T>,
    tile: Tile<T, E, K>,
    rank: u32,
    own: [Pack; K],
) -> [Pack; K] {
    FlaggedBuffers::load(channel, tile, from_fn(|k| Slot::of_peer(tile, true, rank, k)), own)
}

#[derive(Clone, Copy)]
enum Buffer {
    /// The buffer that the next handshake announces.
    Next,
    /// The buffer that the last handshake announced.
    Previous,
}

impl Buffer {
    fn target<T: Thread, E: Element, const K: usize>(
        self,
        channel: &Channel<T>,
        tile: Tile<T, E, K>,
        slot: Slot,
    ) -> Target {
        slot.target(channel, tile, self.offset(channel) + offset_in_buffer(tile))
    }

    /// The whole warp: the runs that the slots lie in.
    fn runs<T: Thread, E: Element, const K: usize, const N: usize>(
        self,
        channel: &Channel<T>,
        tile: Tile<T, E, K>,
        slots: [Slot; N],
    ) -> [Run<T>; N] {
        // Lanes depend on one another's words, so if one has seen a fault, none may access the run.
        let is_whole = tile.cx.thread.ballot(channel.is_broken()) == 0;
        let (cx, buffer) = (tile.cx, self.offset(channel) + offset_in_buffer(tile));
        let spare = workspace::spare(
            cx.world_size,
            cx.channel,
            self.index(channel),
            offset_in_buffer(tile),
        );
        slots.map(|slot| Run {
            cx,
            rank: slot.rank,
            start: buffer + tile.run(slot.k) * RUN_BYTES,
            spare: spare + tile.run(slot.k) * 4,
            is_used: is_whole & slot.is_used & (tile.run(slot.k) * WARP_SIZE < tile.len),
            has_pack: tile.holds(slot.k),
        })
    }

    /// The slot of this lane's summary in this buffer of `rank`.
    fn summary<T: Thread>(self, channel: &Channel<T>, rank: u32) -> Target {
        let (cx, offset) = (channel.cx, self.offset(channel));
        channel.target(cx.lane < cx.band_rows(), cx.remote(rank, offset + cx.lane * PACK_BYTES))
    }

    fn offset<T: Thread>(self, channel: &Channel<T>) -> u32 {
        channel.cx.args.group.layout.flagged_buffer(channel.cx.channel, self.index(channel))
    }

    fn index<T: Thread>(self, channel: &Channel<T>) -> u32 {
        (channel.epoch.handshakes % 2) ^ self as u32
    }
}

/// A band's tiles lie end to end.
fn offset_in_buffer<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>) -> u32 {
    tile.half * FLAGGED_BYTES / 2 + tile.slot * tile.capacity() * PACK_BYTES
}
