//! The part of the tensors that a block works on in one round.

use core::array::from_fn;

use crate::context::Context;
use crate::hardware::{Address, Target, Thread, WARP_SIZE};
use crate::pack::{PACK_BYTES, Pack};

/// The size of a *run*: 32 adjacent packs of a row, one to each lane of a warp.
pub(crate) const RUN_BYTES: u32 = WARP_SIZE * PACK_BYTES;

/// A block's part of one row, of which each warp holds `K` adjacent runs.
#[derive(Clone, Copy)]
pub struct Tile<'a, T, const K: usize> {
    pub(crate) cx: Context<'a, T>,
    /// The number of tiles that the block works on before this one.
    pub(crate) round: u32,
    pub(crate) row: u32,
    /// The number of packs that lie within the tensors.
    pub(crate) len: u32,
    /// Where this thread's first pack lies in a tensor.
    offset: u64,
}

impl<'a, T: Thread, const K: usize> Tile<'a, T, K> {
    /// The block's tile of a round in which it has one.
    pub(crate) fn new(cx: Context<'a, T>, round: u32) -> Self {
        let tiling = &cx.args.tiling;
        let tile = Self { cx, round, row: cx.row(round), len: 0, offset: 0 };
        let is_last = tile.row.wrapping_add(1) == tiling.rows;
        let row_packs = if is_last { tiling.last_row_packs } else { tiling.row_packs };
        let len = row_packs.saturating_sub(tile.column()).min(tile.capacity());
        Self { len, offset: cx.thread.opaque(tile.offset_of(tile.position(0))), ..tile }
    }

    /// The block's tile of any round: an empty one before the first and after the last.
    pub(crate) fn new_or_empty(cx: Context<'a, T>, round: u32) -> Self {
        let tile = Self::new(cx, round);
        Self { len: if cx.has_tile(round) { tile.len } else { 0 }, ..tile }
    }

    /// The same tile, as a new one to the compilers in each round. They then work out what depends on
    /// the thread's places where that is used, and do not hold it in registers throughout.
    pub(crate) fn afresh(mut self) -> Self {
        (self.cx.warp, self.cx.lane) = (self.renew(self.cx.warp), self.renew(self.cx.lane));
        self
    }

    /// The same for a number.
    pub(crate) fn renew(self, number: u32) -> u32 {
        // The round of a tile that has packs lacks that bit.
        number | (self.round >> 31)
    }

    /// The number of packs that the block has room for.
    pub(crate) fn capacity(self) -> u32 {
        self.cx.args.tiling.data_threads * K as u32
    }

    /// The place of the tile's first pack in its row.
    pub(crate) fn column(self) -> u32 {
        self.cx.thread.block_in_cluster() * self.capacity()
    }

    /// The place of this warp's first run in the tile.
    pub(crate) fn first_run(self) -> u32 {
        self.cx.warp * K as u32
    }

    /// The place of this thread's `k`th pack in the tile.
    pub(crate) fn position(self, k: usize) -> u32 {
        (self.first_run() + k as u32) * WARP_SIZE + self.cx.lane()
    }

    /// The place of this thread's `k`th pack in its row.
    pub(crate) fn place(self, k: usize) -> u32 {
        self.column() + self.position(k)
    }

    /// Whether this thread's `k`th pack lies within the tensors.
    pub(crate) fn holds(self, k: usize) -> bool {
        self.position(k) < self.len
    }

    /// This thread's packs of a tensor of the arguments, and `absent` where there are none.
    pub(crate) fn load(self, tensor: Address, absent: Pack) -> [Pack; K] {
        // SAFETY: an enabled target lies within the tensor.
        from_fn(|k| unsafe { self.cx.load_once(self.pack(tensor, self.offset, k), absent) })
    }

    /// This thread's packs of an argument that has one row for all.
    pub(crate) fn load_row(self, row: Address) -> [Pack; K] {
        let offset = self.offset_in_row(self.position(0));
        // SAFETY: an enabled target lies within the row.
        from_fn(|k| unsafe { self.cx.thread.load(self.pack(row, offset, k), Pack::ZERO) })
    }

    /// Writes this thread's packs to a tensor of the arguments, if there is one.
    pub(crate) fn store(self, tensor: Address, packs: [Pack; K]) {
        for k in 0..K {
            // SAFETY: an enabled target lies within the tensor.
            unsafe { self.cx.store_once(self.pack(tensor, self.offset, k), packs[k]) };
        }
    }

    /// Starts fetching the whole tile of a tensor of the arguments, if there is one.
    pub(crate) fn prefetch(self, tensor: Address) {
        let start = tensor + self.offset_of(0);
        if tensor != 0 && self.len != 0 {
            // SAFETY: the packs lie within the tensor.
            unsafe { self.cx.thread.prefetch(start, self.len * PACK_BYTES) };
        }
    }

    /// Where a position of the tile lies in a tensor.
    pub(crate) fn offset_of(self, position: u32) -> u64 {
        let row_bytes = self.cx.args.tiling.row_packs * PACK_BYTES;
        u64::from(self.row) * u64::from(row_bytes) + self.offset_in_row(position)
    }

    fn offset_in_row(self, position: u32) -> u64 {
        ((self.column() + position) * PACK_BYTES).into()
    }

    fn pack(self, tensor: Address, offset: u64, k: usize) -> Target {
        Target::when(
            (tensor != 0) & self.holds(k),
            tensor + offset + k as u64 * u64::from(RUN_BYTES),
        )
    }
}
