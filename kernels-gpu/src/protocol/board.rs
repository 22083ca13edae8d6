//! A channel's two boards, on which a rank posts packs for its peers to read.
//!
//! A board rests at the sentinel, so a reader that comes too early can tell, and all accesses are
//! relaxed. Peers may read a board until they send their next header, which can be in a later call.
//! So the next round that posts uses the other board and wipes this one, and the handshake after
//! that publishes the wiping.

use core::array::from_fn;

use super::link::{Link, Slot};
use super::reduce::{Addend, Addends};
use crate::element::Element;
use crate::hardware::{Target, Thread, WARP_SIZE};
use crate::layout::BOARD_PACKS;
use crate::pack::{PACK_BYTES, Pack};

/// The clean board in the lowest bit, then the number of runs last posted on the other. It goes
/// from call to call in the turn word. The control warp and each data thread step their own copy.
#[derive(Clone, Copy, Default)]
pub(super) struct Boards(pub u32);

impl Boards {
    pub(super) const BITS: u32 = 1 + (BOARD_PACKS / WARP_SIZE).ilog2() + 1;

    /// After a round whose tile had room for `capacity` packs.
    pub(super) fn after(self, capacity: u32) -> Self {
        Self(capacity / WARP_SIZE * 2 + self.stale())
    }

    fn clean(self) -> u32 {
        self.0 % 2
    }

    fn stale(self) -> u32 {
        self.clean() ^ 1
    }

    fn stale_packs(self) -> u32 {
        // A fresh workspace claims more than a board holds.
        (self.0 / 2 * WARP_SIZE).min(BOARD_PACKS)
    }
}

impl<T: Thread> Link<'_, T> {
    /// Writes a sendable pack on this rank's board.
    pub(super) fn post(&self, slot: Slot, pack: Pack) {
        let to = self.on_board(self.cx.rank(), self.boards.clean(), slot);
        // SAFETY: the slot lies on this rank's board.
        unsafe { self.cx.thread.store_relaxed_sys(to, pack) };
    }

    /// The whole block: lets the control warp announce the posts, and waits until the peers' have.
    pub(super) fn await_announcements(&mut self) {
        self.meet();
        self.meet();
    }

    /// The whole warp: adds the packs in these slots of every peer's board to this rank's `own`,
    /// which are sendable.
    pub(super) fn read_sums<E: Element, const K: usize>(
        &mut self,
        slots: [Slot; K],
        own: [Pack; K],
    ) -> [Pack; K] {
        Addends::sparing(self.cx).reduce::<E>(|addends| {
            let source = |Addend { rank, k, exists }| (rank, slots[k].only_if(exists));
            self.read(addends.map(source), addends.map(|addend| addend.stand_in(own)))
        })
    }

    /// The whole warp: reads each slot from that rank's board. For this rank, and for an unused
    /// slot, the sendable pack in `own` stands in.
    pub(super) fn read<const N: usize>(
        &mut self,
        sources: [(u32, Slot); N],
        own: [Pack; N],
    ) -> [Pack; N] {
        let targets = from_fn(|i| {
            let (rank, slot) = sources[i];
            self.on_board(rank, self.boards.clean(), slot.only_if(rank != self.cx.rank()))
        });
        self.wait_for(targets, own)
    }

    /// The data warps, after the round's announcements: wipes the stale board for the next round.
    pub(super) fn swap_boards(&mut self, capacity: u32) {
        let cx = self.cx;
        let mut first = cx.warp * WARP_SIZE;
        while first < self.boards.stale_packs() {
            let slot = Slot { used: true, start: (first + cx.lane()) * PACK_BYTES, step: 0 };
            let to = self.on_board(cx.rank(), self.boards.stale(), slot);
            // SAFETY: the slot lies on this rank's board.
            unsafe { cx.thread.store_relaxed_sys(to, Pack::EMPTY) };
            first += cx.args.tiling.data_threads;
        }
        self.boards = self.boards.after(capacity);
    }

    fn on_board(&self, rank: u32, board: u32, slot: Slot) -> Target {
        let cx = self.cx;
        let start = cx.remote(0, cx.channel + cx.args.group.layout.board(board) + slot.start);
        let address = cx.thread.opaque(start) + cx.distance_to(rank) + u64::from(slot.step);
        Target::when(slot.used & !self.is_broken(), address)
    }
}
