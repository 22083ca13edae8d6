//! A data thread's end of its block's channel: the Lamport slots.
//!
//! Every word is its own flag. A slot holds the sentinel until a peer overwrites it, and its reader
//! puts the sentinel back. So no access here needs ordering, and all are relaxed; the control warp's
//! handshake orders a clear before the slot's next use, two rounds later.

use core::array::from_fn;

use super::control::Grant;
use super::patience::Patience;
use crate::context::Context;
use crate::element::Element;
use crate::hardware::{Address, Target, Thread};
use crate::layout::Layout;
use crate::pack::Pack;

/// The most accesses that a thread has in flight for one step, and so the registers it spends.
pub(crate) const WIDTH: usize = 8;

/// The slots of the current round.
pub struct Link<'a, T> {
    cx: Context<'a, T>,
    buffer: u32,
    /// A broken link sends nothing more and waits for nothing more.
    broken: bool,
}

/// A data slot of the current buffer, if it is in use.
///
/// Strategies keep `start + step` within their [`slots`](super::Strategy::slots).
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub used: bool,
    /// The part of its offset that a thread's slots share.
    pub start: u32,
    /// The rest. A constant here becomes an instruction's immediate offset.
    pub step: u32,
}

impl<'a, T: Thread> Link<'a, T> {
    pub(crate) fn new(cx: Context<'a, T>) -> Self {
        Self { cx, buffer: 0, broken: true }
    }

    /// Waits for the control warp to claim the channel.
    pub(crate) fn open(&mut self) {
        let grant = Grant::receive(self.cx);
        (self.buffer, self.broken) = (grant.buffer(), !grant.is_good());
    }

    /// Ends the round with the whole block. Returns whether what it received can be trusted.
    pub(crate) fn verdict(&mut self) -> bool {
        self.broken = self.cx.thread.block_any(self.broken);
        self.buffer ^= 1;
        !self.broken
    }

    /// Whether a broadcast reaches this rank too, whatever `to_self` says.
    pub(super) fn is_multicast(&self) -> bool {
        self.cx.args.group.multicast != 0
    }

    /// Writes a sendable pack to a slot of one rank.
    pub(super) fn send(&self, rank: u32, slot: Slot, pack: Pack) {
        let to = self.target(self.cx.args.group.base, self.cx.distance_to(rank), slot);
        // SAFETY: the slot lies in that rank's buffer.
        unsafe { self.cx.thread.store_relaxed_sys(to, pack) };
    }

    /// Writes sendable packs to the same slots of every other rank, and of this one if `to_self`.
    pub(super) fn broadcast<const K: usize>(
        &self,
        slots: [Slot; K],
        packs: [Pack; K],
        to_self: bool,
    ) {
        let cx = self.cx;
        if self.is_multicast() {
            for k in 0..K {
                let to = self.target(cx.args.group.multicast, 0, slots[k]);
                // SAFETY: the slot lies in every rank's buffer.
                unsafe { cx.thread.multicast_relaxed_sys(to, packs[k]) };
            }
            return;
        }
        cx.for_batches_of_ranks((WIDTH / K) as u32, |first| {
            for i in 0..WIDTH {
                let (rank, k) = (first + (i / K) as u32, i % K);
                if rank < cx.world_size {
                    let used = slots[k].used & (to_self || rank != cx.rank());
                    self.send(rank, Slot { used, ..slots[k] }, packs[k]);
                }
            }
        });
    }

    /// Waits for a pack in each used slot and clears the slot. The other `packs` stay as they are,
    /// and must be sendable.
    pub(super) fn take<const N: usize>(
        &mut self,
        slots: [Slot; N],
        mut packs: [Pack; N],
    ) -> [Pack; N] {
        let cx = self.cx;
        let slots: [_; N] = from_fn(|i| self.target(cx.local(0), 0, slots[i]));
        let mut patience = Patience::new(cx);
        loop {
            for i in 0..N {
                // SAFETY: the slot lies in this rank's buffer.
                packs[i] = unsafe { cx.thread.load_relaxed_sys(slots[i], packs[i]) };
            }
            if Pack::all_arrived(&packs) {
                break;
            }
            if !patience.lasts() {
                self.broken = true;
                break;
            }
        }
        for i in 0..N {
            // SAFETY: the slot lies in this rank's buffer.
            unsafe { cx.thread.store_relaxed_sys(slots[i], Pack::EMPTY) };
        }
        packs
    }

    /// Takes `K` packs from every rank and adds them in f32, ranks ascending. Where `slot_of(rank,
    /// k)` is unused, `own[k]` stands in.
    pub(super) fn reduce<E: Element, const K: usize>(
        &mut self,
        slot_of: impl Fn(u32, usize) -> Slot,
        own: [Pack; K],
    ) -> [Pack; K] {
        let cx = self.cx;
        let mut sums = [E::widen(cx.thread, E::IDENTITY); K];
        // Sums that outlive a batch take two registers for each word, which leaves fewer to poll with.
        let batch = if K == 4 && cx.world_size > 2 { 1 } else { (WIDTH / K) as u32 };
        cx.for_batches_of_ranks(batch, |first| {
            let rank = |i: usize| first + (i / K) as u32;
            let exists = |i: usize| ((i / K) as u32) < batch && rank(i) < cx.world_size;
            let slots = from_fn(|i| {
                let slot = slot_of(rank(i), i % K);
                Slot { used: slot.used & exists(i), ..slot }
            });
            let stand_ins = from_fn(|i| if exists(i) { own[i % K] } else { Pack::ZERO });
            let packs = self.take::<WIDTH>(slots, stand_ins);
            for i in 0..WIDTH {
                if exists(i) {
                    sums[i % K] = E::zip(sums[i % K], E::widen(cx.thread, packs[i]), |a, b| a + b);
                }
            }
        });
        sums.map(|sum| E::round(cx.thread, sum))
    }

    fn target(&self, workspace: Address, distance: u64, slot: Slot) -> Target {
        let layout = self.cx.args.group.layout;
        let start = workspace + u64::from(self.cx.channel + Layout::DATA + slot.start);
        // Keeps one address in registers, instead of one for each rank and step.
        let start = self.cx.thread.opaque(start + layout.distance_to(self.buffer));
        Target::when(slot.used & !self.broken, start + distance + u64::from(slot.step))
    }
}
