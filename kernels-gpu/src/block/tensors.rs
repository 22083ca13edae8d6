//! How a thread loads and stores its part of a [`Tile`] in the call's tensors.

use core::array::from_fn;

use super::{Context, Elements, Select, Tile};
use crate::abi::args::Args;
use crate::abi::stages::Stages;
use crate::abi::workspace::RUN_BYTES;
use crate::abi::{Address, PACK_BYTES, Pack};
use crate::hardware::{Element, F32, Target, Thread};

/// A tensor of the arguments that has a row for each token.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    /// 0 if the call lacks the tensor.
    address: Address,
    /// Valid only in a call with [`Stages::STRIDED`].
    stride: u32,
}

impl Rows {
    /// Whether the tensor starts at a pack. Only a plain all-reduce accepts one that does not, or that
    /// [ends within one](Tile::missing_bytes), and it gives no such tile to [`Tile::load`] or [`Tile::store`].
    pub(crate) fn is_aligned(self) -> bool {
        self.address.is_multiple_of(PACK_BYTES.into())
    }
}

impl Args {
    pub(crate) fn input_rows(&self) -> Rows {
        Rows { address: self.input, stride: self.more.strides.input }
    }

    pub(crate) fn shared_expert_rows(&self) -> Rows {
        Rows { address: self.staged.experts.shared, stride: self.more.strides.shared_expert }
    }

    pub(crate) fn gate_rows(&self) -> Rows {
        Rows { address: self.more.gate, stride: self.more.strides.gate }
    }

    pub(crate) fn residual_in_rows(&self) -> Rows {
        Rows { address: self.norm.residual_in, stride: self.more.strides.residual_in }
    }

    pub(crate) fn sum_rows(&self) -> Rows {
        Rows { address: self.sum, stride: self.more.strides.sum }
    }

    pub(crate) fn normed_rows(&self) -> Rows {
        Rows { address: self.norm.normed, stride: self.more.strides.normed }
    }
}

impl<T: Thread> Context<T> {
    /// Loads a pack of a tensor that is read once.
    ///
    /// # Safety
    /// As for [`Thread::load`].
    pub(crate) unsafe fn load_once(self, from: Target, otherwise: Pack) -> Pack {
        let (thread, streams) = (self.thread, self.needs().streams);
        // SAFETY: the caller's promise.
        unsafe {
            if streams {
                thread.load_streaming(from, otherwise)
            } else {
                thread.load(from, otherwise)
            }
        }
    }

    /// Stores a pack of a tensor that is written once.
    ///
    /// # Safety
    /// As for [`Thread::store`].
    pub(crate) unsafe fn store_once(self, to: Target, pack: Pack) {
        let (thread, streams) = (self.thread, self.needs().streams);
        // SAFETY: the caller's promise.
        unsafe { if streams { thread.store_streaming(to, pack) } else { thread.store(to, pack) } }
    }
}

impl<T: Thread, E: Element, const K: usize> Tile<T, E, K> {
    /// Loads this thread's packs, and returns zeros for those outside the row.
    pub(crate) fn load(self, rows: Rows) -> [Pack; K] {
        let first = self.first_pack(rows, 1);
        // SAFETY: an enabled target lies within the tensor.
        from_fn(|k| unsafe { self.cx.load_once(self.pack(first, 1, k), Pack::ZERO) })
    }

    /// The address of the warp's first pack.
    pub(crate) fn start_of_warp(self, rows: Rows) -> Address {
        self.first_pack(rows, 1).wrapping_sub((self.lane * PACK_BYTES).into())
    }

    /// Loads this thread's packs of an addend that the call may lack. Absent packs are negative
    /// zeros, which change no sum.
    pub(crate) fn load_addend(self, rows: Rows) -> [Pack; K] {
        let from = |k| self.pack(self.first_pack(rows, 1), 1, k).only_if(rows.address != 0);
        // SAFETY: an enabled target lies within the tensor.
        from_fn(|k| unsafe { self.cx.load_once(from(k), E::IDENTITY) })
    }

    /// Like [`Self::load_addend`], for a tensor in the precision of the sums.
    pub(crate) fn load_residual(self, rows: Rows) -> [Elements; K] {
        let (width, is_f32) = (self.sums().packs(), self.sums().is_f32);
        let (tile, first) = (self.of_residual(), self.first_pack(rows, width));
        let from = |k| tile.pack(first, width, k).only_if(rows.address != 0);
        // SAFETY: an enabled target lies within the tensor.
        let load =
            |at| unsafe { self.cx.load_once(at, Pack::select(is_f32, F32::IDENTITY, E::IDENTITY)) };
        from_fn(|k| Elements(halves(from(k), is_f32).map(load)))
    }

    /// Loads this thread's packs of an operand that has one row for all tokens.
    pub(crate) fn load_row(self, row: Address) -> [Pack; K] {
        let first = row + self.offset_in_row(self.position(0));
        // SAFETY: an enabled target lies within the row.
        from_fn(|k| unsafe { self.cx.thread.load(self.pack(first, 1, k), Pack::ZERO) })
    }

    /// Like [`Self::load_row`], for a row in the precision of the weights.
    pub(crate) fn load_weights(self, row: Address) -> [Elements; K] {
        let (width, is_f32) = (self.weights().packs(), self.weights().is_f32);
        let first = row + u64::from(width) * self.offset_in_row(self.position(0));
        // SAFETY: an enabled target lies within the row.
        let load = |at| unsafe { self.cx.thread.load(at, Pack::ZERO) };
        from_fn(|k| Elements(halves(self.pack(first, width, k), is_f32).map(load)))
    }

    /// Writes this thread's packs, if the call has the tensor.
    pub(crate) fn store(self, rows: Rows, packs: [Pack; K]) {
        for k in 0..K {
            let to = self.pack(self.first_pack(rows, 1), 1, k).only_if(rows.address != 0);
            // SAFETY: an enabled target lies within the tensor.
            unsafe { self.cx.store_once(to, packs[k]) };
        }
    }

    /// Like [`Self::store`], for a tensor in the precision of the sums.
    pub(crate) fn store_residual(self, rows: Rows, residual: [Elements; K]) {
        let (width, is_f32) = (self.sums().packs(), self.sums().is_f32);
        for k in 0..K {
            let first = self.of_residual().pack(self.first_pack(rows, width), width, k);
            let to = halves(first.only_if(rows.address != 0), is_f32);
            // SAFETY: an enabled target lies within the tensor.
            (0..2).for_each(|half| unsafe { self.cx.store_once(to[half], residual[k].0[half]) });
        }
    }

    /// Starts fetching the whole tile, if the call has the tensor and the tile is whole packs. `width` is 2
    /// for an f32 tensor beside 16-bit rows, and otherwise 1.
    pub(crate) fn prefetch(self, rows: Rows, width: u32) {
        let start = self.address(rows, width, 0, self.offset_of(0));
        if (rows.address != 0) & rows.is_aligned() & (self.len != 0) & (self.missing_bytes() == 0) {
            // SAFETY: the packs lie within the tensor.
            unsafe { self.cx.thread.prefetch(start, width * self.len * PACK_BYTES) };
        }
    }

    fn first_pack(self, rows: Rows, width: u32) -> Address {
        self.address(rows, width, self.position(0), self.offset)
    }

    /// The address of the pack at `position`, whose offset in a contiguous tensor is `offset`.
    fn address(self, rows: Rows, width: u32, position: u32, offset: u64) -> Address {
        let (row, width) = (u64::from(self.row) * u64::from(rows.stride), u64::from(width));
        let offset = match self.cx.has(Stages::STRIDED) {
            true => row.wrapping_add(width * self.offset_in_row(position)),
            false => width * offset,
        };
        // The host biases a share's address as if the whole tensor were there, so this may wrap.
        rows.address.wrapping_add(offset)
    }

    fn pack(self, first: Address, width: u32, k: usize) -> Target {
        Target::when(self.holds(k), first.wrapping_add(k as u64 * u64::from(width * RUN_BYTES)))
    }
}

/// The targets of the two packs of eight f32. A branch would put the elements in local memory.
fn halves(first: Target, is_f32: bool) -> [Target; 2] {
    [first, Target::when(first.enabled & is_f32, first.address.wrapping_add(PACK_BYTES.into()))]
}
