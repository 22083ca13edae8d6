//! Pushing: a rank stores its packs in the receivers' [Lamport buffers](super::lamport_buffer).

use core::array::from_fn;

use super::exact;
use super::lamport_buffer::{self, Buffer, Row};
use super::owners::owner;
use super::reduce::Addends;
use crate::abi::Pack;
use crate::abi::kernel::MAX_LOADS;
use crate::abi::needs::Adder;
use crate::block::{Context, Elements, Tile};
use crate::hardware::{Element, Thread};
use crate::sync::Warp;

/// A warp's use of the Lamport slots for one tile.
pub(crate) struct Slots<'a, W: Warp, E, const K: usize> {
    warp: &'a mut W,
    tile: Tile<W::Thread, E, K>,
}

impl<'a, W: Warp, E: Element, const K: usize> Slots<'a, W, E, K> {
    /// Starts the tile's round, and the check that every peer is in the same call.
    pub(crate) fn begin_round(warp: &'a mut W, tile: Tile<W::Thread, E, K>) -> Self {
        if tile.cx.is_one_round() {
            warp.carry((), |_| precompute(tile));
        }
        warp.begin_round(tile.round);
        Self::new(warp, tile)
    }

    /// Starts the check that every peer is in the same call, in a round that has begun.
    pub(crate) fn new(warp: &'a mut W, tile: Tile<W::Thread, E, K>) -> Self {
        if tile.round != 0 {
            warp.publish();
        }
        warp.handshake();
        Self { warp, tile: if K > 1 && !tile.cx.is_one_round() { tile.unhoisted() } else { tile } }
    }

    /// Sends this thread's packs to every other rank.
    pub(crate) fn send_to_all(&mut self, own: [Pack; K]) {
        let rows = from_fn(|k| Row::of_run(self.tile, k));
        self.on_buffer((), |buffer| buffer.broadcast(rows, own.map(Pack::sendable)));
    }

    /// Waits for every other rank's [`Self::send_to_all`], and adds them and `own` in rank order.
    pub(crate) fn sum_of_all(&mut self, own: [Pack; K]) -> [Elements; K] {
        let (addends, rows) = (Addends::new(self.tile.cx), from_fn(|k| Row::of_run(self.tile, k)));
        self.on_buffer([Elements::ZERO; K], |buffer| {
            buffer.sum::<E, K>(addends, rows, own.map(Pack::sendable), true)
        })
    }

    /// Sends each of this thread's packs to the rank that owns its run.
    pub(crate) fn send_to_owners(&mut self, own: [Pack; K]) {
        let tile = self.tile;
        self.on_buffer((), |buffer| {
            for k in 0..K {
                buffer.send(owner(tile, k), row_of_group(tile, k, ADDENDS), own[k].sendable());
            }
        });
    }

    /// For a run that this rank owns: waits for the others' packs, and adds them and `own` in rank
    /// order.
    pub(crate) fn sum_of_run(&mut self, k: usize, own: Pack) -> Elements {
        let (cx, row) = (self.tile.cx, row_of_group(self.tile, k, ADDENDS));
        let is_tight = K > 2 || cx.lacks_registers();
        let addends = if is_tight { Addends::with_few_registers(cx) } else { Addends::new(cx) };
        self.on_buffer(Elements::ZERO, |buffer| {
            buffer.sum::<E, 1>(addends, [row], [own.sendable()], false)[0]
        })
    }

    /// For a run that this rank owns: sends its sum to every other rank.
    pub(crate) fn send_sum_to_all(&mut self, k: usize, sum: Elements) {
        self.tile.for_halves(sum, |tile, pack| {
            let row = row_of_group(tile, k, SUMS);
            self.on_buffer((), |buffer| buffer.broadcast([row], [pack.sendable()]));
        });
    }

    /// Waits for the sums of the runs that other ranks own. `sums` holds those of this rank's runs.
    pub(crate) fn gather_sums(&mut self, sums: [Elements; K]) -> [Elements; K] {
        self.tile.map_halves(sums, |tile, own| {
            let sources = from_fn(|k| (owner(tile, k), row_of_group(tile, k, SUMS)));
            self.on_buffer(own, |buffer| buffer.receive(sources, own.map(Pack::sendable), true))
        })
    }

    /// Sends this thread's packs of a tile to the rank that owns it. A band has one tile of that rank.
    pub(crate) fn send_to_row_owner(&mut self, tile: Tile<W::Thread, E, K>, own: [Pack; K]) {
        self.on_buffer((), |buffer| {
            (0..K).for_each(|k| buffer.send(tile.owner, Row::of_run(tile, k), own[k].sendable()));
        });
    }

    /// Waits for the others' packs of this rank's tile, and adds them and `own` in rank order.
    pub(crate) fn sum_of_owned_row(
        &mut self,
        share: Tile<W::Thread, E, K>,
        own: [Pack; K],
    ) -> [Elements; K] {
        let (cx, rows) = (share.cx, from_fn(|k| Row::of_run(share, k)));
        self.on_buffer([Elements::ZERO; K], |buffer| {
            buffer.sum::<E, K>(Addends::new(cx), rows, own.map(Pack::sendable), false)
        })
    }

    /// Returns the result of the row's owner, which sends its `own` to every other rank. Those have
    /// received no addends, so their rows are free.
    pub(crate) fn result_of_owner(&mut self, own: [Pack; K]) -> [Pack; K] {
        self.warp.await_row(); // After a timeout on a row, the peers must get nothing.
        let (tile, own) = (self.tile, own.map(Pack::sendable));
        self.on_buffer(own, |buffer| {
            buffer.broadcast(from_fn(|k| Row::of_run(tile.if_owned(), k)), own);
            buffer.take(from_fn(|k| (tile.owner, Row::of_run(tile, k))), own)
        })
    }

    /// If this rank is a source: sends this thread's packs to every other rank, with all their bits.
    pub(crate) fn send_exactly(&mut self, own: [Pack; K]) {
        let tile = self.tile.of_source(self.tile.cx.rank());
        self.on_buffer((), |buffer| exact::broadcast(buffer, tile, own));
    }

    /// Gives `take` what each source has [sent exactly](Self::send_exactly), before the verdict.
    pub(crate) fn receive_each_source(
        &mut self,
        own: [Pack; K],
        take: impl Fn(Tile<W::Thread, E, K>, [Pack; K]),
    ) {
        let tile = self.tile;
        self.on_buffer((), |buffer| {
            Addends::<_, K>::with_few_registers(tile.cx).for_each(|batch| {
                let packs = exact::receive(buffer, tile, batch, own);
                for i in 0..MAX_LOADS / K {
                    let source = batch[i * K];
                    if source.exists & tile.cx.is_source(source.rank) {
                        take(source.tile(tile), from_fn(|k| packs[i * K + k]));
                    }
                }
            });
        });
    }

    /// Returns the residual of the row's owner, which sends its `own` to every other rank.
    pub(crate) fn residual_of_owner(&mut self, own: [Elements; K]) -> [Elements; K] {
        self.tile.map_halves(own, |tile, own| {
            let (cx, own) = (tile.cx, own.map(Pack::sendable));
            let row = |k| Row::of_run(tile, k).after((1 + tile.half) * cx.tile_runs());
            self.on_buffer(own, |buffer| {
                buffer.broadcast(from_fn(|k| row(k).only_if(tile.owner == cx.rank())), own);
                buffer.receive(from_fn(|k| (tile.owner, row(k))), own, true)
            })
        })
    }

    /// Sends every other rank a pack for each row of the band, one to a lane. All warps pass the same.
    pub(crate) fn send_summaries(&mut self, own: Pack) {
        let row = row_of_summaries(self.tile.cx).only_if(self.tile.cx.warp == 0);
        self.on_buffer((), |buffer| buffer.broadcast([row], [own.sendable()]));
    }

    /// Waits for every other rank's summary in this lane, and combines them and `own` in rank order.
    pub(crate) fn fold_summaries(
        &mut self,
        own: Pack,
        mut all: Pack,
        combine: impl Fn(Pack, Pack) -> Pack,
    ) -> Pack {
        let cx = self.tile.cx;
        if !self.tile.needs_summaries() {
            return all;
        }
        self.on_buffer((), |buffer| {
            Addends::<_, 1>::new(cx).for_each(|batch| {
                let sources =
                    batch.map(|peer| (peer.rank, row_of_summaries(cx).only_if(peer.exists)));
                let packs = buffer.receive(sources, [own.sendable(); MAX_LOADS], true);
                for i in 0..MAX_LOADS {
                    all = if batch[i].exists { combine(all, packs[i]) } else { all };
                }
            });
        });
        all
    }

    /// Returns `sums` if every peer was in the same call and all their packs arrived, and else NaN.
    pub(crate) fn verdict(&mut self, sums: [Elements; K]) -> [Elements; K] {
        self.warp.verdict(sums)
    }

    /// Like [`Self::verdict`], once the round has no more use for the slots.
    pub(crate) fn end_round(self, sums: [Elements; K]) -> [Elements; K] {
        self.retire().verdict(sums)
    }

    /// Leaves the buffer for the next round to clear. The verdict must follow.
    pub(crate) fn retire(self) -> &'a mut W {
        let cx = self.tile.cx;
        // In a kernel of one round, the clearing warp clears the previous buffer.
        if !cx.is_one_round() {
            let clear =
                |channel: &mut _| lamport_buffer::clear_previous(channel, cx.warp, cx.data_warps());
            self.warp.carry((), clear);
        }
        lamport_buffer::rotate(self.warp.channel(), self.tile.round);
        self.warp
    }

    fn on_buffer<R>(&mut self, idle: R, work: impl FnOnce(&mut Buffer<W::Thread>) -> R) -> R {
        self.warp.carry(idle, |channel| work(&mut Buffer::current(channel)))
    }
}

/// Computes the slots' addresses while the block waits for its turn words, when time is free.
fn precompute<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>) {
    if tile.cx.needs().adder != Adder::RunOwner {
        return lamport_buffer::precompute(tile.cx, Row::of_run(tile, 0));
    }
    for k in 0..K {
        lamport_buffer::precompute(tile.cx, row_of_group(tile, k, ADDENDS));
        tile.cx.thread.compute_now(owner(tile, k).into());
    }
}

/// The row for summaries, which use a lane for each row of the band.
fn row_of_summaries<T: Thread>(cx: Context<T>) -> Row {
    Row { is_used: cx.lane < cx.band_rows(), first: 0, step: 0 }
}

/// The row of a group in which the runs' owners receive their addends.
const ADDENDS: u32 = 0;
/// The row of a group in which every rank receives the sums. Sums in f32 take the next row too.
const SUMS: u32 = 1;

/// In two hops the runs form groups, of which each rank owns one run. Returns a row of one group.
fn row_of_group<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    k: usize,
    which: u32,
) -> Row {
    let (group, _) = tile.cx.deal(tile.run(k));
    // The half goes in `first`, so that both halves share the offsets that stay in registers.
    let first = (1 + tile.sums().packs()) * group + tile.half;
    Row { is_used: tile.holds(k), first, step: which }
}
