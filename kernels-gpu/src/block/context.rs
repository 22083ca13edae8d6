//! A thread together with its launch's arguments.

use crate::abi::args::Args;
use crate::abi::fault::Header;
use crate::abi::kernel::{Kernel, Rounds};
use crate::abi::layout::barrier;
use crate::abi::needs::{Buffers, Needs};
use crate::abi::spans::Operation;
use crate::abi::stages::Stages;
use crate::abi::{Address, WARP_SIZE};
use crate::hardware::{Ref, Thread};

/// What a warp is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// It carries packs.
    Data,
    /// It holds the block's turn, shakes hands with the peers and reports faults.
    Control,
    /// In a kernel of one round, it clears the Lamport buffer of the call before.
    Clearing,
}

/// Where a thread stands in a collective.
pub(crate) struct Position<T> {
    /// Its strong accesses keep their lines in the L2 cache, unless that is turned off.
    pub thread: T,
    pub args: Ref<Args>,
    pub kernel: &'static Kernel,
    pub world_size: u32,
    rank: u32,
    pub warp: u32,
    pub lane: u32,
    /// The block's index in the grid. A block talks only to the same channel of the other ranks.
    pub channel: u32,
    cluster: u32,
}

/// A thread's [`Position`]. Its existence proves that the launch is valid, so the addresses derived
/// from it are too.
pub(crate) type Context<T> = Ref<Position<T>>;

impl<T: Thread> Context<T> {
    /// Runs `kernel`'s `body`.
    ///
    /// # Safety
    /// As for [`Entry`](crate::collective::Entry). No copy of the context outlives `body`.
    pub(crate) unsafe fn run(
        thread: T,
        args: &Args,
        kernel: &'static Kernel,
        body: impl FnOnce(Self),
    ) {
        // A loop would otherwise read the special registers again in every round.
        let held = |value| if kernel.rounds == Rounds::One { value } else { thread.uniform(value) };
        let cluster = thread.cluster_idx();
        let position = Position {
            thread: thread.keeping_in_cache(args.cached_channels != 0),
            // SAFETY: the caller's promise.
            args: unsafe { Ref::new(args) },
            kernel,
            world_size: thread.constants().world_size,
            // Or else it is compared as half of the 64 bits that it was loaded with.
            rank: thread.opaque(args.group.rank.into()) as u32,
            warp: thread.uniform(thread.thread_idx() / WARP_SIZE),
            lane: thread.thread_idx() % WARP_SIZE,
            channel: held(cluster * args.tiling.cluster_size + thread.block_in_cluster()),
            cluster: held(cluster),
        };
        // SAFETY: the caller's promise.
        body(unsafe { Ref::new(&position) });
    }

    pub(crate) fn rank(self) -> u32 {
        self.rank
    }

    /// Whether a number is that of another rank.
    pub(crate) fn is_peer(self, rank: u32) -> bool {
        (rank != self.rank) & (rank < self.world_size)
    }

    pub(crate) fn header(self) -> Header {
        let header = Header::new(self.args.call, self.args.label);
        if self.kernel.has_spans { header.with_spans(self.args.spans.header) } else { header }
    }

    /// Waits for every warp of the block.
    pub(crate) fn sync_block(self) {
        let threads = self.kernel.block_threads(self.args.tiling.data_threads);
        self.thread.barrier::<{ barrier::BLOCK }>(threads);
    }

    /// Whether the block is the last of its grid, and so the last to start.
    pub(crate) fn is_last_block(self) -> bool {
        self.channel + 1 == self.args.tiling.clusters * self.args.tiling.cluster_size
    }

    /// Tells the call from any other that can run beside it.
    pub(crate) fn call_number(self) -> u32 {
        self.args.call.0[0]
    }

    /// Whether the call has any of these optional stages. To the driver's compiler it is a constant.
    pub(crate) fn has(self, stages: Stages) -> bool {
        self.stages().intersects(stages)
    }

    pub(crate) fn has_more_than_norm(self) -> bool {
        self.stages().has_more_than_norm()
    }

    pub(crate) fn stages(self) -> Stages {
        self.thread.constants().stages & self.kernel.stages
    }

    pub(crate) fn needs(self) -> Needs {
        self.kernel.needs
    }

    /// How the ranks' values are combined.
    pub(crate) fn operation(self) -> Operation {
        if self.kernel.has_operation { self.args.spans.operation } else { Operation::Sum }
    }

    /// Whether a rank's input is among those that are gathered.
    pub(crate) fn is_source(self, rank: u32) -> bool {
        rank.wrapping_sub(self.args.spans.root) < self.args.spans.sources
    }

    /// Whether this rank gets a sum that all help to make. Of a reduce only the root does.
    pub(crate) fn gets_sum(self) -> bool {
        !self.kernel.has_spans || self.is_source(self.rank)
    }

    /// In a collective with owners: whether this rank adds the block's row of a round.
    pub(crate) fn owns(self, round: u32) -> bool {
        self.row_and_owner(self.row(round), 0).1 == self.rank
    }

    /// In a collective with owners: the row in a slot of a [band](crate::abi::bands), and its owner.
    pub(super) fn row_and_owner(self, band: u32, slot: u32) -> (u32, u32) {
        let (spans, per_index) = (&self.args.spans, self.args.spans.bands.per_index.max(1));
        let share = band % per_index * spans.bands.rows + slot;
        (share.wrapping_mul(spans.share_rows).wrapping_add(band / per_index), spans.root + share)
    }

    pub(crate) fn data_warps(self) -> u32 {
        self.args.tiling.data_threads / WARP_SIZE
    }

    pub(crate) fn role(self) -> Role {
        if self.warp < self.data_warps() {
            Role::Data
        } else if self.is_one_round() && self.warp > self.data_warps() {
            Role::Clearing
        } else {
            Role::Control
        }
    }

    pub(crate) fn is_one_round(self) -> bool {
        self.kernel.rounds == Rounds::One
    }

    /// Whether the peers read this rank's input where it lies.
    pub(crate) fn is_registered(self) -> bool {
        self.needs().buffers == Buffers::Ring && !self.kernel.has_spans && self.args.registered != 0
    }

    /// Whether the channel's packs may stay in the L2 cache between calls.
    pub(crate) fn is_cached(self) -> bool {
        self.channel < self.args.cached_channels.into()
    }

    /// The number of runs that the block has room for.
    pub(crate) fn tile_runs(self) -> u32 {
        self.data_warps() * self.kernel.packs
    }

    /// The number of tiles that a block takes in a round.
    pub(crate) fn band_rows(self) -> u32 {
        if self.needs().has_bands { self.args.spans.bands.rows.max(1) } else { 1 }
    }

    /// The row of the block's tile in a round, or its band.
    pub(crate) fn row(self, round: u32) -> u32 {
        round.wrapping_mul(self.args.tiling.clusters).wrapping_add(self.cluster)
    }

    /// Whether the block has a tile in a round. Rounds just before the first wrap around, and so
    /// do their rows.
    pub(crate) fn has_tile(self, round: u32) -> bool {
        let end = if self.needs().has_bands {
            self.args.spans.bands.count
        } else {
            self.args.tiling.rows
        };
        if self.is_one_round() { round == 0 } else { self.row(round) < end }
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

    /// An offset in this rank's private memory.
    pub(crate) fn private(self, offset: u32) -> Address {
        self.args.private + u64::from(offset)
    }

    /// The quotient and remainder of a small number by the world size.
    pub(crate) fn deal(self, number: u32) -> (u32, u32) {
        // The usual world sizes get a shift, which takes fewer registers. The driver folds no logarithm.
        let log = (0..3).fold(0, |log, i| log + u32::from(self.world_size > 1 << i));
        let quotient = match self.world_size == 1 << log {
            true => number >> log,
            false => self.thread.constants().per_rank.divide(number),
        };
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
        self.for_batches_of_ranks(WARP_SIZE, |first| visit(first + self.lane));
    }
}
