//! A data thread's end of its block's channel: the Lamport slots.
//!
//! Every word is its own flag. A slot holds the sentinel until a peer overwrites it, and its reader
//! puts the sentinel back. So no access here needs ordering, and all are relaxed; the control warp's
//! handshake orders a clear before the slot's next use, two rounds later.

use core::array::from_fn;

use super::board::Boards;
use super::fault;
use super::patience::wait_until;
use super::reduce::{Addend, Addends, WIDTH};
use super::turn::Turn;
use crate::context::Context;
use crate::element::Element;
use crate::hardware::{Address, Target, Thread};
use crate::layout::Layout;
use crate::pack::Pack;

/// The slots of the current round.
pub struct Link<'a, T> {
    pub(super) cx: Context<'a, T>,
    buffer: u32,
    pub(super) boards: Boards,
    /// A broken link sends nothing more and waits for nothing more.
    broken: bool,
}

/// A data slot of the current buffer or board, if it is in use.
///
/// Strategies keep `start + step` within the number of slots that they ask for.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub used: bool,
    /// The part of its offset that a thread's slots share.
    pub start: u32,
    /// The rest. A constant here becomes an instruction's immediate offset.
    pub step: u32,
}

impl Slot {
    pub(super) fn only_if(self, used: bool) -> Self {
        Self { used: self.used & used, ..self }
    }
}

impl<'a, T: Thread> Link<'a, T> {
    pub(crate) fn new(cx: Context<'a, T>) -> Self {
        Self { cx, buffer: 0, boards: Boards::default(), broken: true }
    }

    /// Finds out from [`Turn::ask`]'s word whether the channel is this block's.
    pub(crate) fn open(&mut self, turn: u32) {
        let turn = Turn::read(self.cx, turn);
        (self.buffer, self.boards, self.broken) = (turn.buffer, turn.boards, !turn.has_come);
    }

    /// Ends the round with the whole block. Returns whether what it received can be trusted.
    pub(crate) fn verdict(&mut self) -> bool {
        self.meet();
        self.buffer ^= 1;
        !self.broken
    }

    /// The whole block: breaks every link if one is broken, or if the control warp has given up.
    pub(super) fn meet(&mut self) {
        self.broken = self.cx.thread.block_any(self.broken);
    }

    /// After pulling: breaks the link if a rank has given up, and so may have overwritten its
    /// registered input. Relaxed: it assumes that this load does not overtake those of the pull.
    pub(super) fn confirm_pull(&mut self) {
        self.broken |= self.cx.is_registered() && fault::alarm_is_raised(self.cx);
    }

    pub(super) fn is_broken(&self) -> bool {
        self.broken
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
        Addends::<T, K>::new(cx).for_each(|receivers| {
            for i in 0..WIDTH {
                let Addend { rank, k, exists } = receivers[i];
                if exists {
                    self.send(rank, slots[k].only_if(to_self || rank != cx.rank()), packs[k]);
                }
            }
        });
    }

    /// The whole warp: waits for a pack in each used slot. The other `packs` stay as they are, and
    /// must be sendable.
    pub(super) fn poll<const N: usize>(&mut self, slots: [Slot; N], packs: [Pack; N]) -> [Pack; N] {
        self.wait_for(from_fn(|i| self.target(self.cx.local(0), 0, slots[i])), packs)
    }

    /// The same for slots anywhere in the workspaces.
    pub(super) fn wait_for<const N: usize>(
        &mut self,
        slots: [Target; N],
        mut packs: [Pack; N],
    ) -> [Pack; N] {
        let cx = self.cx;
        self.broken |= !wait_until(cx, || {
            for i in 0..N {
                // SAFETY: the slot lies in a buffer or on a board.
                packs[i] = unsafe { cx.thread.load_relaxed_sys(slots[i], packs[i]) };
            }
            Pack::all_arrived(&packs)
        });
        packs
    }

    /// Puts the sentinel back in slots that have been polled.
    pub(super) fn clear<const N: usize>(&self, slots: [Slot; N]) {
        for i in 0..N {
            let slot = self.target(self.cx.local(0), 0, slots[i]);
            // SAFETY: the slot lies in this rank's buffer.
            unsafe { self.cx.thread.store_relaxed_sys(slot, Pack::EMPTY) };
        }
    }

    /// Polls `K` packs from every rank and adds them. Where `slot_of(rank, k)` is unused, `own[k]`
    /// stands in.
    pub(super) fn poll_sums<E: Element, const K: usize>(
        &mut self,
        slot_of: impl Fn(u32, usize) -> Slot,
        own: [Pack; K],
    ) -> [Pack; K] {
        Addends::new(self.cx).reduce::<E>(|addends| {
            self.poll(slots_of(addends, &slot_of), addends.map(|addend| addend.stand_in(own)))
        })
    }

    /// Clears the slots of [`Self::poll_sums`].
    pub(super) fn clear_addends<const K: usize>(&self, slot_of: impl Fn(u32, usize) -> Slot) {
        Addends::<T, K>::new(self.cx).for_each(|addends| self.clear(slots_of(addends, &slot_of)));
    }

    fn target(&self, workspace: Address, distance: u64, slot: Slot) -> Target {
        let layout = self.cx.args.group.layout;
        let start = workspace + u64::from(self.cx.channel + Layout::DATA + slot.start);
        // Keeps one address in registers, instead of one for each rank and step.
        let start = self.cx.thread.opaque(start + layout.distance_to(self.buffer));
        Target::when(slot.used & !self.broken, start + distance + u64::from(slot.step))
    }
}

fn slots_of(addends: [Addend; WIDTH], slot_of: impl Fn(u32, usize) -> Slot) -> [Slot; WIDTH] {
    from_fn(|i| slot_of(addends[i].rank, addends[i].k).only_if(addends[i].exists))
}
