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

/// The job of a warp.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// Carries packs.
    Data,
    /// Holds the block's turn, shakes hands with the peers and reports faults.
    Control,
    /// In a kernel of one round, clears the Lamport buffer of the previous call.
    Clearing,
}

/// A thread's indices in the launch, and the launch's arguments.
pub(crate) struct Position<T> {
    /// The hardware. Strong accesses stay in the L2 cache, unless the call turns that off.
    pub thread: T,
    pub args: Ref<Args>,
    pub kernel: &'static Kernel,
    pub world_size: u32,
    rank: u32,
    pub warp: u32,
    pub lane: u32,
    /// The block's index in the grid. A block talks only to the same channel of the other ranks.
    pub channel: u32,
    /// The channel of the call's first block: 0, unless other calls share the launch.
    first_channel: u32,
    cluster: u32,
}

/// A reference to a thread's [`Position`]. One exists only in a valid launch, so the addresses that
/// are derived from it are valid too.
pub(crate) type Context<T> = Ref<Position<T>>;

impl<T: Thread> Context<T> {
    /// Runs `body` with this thread's context.
    ///
    /// # Safety
    /// As for [`Entry`](crate::collective::Entry). No copy of the context outlives `body`.
    pub(crate) unsafe fn run(
        thread: T,
        args: &Args,
        kernel: &'static Kernel,
        body: impl FnOnce(Self),
    ) {
        // SAFETY: the caller's promise.
        unsafe { Self::run_from(0, thread, args, kernel, body) }
    }

    /// The same for a call without clusters whose blocks start at `first_channel` of the grid.
    ///
    /// # Safety
    /// As for `run`.
    pub(crate) unsafe fn run_from(
        first_channel: u32,
        thread: T,
        args: &Args,
        kernel: &'static Kernel,
        body: impl FnOnce(Self),
    ) {
        // Without `uniform`, a loop would read the special registers again in every round.
        let held = |value| if kernel.rounds == Rounds::One { value } else { thread.uniform(value) };
        let (cluster, zero) = (thread.cluster_idx(), start_second_fetch(thread, args, kernel));
        let position = Position {
            thread: thread.keeping_in_cache(args.cached_channels != 0),
            // SAFETY: the caller's promise.
            args: unsafe { Ref::new(args) },
            kernel,
            world_size: thread.constants().world_size,
            // Without `opaque`, the rank is compared as half of the 64-bit load that fetched it.
            rank: thread.opaque(args.group.rank.into()) as u32,
            warp: thread.uniform(thread.thread_idx() / WARP_SIZE) | zero,
            lane: thread.thread_idx() % WARP_SIZE,
            channel: held(cluster * args.tiling.cluster_size + thread.block_in_cluster()),
            first_channel,
            cluster: held(cluster - first_channel),
        };
        // SAFETY: the caller's promise.
        body(unsafe { Ref::new(&position) });
    }

    pub(crate) fn rank(self) -> u32 {
        self.rank
    }

    /// Whether `rank` is in the world and is not this rank.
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

    /// Waits for the block's data warps.
    pub(crate) fn sync_data_warps(self) {
        self.thread.barrier::<{ barrier::ROW }>(self.args.tiling.data_threads);
    }

    /// Whether the block is the first of its call.
    pub(crate) fn is_first_block(self) -> bool {
        self.channel == self.first_channel
    }

    /// Whether the block is the last of its call, and so the last to start.
    pub(crate) fn is_last_block(self) -> bool {
        let tiling = &self.args.tiling;
        self.channel + 1 == self.first_channel + tiling.clusters * tiling.cluster_size
    }

    /// The call's number, which differs from that of any call that can run beside it.
    pub(crate) fn call_number(self) -> u32 {
        self.args.call.0[0]
    }

    /// Whether the call has any of `stages`. The driver's compiler folds this to a constant.
    pub(crate) fn has(self, stages: Stages) -> bool {
        self.stages().intersects(stages)
    }

    pub(crate) fn stages(self) -> Stages {
        self.thread.constants().stages & self.kernel.stages
    }

    /// Whether the kernel was loaded to compress. On the device its [`Needs`] never say so.
    pub(crate) fn compresses(self) -> bool {
        self.needs().buffers == Buffers::Flagged && self.thread.constants().compresses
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

    /// The sources but this rank.
    pub(crate) fn other_sources(self) -> impl Iterator<Item = u32> {
        let (first, count, own) = (self.args.spans.root, self.args.spans.sources, self.rank);
        (first..first + count).filter(move |&rank| rank != own)
    }

    /// Whether this rank is a source whose input is its own part of the output.
    pub(crate) fn gathers_in_place(self) -> bool {
        let (args, spans) = (self.args, &self.args.spans);
        let earlier = u64::from(self.rank.wrapping_sub(spans.root));
        args.input == args.sum.wrapping_add(earlier.wrapping_mul(spans.total_bytes))
    }

    /// Whether this rank receives the sum. In a reduce only the root does.
    pub(crate) fn gets_sum(self) -> bool {
        !self.kernel.has_spans || self.is_source(self.rank)
    }

    /// Where ranks own rows, and bands are not deep: whether this rank owns one of the block's band of `round`.
    pub(crate) fn owns(self, round: u32) -> bool {
        self.rank.wrapping_sub(self.row_and_owner(self.row(round), 0).1) < self.band_rows()
    }

    /// Where ranks own rows: the row in a slot of a [band](crate::abi::bands), and its owner.
    pub(super) fn row_and_owner(self, band: u32, slot: u32) -> (u32, u32) {
        let (spans, per_index) = (&self.args.spans, self.args.spans.bands.per_index.max(1));
        let depth = self.band_depth();
        let share = band % per_index * spans.bands.rows + slot / depth;
        let index = (band / per_index).wrapping_mul(depth).wrapping_add(slot % depth);
        let is_past_share = (depth > 1) & (index >= spans.share_rows);
        let row = share.wrapping_mul(spans.share_rows).wrapping_add(index);
        (if is_past_share { u32::MAX } else { row }, spans.root + share)
    }

    /// Where ranks own rows: how many rows a band has of each share.
    pub(super) fn band_depth(self) -> u32 {
        if self.kernel.has_deep_bands() { self.args.spans.bands.depth.max(1) } else { 1 }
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

    /// Whether the peers read this rank's input directly, from registered memory.
    pub(crate) fn is_registered(self) -> bool {
        self.needs().buffers == Buffers::Ring && !self.kernel.has_spans && self.args.registered != 0
    }

    /// Whether the copy engines exchange the addends, so that the kernel talks to no peer.
    pub(crate) fn is_copied(self) -> bool {
        self.needs().buffers == Buffers::Copied
    }

    /// Whether the channel's packs may stay in the L2 cache between calls.
    pub(crate) fn is_cached(self) -> bool {
        self.channel < self.args.cached_channels.into()
    }

    /// The thread, for rings and flagged buffers, which would push the model out of the L2 cache.
    pub(crate) fn uncached(self) -> T {
        self.thread.keeping_in_cache(false)
    }

    /// The number of runs that the block has room for.
    pub(crate) fn tile_runs(self) -> u32 {
        self.data_warps() * self.kernel.packs
    }

    /// The number of tiles that a block takes in a round.
    pub(crate) fn band_rows(self) -> u32 {
        if self.needs().has_bands { self.args.spans.bands.rows.max(1) } else { 1 }
    }

    /// The index of the block's row in a round, or of its band if the algorithm has bands.
    pub(crate) fn row(self, round: u32) -> u32 {
        let first = if self.is_copied() { self.args.copies.first_row } else { 0 };
        round.wrapping_mul(self.args.tiling.clusters).wrapping_add(self.cluster).wrapping_add(first)
    }

    /// Whether the block has a tile in a round. False for the rounds just before the first, whose
    /// numbers and rows wrap around to large values.
    pub(crate) fn has_tile(self, round: u32) -> bool {
        let end = if self.needs().has_bands {
            self.args.spans.bands.count
        } else if self.is_copied() {
            self.args.copies.end_row
        } else {
            self.args.tiling.rows
        };
        if self.is_one_round() { round == 0 } else { self.row(round) < end }
    }

    /// The address of `offset` in the workspace of `rank`.
    pub(crate) fn remote(self, rank: u32, offset: u32) -> Address {
        self.args.group.base + u64::from(offset) + self.distance_to(rank)
    }

    /// The distance from rank 0's workspace to that of `rank`.
    pub(crate) fn distance_to(self, rank: u32) -> u64 {
        u64::from(rank) * u64::from(self.args.group.stride)
    }

    /// The address of `offset` in this rank's workspace.
    pub(crate) fn local(self, offset: u32) -> Address {
        self.remote(self.rank(), offset)
    }

    /// The address of `offset` in this rank's private memory.
    pub(crate) fn private(self, offset: u32) -> Address {
        self.args.private + u64::from(offset)
    }

    /// The quotient and remainder of a small number by the world size.
    pub(crate) fn deal(self, number: u32) -> (u32, u32) {
        // A shift takes fewer registers, for 1, 2, 4 or 8 ranks. The driver cannot fold `ilog2`.
        let log = (0..3).fold(0, |log, i| log + u32::from(self.world_size > 1 << i));
        let quotient = match self.world_size == 1 << log {
            true => number >> log,
            false => self.thread.constants().per_rank.divide(number),
        };
        (quotient, number - quotient * self.world_size)
    }

    /// `count`, in a form that keeps a loop of that length from being unrolled.
    pub(crate) fn rolled(self, count: usize) -> usize {
        if count == 1 { 1 } else { self.thread.opaque(count as u64) as usize }
    }

    /// Visits the first rank of each batch of `size`. The first batch is peeled off the loop, so
    /// that with a constant world size the tests on its ranks fold away.
    pub(crate) fn for_batches_of_ranks(self, size: u32, mut visit: impl FnMut(u32)) {
        visit(0);
        let mut first = size;
        while first < self.world_size {
            visit(first);
            first += size;
        }
    }

    /// Deals the ranks to the lanes of a warp. The last lanes may get numbers past the last rank.
    pub(crate) fn for_ranks_of_lane(self, mut visit: impl FnMut(u32)) {
        self.for_batches_of_ranks(WARP_SIZE, |first| visit(first + self.lane));
    }
}

/// Has the GPU fetch the second part of the [arguments](Args) beside the first, instead of after it, where
/// a call at decode reads both. Returns zero, which the caller must use at once, or the load would be put off.
fn start_second_fetch(thread: impl Thread, args: &Args, kernel: &Kernel) -> u32 {
    let stages = thread.constants().stages & kernel.stages;
    let reads_both = kernel.has_spans || stages.intersects(Stages::IN_SECOND_FETCH);
    // A load into a uniform register would block, and the shuffle in `uniform` cannot read one.
    if reads_both && kernel.rounds == Rounds::One {
        thread.uniform(args.streams.count) >> 31
    } else {
        0
    }
}
