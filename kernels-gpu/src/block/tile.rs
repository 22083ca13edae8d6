//! The part of the tensors that a block works on in one round.

use core::array::from_fn;
use core::marker::PhantomData;

use super::{Context, Elements, Precision};
use crate::abi::needs::{Adder, Needs};
use crate::abi::stages::Stages;
use crate::abi::{PACK_BYTES, Pack, WARP_SIZE};
use crate::hardware::{Element, Thread};

/// A block's part of one row of `E`, of which each warp holds `K` adjacent runs.
#[derive(Clone, Copy)]
pub(crate) struct Tile<T, E, const K: usize> {
    pub cx: Context<T>,
    /// The number of rounds that the block works through before this one.
    pub round: u32,
    /// The tile's index in its band, or 0 without bands.
    pub slot: u32,
    /// The number of tiles that the block visits before this one.
    pub number: u32,
    pub row: u32,
    /// The rank whose share has the row, or that a gathered tile comes from. Otherwise unused.
    pub owner: u32,
    /// The number of the tile's packs that lie within the tensors.
    pub len: u32,
    /// The half of a buffer that the tile lies in: 1 for the second halves of f32 sums, or by turns.
    pub half: u32,
    warp: u32,
    pub lane: u32,
    /// The offset of this thread's first pack in a contiguous tensor.
    pub(super) offset: u64,
    element: PhantomData<E>,
}

impl<T: Thread, E: Element, const K: usize> Tile<T, E, K> {
    /// The block's tile of `round`. The block must have one.
    pub(crate) fn new(cx: Context<T>, round: u32) -> Self {
        Self::in_slot(cx, round, 0)
    }

    fn in_slot(cx: Context<T>, round: u32, slot: u32) -> Self {
        let tiling = &cx.args.tiling;
        let (row, warp, lane) = (cx.row(round), cx.warp, cx.lane);
        let (row, owner) = match cx.needs() {
            Needs { adder: Adder::RowOwner, .. } => cx.row_and_owner(row, slot),
            Needs { shares_residual: true, .. } => (row, row / cx.args.spans.share_rows.max(1)),
            _ => (row.wrapping_mul(cx.band_rows()).wrapping_add(slot), 0),
        };
        let (len, half, offset) = Default::default();
        let tile = Self {
            cx,
            round,
            slot,
            number: round,
            row,
            owner,
            len,
            half,
            warp,
            lane,
            offset,
            element: PhantomData,
        };
        let is_last = tile.row.wrapping_add(1) == tiling.rows;
        // Only a call without stages can have a short last row: the host chooses its row length.
        let is_short = is_last && !cx.has(Stages::ANY);
        let row_packs =
            tiling.row_packs.min(if is_short { tiling.last_row_packs } else { u32::MAX });
        let len = row_packs.saturating_sub(tile.column()).min(tile.capacity());
        let tile = Self { len, offset: cx.thread.opaque(tile.offset_of(tile.position(0))), ..tile };
        tile.empty_if(cx.needs().has_bands && row >= tiling.rows)
    }

    /// Visits this tile and then, if there are bands, the others of its band, wrapping around.
    pub(crate) fn for_each_of_band(self, mut visit: impl FnMut(Self)) {
        if !self.cx.needs().has_bands {
            return visit(self);
        }
        let (rows, mut slot) = (self.cx.band_rows(), self.slot);
        for visited in 0..rows {
            let tile = Self::in_slot(self.cx, self.round, slot).empty_if(!self.exists());
            visit(Self { number: self.round * rows + visited, ..tile }.unhoisted());
            slot = self.slot_after(slot);
        }
    }

    /// Given a band's first tile, visits the others.
    pub(crate) fn for_each_later_of_band(self, mut visit: impl FnMut(Self)) {
        (1..self.cx.band_rows()).for_each(|slot| visit(Self::in_slot(self.cx, self.round, slot)));
    }

    /// Given a band's first tile, returns the `n`th that this rank owns, or else an empty tile.
    pub(crate) fn owned_of_band(self, n: u32) -> Self {
        let first = self.cx.rank().wrapping_sub(self.owner).wrapping_mul(self.cx.band_depth());
        let slot = first.wrapping_add(n).min(self.cx.band_rows() - 1);
        let tile = Self::in_slot(self.cx, self.round, slot).if_owned();
        Self { number: self.round * self.cx.band_depth() + n, ..tile }.unhoisted()
    }

    /// Given a band's first tile, visits those that this rank owns, or else as many empty ones.
    pub(crate) fn for_each_owned_of_band(self, mut visit: impl FnMut(Self)) {
        for n in 0..self.cx.band_depth() {
            // The band is found again each time, so that no register holds its owner meanwhile.
            let round = self.cx.thread.uniform(Self { number: n, ..self }.unhoist(self.round));
            visit(Self::new(self.cx, round).owned_of_band(n));
        }
    }

    /// The next tile of the band, wrapping around from the last to the first.
    pub(crate) fn next_of_band(self) -> Self {
        Self::in_slot(self.cx, self.round, self.slot_after(self.slot))
    }

    fn slot_after(self, slot: u32) -> u32 {
        if slot + 1 == self.cx.band_rows() { 0 } else { slot + 1 }
    }

    /// The block's tile of any round: an empty one before the first and after the last.
    pub(crate) fn new_or_empty(cx: Context<T>, round: u32) -> Self {
        Self::new(cx, round).empty_if(!cx.has_tile(round))
    }

    /// Whether the block has a tile in this round. A tile that exists can still be empty.
    pub(crate) fn exists(self) -> bool {
        self.cx.has_tile(self.round)
    }

    pub(crate) fn empty_if(self, is_empty: bool) -> Self {
        Self { len: if is_empty { 0 } else { self.len }, ..self }
    }

    /// This tile on the rank that owns it, and an empty tile on the others.
    pub(crate) fn if_owned(self) -> Self {
        self.empty_if(self.owner != self.cx.rank())
    }

    /// This tile on the ranks that do not own it, and an empty tile on its owner.
    pub(crate) fn unless_owned(self) -> Self {
        self.empty_if(self.owner == self.cx.rank())
    }

    /// This tile, or an empty one if another rank has its residual.
    pub(super) fn of_residual(self) -> Self {
        if self.cx.needs().shares_residual { self.if_owned() } else { self }
    }

    /// This tile as it is gathered from `rank`: empty unless `rank` is a source.
    pub(crate) fn of_source(self, rank: u32) -> Self {
        Self { owner: rank, ..self }.empty_if(!self.cx.is_source(rank))
    }

    /// This tile as it is gathered from this rank.
    pub(crate) fn of_own_source(self) -> Self {
        self.of_source(self.cx.rank())
    }

    /// This tile, with warp and lane indices that seem to change in each round. The compilers then
    /// compute addresses where they are used, instead of holding them in registers across the loop.
    pub(crate) fn unhoisted(mut self) -> Self {
        (self.warp, self.lane) = (self.unhoist(self.warp), self.unhoist(self.lane));
        self
    }

    /// Returns `number` in a form that the compilers cannot hoist out of the loop over tiles.
    pub(crate) fn unhoist(self, number: u32) -> u32 {
        // The top bit of a real round is clear. `self.number` also changes within a band.
        number | ((self.round & self.number) >> 31)
    }

    /// The number of packs that the block has room for.
    pub(crate) fn capacity(self) -> u32 {
        self.cx.args.tiling.data_threads * K as u32
    }

    /// The index of the tile's first pack in its row.
    pub(crate) fn column(self) -> u32 {
        self.cx.thread.block_in_cluster() * self.capacity()
    }

    /// The index of this warp's `k`th run in the tile.
    pub(crate) fn run(self, k: usize) -> u32 {
        self.warp * K as u32 + k as u32
    }

    /// The index of this thread's `k`th pack in the tile.
    pub(crate) fn position(self, k: usize) -> u32 {
        self.run(k) * WARP_SIZE + self.lane
    }

    /// The index of this thread's `k`th pack in its row.
    pub(crate) fn index_in_row(self, k: usize) -> u32 {
        self.column() + self.position(k)
    }

    /// Whether this thread's `k`th pack lies within the tensors.
    pub(crate) fn holds(self, k: usize) -> bool {
        self.position(k) < self.len
    }

    /// The bytes of the tile's last pack that lie past the end of a plain all-reduce's tensors.
    pub(crate) fn missing_bytes(self) -> u32 {
        let is_last = self.row.wrapping_add(1) == self.cx.args.tiling.rows;
        if is_last && !self.cx.has(Stages::ANY) { self.cx.args.missing_bytes.into() } else { 0 }
    }

    /// How many of this warp's packs lie within the tensors.
    pub(crate) fn packs_of_warp(self) -> u32 {
        self.len.saturating_sub(self.run(0) * WARP_SIZE).min(K as u32 * WARP_SIZE)
    }

    /// Whether this warp has a use for its band's summaries. The first always receives them, so that none
    /// arrives after its slot has been cleared.
    pub(crate) fn needs_summaries(self) -> bool {
        (self.cx.warp == 0) | (self.packs_of_warp() != 0)
    }

    /// The offset, in a contiguous tensor, of the tile's pack at `position`.
    pub(crate) fn offset_of(self, position: u32) -> u64 {
        let row_bytes = self.cx.args.tiling.row_packs * PACK_BYTES;
        u64::from(self.row) * u64::from(row_bytes) + self.offset_in_row(position)
    }

    pub(super) fn offset_in_row(self, position: u32) -> u64 {
        ((self.column() + position) * PACK_BYTES).into()
    }

    pub(crate) fn sums(self) -> Precision<T, E> {
        Precision::of_sums(self.cx)
    }

    pub(crate) fn weights(self) -> Precision<T, E> {
        Precision::of_weights(self.cx)
    }

    /// Calls `send` with a sum's pack, and again with the second half if the sum is in f32.
    pub(crate) fn for_halves(self, Elements(packs): Elements, mut send: impl FnMut(Self, Pack)) {
        send(self, packs[0]);
        if self.sums().is_f32 {
            send(Self { half: 1, ..self }, packs[1]);
        }
    }

    /// Replaces the sums' packs through `receive`, and then their second halves if they are in f32.
    pub(crate) fn map_halves(
        self,
        sums: [Elements; K],
        mut receive: impl FnMut(Self, [Pack; K]) -> [Pack; K],
    ) -> [Elements; K] {
        let [first, mut second] = [0, 1].map(|half| sums.map(|sum| sum.0[half]));
        let first = receive(self, first);
        if self.sums().is_f32 {
            second = receive(Self { half: 1, ..self }, second);
        }
        from_fn(|k| Elements([first[k], second[k]]))
    }
}
