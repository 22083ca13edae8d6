//! What an algorithm asks of the workspace and of the code below it, as one constant each.

/// The part of the workspace that an algorithm's packs go through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Buffers {
    /// Slots in the receiver's memory, which it polls.
    Lamport,
    /// Buffers in the sender's memory, which peers read within the round.
    Staging,
    /// Rings in the sender's memory, or its registered input, which peers read rounds later.
    Ring,
    /// Buffers in the sender's memory, which peers read after its flag. Host memory has only these.
    Flagged,
    /// The rank's own scratch memory, which the copy engines fill before the kernel starts.
    Copied,
}

/// Which rank adds up a pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Adder {
    /// Every rank adds all of every tile.
    EveryRank,
    /// The runs of a tile are dealt to the ranks.
    RunOwner,
    /// Each row belongs to one rank.
    RowOwner,
    /// No rank adds: packs are only copied.
    Nobody,
    /// Each rank sends one pack that summarises its part of a row, and every rank combines those.
    Summaries,
}

/// The needs of one algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Needs {
    /// The buffers that the packs go through.
    pub buffers: Buffers,
    /// Which rank adds the packs.
    pub adder: Adder,
    /// Whether results travel back to every rank in a second hop.
    pub has_second_hop: bool,
    /// Whether a block takes a [band](super::bands) of rows in each round, instead of one row.
    pub has_bands: bool,
    /// Whether each row's owner sends its residual to the other ranks, which lack it.
    pub shares_residual: bool,
    /// Whether tensors bypass the L2 cache. Long ones should, but short ones help the next kernel.
    pub streams: bool,
    /// Whether the buffers have room for sums in f32.
    pub holds_f32_sums: bool,
    /// The most packs in a tile that is copied to the buffers. A registered input may have more.
    pub longest_tile: u32,
    /// Whether packs are compressed on their way, which only flagged buffers can do.
    pub compresses: bool,
}

/// The most threads of a block that carry data.
pub const MAX_DATA_THREADS: u32 = 512;
/// The most packs in a tile that goes through a staging buffer.
pub const STAGING_PACKS: u32 = 2 * MAX_DATA_THREADS;
/// The most packs in a tile that goes through any other buffer.
pub const MAX_TILE_PACKS: u32 = 4 * MAX_DATA_THREADS;

impl Needs {
    /// The usual needs of an algorithm with these buffers and this adder.
    pub const fn new(buffers: Buffers, adder: Adder) -> Self {
        let is_staged = matches!(buffers, Buffers::Staging);
        Self {
            buffers,
            adder,
            has_second_hop: matches!(adder, Adder::RunOwner),
            has_bands: false,
            shares_residual: false,
            streams: matches!(buffers, Buffers::Ring | Buffers::Copied),
            holds_f32_sums: true,
            longest_tile: if is_staged { STAGING_PACKS } else { MAX_TILE_PACKS },
            compresses: false,
        }
    }

    /// The most threads that carry data. Compression needs the registers of a smaller block.
    pub fn most_data_threads(self) -> u32 {
        if self.compresses { MAX_DATA_THREADS / 2 } else { MAX_DATA_THREADS }
    }

    /// Whether the packs are bytes of any type.
    pub fn moves_bytes(self) -> bool {
        self.adder == Adder::Nobody
    }

    /// Whether the algorithm stores the same pack to every peer, which one multicast can do.
    pub fn broadcasts(self) -> bool {
        self.buffers == Buffers::Lamport && (self.adder != Adder::RowOwner || self.has_second_hop)
    }

    /// How many rows of a Lamport buffer a tile of `runs` fills. A row has a run from each rank.
    /// `groups` is `runs` over the world size, rounded up, and one sum takes `sum_packs` packs.
    pub fn lamport_rows(self, runs: u32, groups: u32, sum_packs: u32) -> u32 {
        match self.adder {
            _ if self.buffers != Buffers::Lamport => 0,
            Adder::EveryRank if self.shares_residual => (1 + sum_packs) * runs,
            Adder::EveryRank | Adder::RowOwner => runs,
            // Each run has a second row, for the bits that the sentinel would hide.
            Adder::Nobody => 2 * runs,
            Adder::Summaries => 1,
            // A group has one row for its addends, and `sum_packs` rows for its sums.
            Adder::RunOwner => (1 + sum_packs) * groups,
        }
    }
}
