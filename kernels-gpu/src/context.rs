//! A thread together with its launch's arguments.

use crate::args::Args;
use crate::hardware::{Address, Target, Thread, WARP_SIZE};
use crate::pack::Pack;
use crate::stages::Stages;

/// Where a thread stands in an all-reduce. Its existence proves that the launch is valid, so the
/// addresses derived from it are too.
#[derive(Clone, Copy)]
pub struct Context<'a, T> {
    pub(crate) thread: T,
    pub(crate) args: &'a Args,
    pub(crate) world_size: u32,
    pub(crate) warp: u32,
    pub(crate) lane: u32,
    /// The offset of the block's channel. A block talks only to the blocks of the same index on
    /// the other ranks.
    pub(crate) channel: u32,
    cluster: u32,
    /// Whether the tensors are long, and should leave the L2 cache to the exchange. Short ones stay
    /// in it, for the next kernel.
    streams: bool,
}

impl<'a, T: Thread> Context<'a, T> {
    /// # Safety
    /// As for [`all_reduce`](crate::kernel::all_reduce).
    pub(crate) unsafe fn new(thread: T, args: &'a Args, streams: bool) -> Self {
        let world_size = thread.world_size(args.group.world_size);
        let warp = thread.uniform(thread.thread_idx() / WARP_SIZE);
        let channel = thread.uniform(args.group.layout.channel(thread.block_idx()));
        Self {
            thread,
            args,
            streams,
            world_size,
            warp,
            lane: thread.thread_idx() % WARP_SIZE,
            channel,
            cluster: thread.uniform(thread.cluster_idx()),
        }
    }

    pub(crate) fn rank(self) -> u32 {
        self.args.group.rank
    }

    pub(crate) fn lane(self) -> u32 {
        self.lane
    }

    /// Whether the call has any of these optional stages. To the driver's compiler it is a constant.
    pub(crate) fn has(self, stages: Stages) -> bool {
        self.thread.stages(self.args.staged.stages).has(stages)
    }

    pub(crate) fn is_control_warp(self) -> bool {
        self.warp * WARP_SIZE >= self.args.tiling.data_threads
    }

    /// Whether the peers can read this rank's input where it lies.
    pub(crate) fn is_registered(self) -> bool {
        self.args.registered != 0
    }

    /// The row of the block's tile in a round.
    pub(crate) fn row(self, round: u32) -> u32 {
        round.wrapping_mul(self.args.tiling.clusters).wrapping_add(self.cluster)
    }

    /// Whether the block has a tile in a round. Rounds just before the first wrap around, and so
    /// do their rows.
    pub(crate) fn has_tile(self, round: u32) -> bool {
        self.row(round) < self.args.tiling.rows
    }

    /// Loads a pack of a tensor that is read once.
    ///
    /// # Safety
    /// As for [`Thread::load`].
    pub(crate) unsafe fn load_once(self, from: Target, otherwise: Pack) -> Pack {
        let load = if self.streams { T::load_streaming } else { T::load };
        // SAFETY: the caller's promise.
        unsafe { load(self.thread, from, otherwise) }
    }

    /// Stores a pack of an output.
    ///
    /// # Safety
    /// As for [`Thread::store`].
    pub(crate) unsafe fn store_once(self, to: Target, pack: Pack) {
        let store = if self.streams { T::store_streaming } else { T::store };
        // SAFETY: the caller's promise.
        unsafe { store(self.thread, to, pack) }
    }

    /// An offset in the workspace of `rank`.
    pub(crate) fn remote(self, rank: u32, offset: u32) -> Address {
        self.args.group.base + u64::from(offset) + self.distance_to(rank)
    }

    /// From a place in rank 0's workspace to the same place in that of `rank`.
    pub(crate) fn distance_to(self, rank: u32) -> u64 {
        u64::from(rank) * u64::from(self.args.group.stride)
    }

    /// An offset in this rank's workspace.
    pub(crate) fn local(self, offset: u32) -> Address {
        self.remote(self.rank(), offset)
    }

    /// An offset on the host's page.
    pub(crate) fn on_host(self, offset: u32) -> Address {
        self.args.group.host_page + u64::from(offset)
    }

    /// The quotient and remainder of a small number by the world size.
    pub(crate) fn deal(self, number: u32) -> (u32, u32) {
        let quotient = self.args.group.per_rank.divide(number);
        (quotient, number - quotient * self.world_size)
    }

    /// Visits the first rank of each batch of `size`. The first batch stands outside the loop, so
    /// that with a constant world size the tests on its ranks fold away.
    pub(crate) fn for_batches_of_ranks(self, size: u32, mut visit: impl FnMut(u32)) {
        visit(0);
        let mut first = size;
        while first < self.world_size {
            visit(first);
            first += size;
        }
    }

    /// Deals the ranks to the lanes of a warp. The last lanes may get numbers that are no rank.
    pub(crate) fn for_ranks_of_lane(self, mut visit: impl FnMut(u32)) {
        self.for_batches_of_ranks(WARP_SIZE, |first| visit(first + self.lane()));
    }
}
