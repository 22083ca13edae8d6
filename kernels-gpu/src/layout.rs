//! What lies where: in a rank's workspace, in a block's shared memory, and on the host's page.
//!
//! ```text
//! workspace = alarm, reporter, a fault record per rank, then a channel per block
//! channel   = tickets, turn, buffer 0, buffer 1, spare header slots, two boards, two rings
//! buffer    = a header slot per rank, then the data slots
//! ```
//!
//! A fresh workspace is the sentinel in every word.

use crate::hardware::WARP_SIZE;
use crate::pack::PACK_BYTES;
use crate::protocol::ring_packs;

/// The most ranks.
pub const MAX_WORLD: u32 = 72;
/// The most blocks in a cluster: the portable limit.
pub const MAX_CLUSTER_SIZE: u32 = 8;
/// The most threads of a block that carry data.
pub const MAX_DATA_THREADS: u32 = 512;
/// The most threads of a block: those, and the control warp.
pub const MAX_BLOCK_THREADS: u32 = MAX_DATA_THREADS + WARP_SIZE;
/// The most packs in a tile that goes through slots or through the ring of addends.
pub const MAX_TILE_PACKS: u32 = 4 * MAX_DATA_THREADS;
/// The most packs in a tile that goes through a board.
pub const BOARD_PACKS: u32 = 2 * MAX_DATA_THREADS;
/// The number of tiles that a ring holds.
pub const RING_DEPTH: u32 = 4;
/// The most packs in a row: 65,536 f32.
pub const MAX_ROW_PACKS: u32 = 16_384;

/// Parts that different threads write start on different cache lines.
const LINE_BYTES: u32 = 128;
/// The size of a [`Record`](crate::protocol::fault::Record).
pub const RECORD_BYTES: u32 = 3 * PACK_BYTES;
const RECORDS_BYTES: u32 = MAX_WORLD * RECORD_BYTES;
const HEADERS_BYTES: u32 = MAX_WORLD * PACK_BYTES;

/// The offsets within a workspace. Every rank has the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Layout {
    buffer_bytes: u32,
    channel_bytes: u32,
}

impl Layout {
    /// Any rank overwrites this word to stop this one.
    pub const ALARM: u32 = 0;
    /// The first block to count on this word reports the rank's fault.
    pub const REPORTER: u32 = LINE_BYTES;
    /// Within a channel, the counter of tickets.
    pub const TICKETS: u32 = 0;
    /// Within a channel, the word that says whose turn it is.
    pub const TURN: u32 = LINE_BYTES / 2;
    /// Within a channel, buffer 0's first data slot.
    pub const DATA: u32 = LINE_BYTES + HEADERS_BYTES;
    /// In place of a buffer: the spare header slots, which lie where a third buffer's would.
    pub const SPARE: u32 = 2;
    const RECORDS: u32 = 2 * LINE_BYTES;
    const CHANNELS: u32 = (Self::RECORDS + RECORDS_BYTES).next_multiple_of(LINE_BYTES);

    /// A layout with at least this many data slots in each buffer.
    pub const fn new(slots: u32, world_size: u32) -> Self {
        let buffer_bytes = (HEADERS_BYTES + slots * PACK_BYTES).next_multiple_of(LINE_BYTES);
        let rings = Self { buffer_bytes, channel_bytes: 0 }.rings();
        Self { buffer_bytes, channel_bytes: rings + ring_packs(world_size) * PACK_BYTES }
    }

    /// The number of data slots in a buffer.
    pub const fn slots(self) -> u32 {
        (self.buffer_bytes - HEADERS_BYTES) / PACK_BYTES
    }

    /// The size of a workspace with this many channels.
    pub const fn bytes(self, channels: u32) -> u32 {
        self.channel(channels)
    }

    /// The number of channels that fit in a workspace of this size.
    pub const fn channels_in(self, bytes: u32) -> u32 {
        (bytes - Self::CHANNELS) / self.channel_bytes
    }

    /// The record of the fault that `rank` saw.
    pub const fn record(rank: u32) -> u32 {
        Self::RECORDS + rank * RECORD_BYTES
    }

    /// The start of a block's channel.
    pub const fn channel(self, block: u32) -> u32 {
        Self::CHANNELS + block * self.channel_bytes
    }

    /// Within a channel, buffer 0's slot for the header from `rank`.
    pub const fn header(rank: u32) -> u32 {
        LINE_BYTES + rank * PACK_BYTES
    }

    /// From a slot of buffer 0 to the same slot of `buffer`.
    pub const fn distance_to(self, buffer: u32) -> u64 {
        buffer as u64 * self.buffer_bytes as u64
    }

    /// Within a channel, the start of a board.
    pub const fn board(self, board: u32) -> u32 {
        LINE_BYTES + 2 * self.buffer_bytes + HEADERS_BYTES + board * BOARD_PACKS * PACK_BYTES
    }

    /// Within a channel, the start of the rings: that of addends, then that of sums.
    pub const fn rings(self) -> u32 {
        self.board(2)
    }
}

/// The offsets within a block's shared memory. Rounds alternate between two of each array.
pub mod shared {
    use super::{MAX_DATA_THREADS, MAX_ROW_PACKS, WARP_SIZE};

    /// The block's ticket for its channel.
    pub const TICKET: u32 = 0;
    /// Not zero once a thread has voted against a verdict.
    pub const VOTES: u32 = 4;
    /// The mbarrier that counts the runs' maxima.
    pub const MAXIMA_MBARRIER: u32 = 8;
    const MBARRIERS: u32 = 16;
    const RUN_SUMS: u32 = 32;
    const RUN_SUMS_BYTES: u32 = MAX_ROW_PACKS / WARP_SIZE * 4;
    const RUN_MAXIMA: u32 = RUN_SUMS + 2 * RUN_SUMS_BYTES;
    /// Not zero once a thread has found that it is not the block's turn.
    pub const MISSED_TURN: u32 = RUN_MAXIMA + 2 * RUN_SUMS_BYTES;
    const SINKS: u32 = MISSED_TURN + 4;
    /// The size of it all.
    pub const BYTES: u32 = sink(MAX_DATA_THREADS);

    /// A data thread's word that nobody reads.
    pub const fn sink(thread: u32) -> u32 {
        SINKS + thread * 4
    }

    /// The mbarrier that counts a round's run sums.
    pub const fn mbarrier(round: u32) -> u32 {
        MBARRIERS + round % 2 * 8
    }

    /// The sum of squares of one run of the round's row.
    pub const fn run_sum(round: u32, run: u32) -> u32 {
        RUN_SUMS + round % 2 * RUN_SUMS_BYTES + run * 4
    }

    /// The largest magnitude in the group at one of the two ends of a run.
    pub const fn run_max(end: u32, run: u32) -> u32 {
        RUN_MAXIMA + end * RUN_SUMS_BYTES + run * 4
    }
}

/// The offsets within the host memory through which a rank's host and kernels talk while they run.
/// Like a workspace, it starts as the sentinel in every word.
pub mod host_page {
    use super::{LINE_BYTES, RECORD_BYTES, RECORDS_BYTES};

    /// The host overwrites this word to end every wait.
    pub const ABORT: u32 = 0;
    /// A kernel overwrites this word once it has copied the records here.
    pub const REPORTED: u32 = LINE_BYTES;
    const RECORDS: u32 = 2 * LINE_BYTES;
    /// The size of it all.
    pub const BYTES: u32 = RECORDS + RECORDS_BYTES;

    /// The copy of the record of `rank`.
    pub const fn record(rank: u32) -> u32 {
        RECORDS + rank * RECORD_BYTES
    }
}

const _: () = assert!(HEADERS_BYTES.is_multiple_of(LINE_BYTES), "data slots start on a line");
