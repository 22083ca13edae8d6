//! One of a channel's three Lamport buffers: rows that hold a run from each rank.
//!
//! A slot holds the sentinel until a peer overwrites it, so every word is its own flag and all
//! accesses are relaxed. Round `n` fills one buffer and clears that of round `n - 1`. Peers refill
//! the cleared buffer in round `n + 2`, after this rank's header of round `n + 1`, which follows a
//! fence or the end of a kernel.

use core::array::from_fn;

use super::reduce::{Addend, Addends};
use crate::abi::kernel::MAX_LOADS;
use crate::abi::needs::Adder;
use crate::abi::workspace::{LAMPORT_BUFFERS, RUN_BYTES};
use crate::abi::{Address, PACK_BYTES, Pack};
use crate::block::{Context, Elements, Tile};
use crate::hardware::{Element, Target, Thread};
use crate::sync::Channel;

/// This lane's slots in one row, whose index is `first + step`. Unused if the lane has no pack.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub is_used: bool,
    /// The part of the index that all of a thread's rows share.
    pub first: u32,
    /// The rest of the index. A constant here becomes an instruction's immediate offset.
    pub step: u32,
}

impl Row {
    /// The row of this warp's `k`th run, in a one-hop algorithm: each run has a row of its own.
    pub(super) fn of_run<T: Thread, E: Element, const K: usize>(
        tile: Tile<T, E, K>,
        k: usize,
    ) -> Self {
        Self { is_used: tile.holds(k), first: tile.run(0), step: k as u32 }
    }

    /// The same slots, this many rows further on.
    pub(super) fn after(self, rows: u32) -> Self {
        Self { first: self.first + rows, ..self }
    }

    pub(super) fn only_if(self, is_used: bool) -> Self {
        Self { is_used: self.is_used & is_used, ..self }
    }
}

/// A data warp's access to the current buffer.
pub(super) struct Buffer<'a, T> {
    channel: &'a mut Channel<T>,
    cx: Context<T>,
    /// The thread, with the buffer's cache policy.
    thread: T,
    /// The offset from the channel's first buffer.
    distance: u32,
}

impl<'a, T: Thread> Buffer<'a, T> {
    pub(super) fn current(channel: &'a mut Channel<T>) -> Self {
        Self::new(channel.epoch.lamport_buffer, rows(channel.cx), channel)
    }

    fn new(index: u32, rows: u32, channel: &'a mut Channel<T>) -> Self {
        let (cx, layout) = (channel.cx, channel.cx.args.group.layout);
        Self {
            channel,
            cx,
            thread: caching(cx, rows),
            distance: index * layout.lamport_bytes(cx.channel),
        }
    }

    /// Writes a sendable pack to this rank's slot on one other rank.
    pub(super) fn send(&self, receiver: u32, row: Row, pack: Pack) {
        let cx = self.cx;
        let address =
            self.address(own_column(cx, cx.args.group.base, row), row) + cx.distance_to(receiver);
        let to = self.channel.target(row.is_used & (receiver != cx.rank()), address);
        // SAFETY: the slot lies in that rank's buffer.
        unsafe { self.thread.store_relaxed_sys(to, pack) };
    }

    /// Writes sendable packs to this rank's slots on every other rank.
    pub(super) fn broadcast<const K: usize>(&self, rows: [Row; K], packs: [Pack; K]) {
        let cx = self.cx;
        if is_multicast(cx) {
            for k in 0..K {
                let address =
                    self.address(own_column(cx, cx.args.group.multicast, rows[k]), rows[k]);
                // SAFETY: the slot lies in every rank's buffer.
                unsafe {
                    let to = self.channel.target(rows[k].is_used, address);
                    cx.thread.multicast_relaxed_sys(to, packs[k]);
                }
            }
            return;
        }
        // The distance to each rank of a batch takes two registers, so smaller batches save some.
        let ranks = match K == 1 && (cx.kernel.packs > 2 || cx.lacks_registers()) {
            true => Addends::with_fewest_registers(cx),
            false => Addends::<T, K>::new(cx),
        };
        ranks.for_each(|receivers| {
            for i in 0..MAX_LOADS {
                let Addend { rank, k, exists } = receivers[i];
                if exists {
                    self.send(rank, rows[k], packs[k]);
                }
            }
        });
    }

    /// The whole warp: waits for the pack from each sender. `own`, which must be sendable, fills in
    /// for this rank and for unused rows. `is_broadcast` says that [`Self::broadcast`] sent them.
    pub(super) fn receive<const N: usize>(
        &mut self,
        sources: [(u32, Row); N],
        own: [Pack; N],
        is_broadcast: bool,
    ) -> [Pack; N] {
        let slots = self.filled_slots(sources, is_broadcast);
        // SAFETY: the slots lie in this rank's buffer.
        unsafe { self.channel.poll(self.thread, slots, own) }
    }

    /// The whole warp: receives a broadcast in rows that the next round skips, and so clears them.
    /// A kernel with a loop completes those stores with the round's others. Any other must fence.
    pub(super) fn take<const N: usize>(
        &mut self,
        sources: [(u32, Row); N],
        own: [Pack; N],
    ) -> [Pack; N] {
        let packs = self.receive(sources, own, true);
        for slot in self.filled_slots(sources, true) {
            // SAFETY: the slot lies in this rank's buffer.
            unsafe { self.thread.store_relaxed_sys(slot, Pack::EMPTY) };
        }
        packs
    }

    /// The whole warp: [receives](Self::receive) from every rank in each row, and adds them up.
    pub(super) fn sum<E: Element, const K: usize>(
        &mut self,
        addends: Addends<T, K>,
        rows: [Row; K],
        own: [Pack; K],
        is_broadcast: bool,
    ) -> [Elements; K] {
        addends.reduce::<E>(|batch| {
            let source = |Addend { rank, k, exists }| (rank, rows[k].only_if(exists));
            self.receive(batch.map(source), batch.map(|addend| addend.stand_in(own)), is_broadcast)
        })
    }

    fn filled_slots<const N: usize>(
        &self,
        sources: [(u32, Row); N],
        is_broadcast: bool,
    ) -> [Target; N] {
        // A multicast also reaches its sender, which must poll it or it could land after the clear.
        let unpolled = if is_broadcast & is_multicast(self.cx) { u32::MAX } else { self.cx.rank() };
        from_fn(|i| {
            let (sender, row) = sources[i];
            self.local_slot(row.only_if(sender != unpolled), sender)
        })
    }

    fn local_slot(&self, row: Row, sender: u32) -> Target {
        let start = self.address(first_column(self.cx, row), row);
        self.channel.target(row.is_used, start + u64::from(sender * RUN_BYTES))
    }

    /// Moves an address from row `row.first` of the first buffer to `row` of this buffer.
    fn address(&self, start: Address, row: Row) -> Address {
        // `opaque` keeps one address in registers, instead of one for each rank and step.
        let start = self.cx.thread.opaque(start + u64::from(self.distance));
        start + u64::from(row.step * self.cx.world_size * RUN_BYTES)
    }
}

/// Computes the parts of a row's addresses that need no turn word, while that word is loading.
pub(super) fn precompute<T: Thread>(cx: Context<T>, row: Row) {
    cx.thread.compute_now(own_column(cx, cx.args.group.base, row));
    cx.thread.compute_now(first_column(cx, row));
    cx.thread.compute_now(cx.args.group.layout.lamport_bytes(cx.channel).into());
    cx.thread.compute_now(keeps_in_cache(cx, rows(cx)).into());
}

/// This lane's slot for what this rank sends, in the first buffer of `workspace`.
fn own_column<T: Thread>(cx: Context<T>, workspace: Address, row: Row) -> Address {
    cx.thread.opaque(workspace + u64::from(offset(cx, row) + cx.rank() * RUN_BYTES))
}

/// This lane's slot for what rank 0 sends, in this rank's first buffer.
fn first_column<T: Thread>(cx: Context<T>, row: Row) -> Address {
    cx.thread.opaque(cx.local(offset(cx, row)))
}

fn offset<T: Thread>(cx: Context<T>, row: Row) -> u32 {
    let buffers = cx.args.group.layout.lamport_buffers(cx.world_size, cx.channel);
    buffers + row.first * cx.world_size * RUN_BYTES + cx.lane * PACK_BYTES
}

fn caching<T: Thread>(cx: Context<T>, rows: u32) -> T {
    cx.thread.keeping_in_cache(keeps_in_cache(cx, rows))
}

fn keeps_in_cache<T: Thread>(cx: Context<T>, rows: u32) -> bool {
    cx.is_cached() & (rows * cx.world_size * RUN_BYTES <= cx.args.group.layout.narrow_bytes())
}

/// Clears the previous round's buffer: rows `first`, `first + stride` and so on.
pub(super) fn clear_previous<T: Thread>(channel: &mut Channel<T>, first: u32, stride: u32) {
    let (cx, epoch) = (channel.cx, channel.epoch);
    let previous = epoch.lamport_buffer.checked_sub(1).unwrap_or(LAMPORT_BUFFERS - 1);
    // If the turn has not come, the epoch is another call's, whose rows must be left alone.
    let stale_rows = if channel.is_broken() { 0 } else { epoch.stale_rows };
    let buffer = Buffer::new(previous, stale_rows, channel);
    let mut row = Row { is_used: true, first, step: 0 };
    while row.first < stale_rows {
        Addends::<T, 1>::new(cx).for_each(|senders| {
            for i in 0..MAX_LOADS {
                let Addend { rank, exists, .. } = senders[i];
                let is_used = exists & (epoch.was_multicast | (rank != cx.rank()));
                let slot = buffer.local_slot(row.only_if(is_used), rank);
                // SAFETY: the slot lies in this rank's buffer.
                unsafe { buffer.thread.store_relaxed_sys(slot, Pack::EMPTY) };
            }
        });
        row.first += stride;
    }
}

/// Every thread, at the end of a round: the current buffer becomes the one to clear.
pub(super) fn rotate<T: Thread>(channel: &mut Channel<T>, round: u32) {
    let Channel { cx, epoch, .. } = channel;
    let next = epoch.lamport_buffer + 1;
    epoch.lamport_buffer = if next == LAMPORT_BUFFERS { 0 } else { next };
    let is_filled = cx.needs().adder != Adder::RowOwner || cx.owns(round);
    epoch.stale_rows = if is_filled { rows(*cx) } else { 0 };
    epoch.was_multicast = is_multicast(*cx);
}

/// The clearing warp's whole job. The fence that completes the clears takes as long as the exchange
/// itself, so running it at the call's end would add a tenth to a decode call.
pub(crate) fn clear_beside_the_call<T: Thread>(cx: Context<T>) {
    let mut channel = Channel::open(cx);
    channel.take_turn();
    clear_previous(&mut channel, 0, 1);
    rotate(&mut channel, 0);
    channel.release_buffers();
}

/// The number of rows that a round of this call fills, on a rank that receives addends.
fn rows<T: Thread>(cx: Context<T>) -> u32 {
    let (per_rank, sum_packs) = (cx.thread.constants().per_rank, cx.stages().sum_packs());
    let runs = cx.tile_runs();
    match cx.needs().adder {
        // The rows for low bits are seldom used, so their readers clear them.
        Adder::Nobody => runs,
        _ => cx.needs().lamport_rows(runs, per_rank.divide(runs + cx.world_size - 1), sum_packs),
    }
}

fn is_multicast<T: Thread>(cx: Context<T>) -> bool {
    cx.args.group.multicast != 0
}
