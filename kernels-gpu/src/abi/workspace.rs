//! The layout of a rank's workspace: the memory that its peers read and write.
//!
//! ```text
//! alarm, a fault record for each rank
//! two sets of slots for admission, each with a slot for each rank
//! for each channel: two sets of header slots, each with a slot for each rank
//! for each channel: a spare word for each run of its two flagged buffers
//! for each channel: three Lamport buffers, each of rows that hold a run from each rank
//! for each channel: two staging buffers, the ring of addends, the ring of sums
//! ```
//!
//! In host memory, two flagged buffers for each channel replace the last two lines. Reads of one
//! cache line cross the bus one after another, so there each channel also has an alarm of its own,
//! and the two packs of a header lie on different cache lines.
//!
//! A fresh workspace is the sentinel in every word. Offsets are the same on every rank.

use super::fault::{HEADER_BYTES, RECORD_BYTES};
use super::kernel::{MAX_CHANNELS, MAX_CLUSTER_SIZE, MAX_WORLD};
use super::needs::{Adder, Buffers, MAX_TILE_PACKS, Needs, STAGING_PACKS};
use super::{PACK_BYTES, WARP_SIZE};

/// Parts that different threads write start on different cache lines.
pub const LINE_BYTES: u32 = 128;
/// The number of packs in a cache line.
pub const LINE_PACKS: u32 = LINE_BYTES / PACK_BYTES;
/// The size of a *run*: 32 adjacent packs of a row, one to each lane of a warp.
pub const RUN_BYTES: u32 = WARP_SIZE * PACK_BYTES;

/// One buffer is being filled, the previous one cleared, and a fast peer may be filling the next.
pub const LAMPORT_BUFFERS: u32 = 3;
/// The first channels have Lamport buffers for the widest row. One cluster's worth is enough.
pub const WIDE_CHANNELS: u32 = MAX_CLUSTER_SIZE;
pub(crate) const FLAGGED_BYTES: u32 = MAX_TILE_PACKS * PACK_BYTES;
/// The number of tiles that a ring holds.
pub const RING_DEPTH: u32 = 4;

/// The most channels in host memory.
pub const HOST_CHANNELS: u32 = 64;
const _: () = assert!(3 * HOST_CHANNELS <= MAX_CHANNELS, "their headers and alarms need room");

/// Any rank overwrites this word to stop the workspace's rank. See also [`channel_alarm`].
pub const ALARM: u32 = 0;
const VOTES: u32 = record(MAX_WORLD).next_multiple_of(LINE_BYTES);
const HEADERS: u32 = vote(2, 0).next_multiple_of(LINE_BYTES);

/// The record of the fault that `rank` saw.
pub const fn record(rank: u32) -> u32 {
    LINE_BYTES + rank * RECORD_BYTES
}

/// The slot for a vote on admission from `sender`, in set 0 or 1.
pub const fn vote(set: u32, sender: u32) -> u32 {
    VOTES + (set * MAX_WORLD + sender) * PACK_BYTES
}

/// A channel's slot for the header from `sender`, in the first of its two sets.
pub const fn header(world_size: u32, channel: u32, sender: u32) -> u32 {
    HEADERS + 2 * channel * header_set_bytes(world_size) + sender * HEADER_BYTES
}

/// In host memory: the distance from the first pack of a header to the second.
pub const fn header_spread(world_size: u32) -> u32 {
    header(world_size, HOST_CHANNELS, 0) - HEADERS
}

/// In host memory: the channel's own alarm word, which it reads instead of [`ALARM`].
pub const fn channel_alarm(world_size: u32, channel: u32) -> u32 {
    header(world_size, 2 * HOST_CHANNELS + channel, 0)
}

/// The spare word of the run at `offset` in a channel's flagged buffer 0 or 1.
pub const fn spare(world_size: u32, channel: u32, buffer: u32, offset: u32) -> u32 {
    let run = ((2 * channel + buffer) * FLAGGED_BYTES + offset) / RUN_BYTES;
    header(world_size, MAX_CHANNELS, 0) + 4 * run
}

const fn first_buffer(world_size: u32) -> u32 {
    spare(world_size, MAX_CHANNELS, 0, 0)
}

/// The size of a set of header slots.
pub const fn header_set_bytes(world_size: u32) -> u32 {
    (world_size * HEADER_BYTES).next_multiple_of(LINE_BYTES)
}

/// The longest tile of a registered input in two stages, which needs only the ring of sums. From
/// four ranks on, a rank's slice is short enough for tiles of twice the usual length.
pub const fn longest_registered_tile(world_size: u32) -> u32 {
    if world_size >= 4 { 2 * MAX_TILE_PACKS } else { MAX_TILE_PACKS }
}

/// The longest tile whose sums in f32 fit in the ring of sums.
pub fn longest_tile_of_f32_sums(world_size: u32) -> u32 {
    (slice_lines(world_size) / 2 * world_size * LINE_PACKS).min(MAX_TILE_PACKS)
}

/// The cache lines that the ring of sums has for a rank's slice of one tile.
const fn slice_lines(world_size: u32) -> u32 {
    longest_registered_tile(world_size).div_ceil(world_size * LINE_PACKS)
}

/// The offsets that depend on the configuration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Layout {
    /// The size of one Lamport buffer in an ordinary channel, and in a wide channel.
    narrow_bytes: u32,
    wide_bytes: u32,
    /// The offset of the first channel's staging buffers and rings, and the channels' stride.
    pull_start: u32,
    pull_bytes: u32,
}

impl Layout {
    /// A layout whose wide channels hold a tile of `widest_tile` packs for any algorithm, with sums
    /// of at most `sum_packs` packs each.
    pub fn new(world_size: u32, channels: u32, widest_tile: u32, sum_packs: u32) -> Self {
        let bytes = |adder, packs: u32| {
            let (needs, runs) = (Needs::new(Buffers::Lamport, adder), packs.div_ceil(WARP_SIZE));
            needs.lamport_rows(runs, runs.div_ceil(world_size), sum_packs) * world_size * RUN_BYTES
        };
        let narrow_bytes = bytes(Adder::RunOwner, STAGING_PACKS);
        let wide_bytes =
            bytes(Adder::EveryRank, widest_tile).max(bytes(Adder::RunOwner, widest_tile));
        let rings = RING_DEPTH * (MAX_TILE_PACKS + slice_lines(world_size) * LINE_PACKS);
        let layout = Self {
            narrow_bytes,
            wide_bytes: wide_bytes.max(narrow_bytes),
            pull_start: 0,
            pull_bytes: (2 * STAGING_PACKS + rings) * PACK_BYTES,
        };
        Self { pull_start: layout.lamport_buffers(world_size, channels), ..layout }
    }

    /// A layout for host memory, which has only [flagged buffers](Self::flagged_buffer).
    pub const fn in_host_memory(world_size: u32) -> Self {
        let pull_start = first_buffer(world_size);
        Self { narrow_bytes: 0, wide_bytes: 0, pull_start, pull_bytes: 2 * FLAGGED_BYTES }
    }

    pub(crate) const fn is_in_host_memory(self) -> bool {
        self.narrow_bytes == 0
    }

    /// The size of a workspace with the channels that the layout was made for.
    pub const fn bytes(self, channels: u32) -> u32 {
        let (usual, flagged) = (self.staging_buffer(channels, 0), self.flagged_buffer(channels, 0));
        if self.is_in_host_memory() { flagged } else { usual }
    }

    /// The size of each of a channel's Lamport buffers.
    pub const fn lamport_bytes(self, channel: u32) -> u32 {
        if channel < WIDE_CHANNELS { self.wide_bytes } else { self.narrow_bytes }
    }

    /// The size of an ordinary channel's Lamport buffer. A tile that fills more is not cached.
    pub const fn narrow_bytes(self) -> u32 {
        self.narrow_bytes
    }

    /// The most bytes that a channel keeps in the L2 cache.
    pub const fn cached_bytes(self) -> u32 {
        LAMPORT_BUFFERS * self.narrow_bytes + 2 * STAGING_PACKS * PACK_BYTES
    }

    /// The start of a channel's Lamport buffers, which lie end to end.
    pub fn lamport_buffers(self, world_size: u32, channel: u32) -> u32 {
        let widening = channel.min(WIDE_CHANNELS) * (self.wide_bytes - self.narrow_bytes);
        let before = LAMPORT_BUFFERS * (channel * self.narrow_bytes + widening);
        first_buffer(world_size) + before
    }

    /// The start of a channel's staging buffer 0 or 1.
    pub const fn staging_buffer(self, channel: u32, buffer: u32) -> u32 {
        self.pull_start + channel * self.pull_bytes + buffer * STAGING_PACKS * PACK_BYTES
    }

    /// The start of a channel's flagged buffer 0 or 1. Peers may read it until their next call, so
    /// it lies in the later half of the ring of addends, where no call writes before a handshake.
    pub const fn flagged_buffer(self, channel: u32, buffer: u32) -> u32 {
        self.ring_of_addends(channel) + (RING_DEPTH / 2 + buffer) * FLAGGED_BYTES
    }

    /// The start of a channel's ring of addends.
    pub const fn ring_of_addends(self, channel: u32) -> u32 {
        self.staging_buffer(channel, 2)
    }

    /// The start of a channel's ring of sums. The offset must not depend on the tile's size, since
    /// peers may still be reading here while the next call fills the ring of addends.
    pub const fn ring_of_sums(self, channel: u32) -> u32 {
        self.ring_of_addends(channel) + RING_DEPTH * MAX_TILE_PACKS * PACK_BYTES
    }
}
