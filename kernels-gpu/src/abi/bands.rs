//! How scatters, gathers and summaries deal their rows to blocks.
//!
//! A block takes a *band* of rows in each round, so that one handshake serves a whole buffer. Where
//! ranks own shares, a band holds row `i` of several shares, whose owners then all add at the same
//! time. The next bands hold row `i` of the other shares, which keeps every link busy.

use super::WARP_SIZE;
use super::needs::MAX_TILE_PACKS;

/// The bands of a call.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Bands {
    /// The number of rows in a band. Some may lie past the tensor's end.
    pub(crate) rows: u32,
    /// How many bands it takes to hold row `i` of every rank's share.
    pub(crate) per_index: u32,
    /// The number of bands: at least one for each cluster.
    pub(crate) count: u32,
}

impl Bands {
    /// Bands of adjacent rows, for a call in which no rank owns any.
    pub fn adjacent(all_rows: u32, clusters: u32, tile_packs: u32) -> Self {
        let rows = most_rows(all_rows, clusters, tile_packs);
        Self { rows, per_index: 1, count: all_rows.div_ceil(rows) }
    }

    /// Bands of adjacent rows that are each reduced to one pack. They take as few rounds as a lane for
    /// each row allows. The clusters must be [`Self::clusters_of_summaries`].
    pub fn of_summaries(all_rows: u32, clusters: u32) -> Self {
        let rows = all_rows.div_ceil(clusters * Self::rounds_of_summaries(all_rows, clusters));
        Self { rows, per_index: 1, count: all_rows.div_ceil(rows) }
    }

    /// How many of `clusters` get a band of summaries.
    pub fn clusters_of_summaries(all_rows: u32, clusters: u32) -> u32 {
        Self::of_summaries(all_rows, clusters).count.min(clusters)
    }

    /// The rounds that bands of summaries take.
    pub fn rounds_of_summaries(all_rows: u32, clusters: u32) -> u32 {
        all_rows.div_ceil(clusters * WARP_SIZE)
    }

    /// Bands with at most one row of each share.
    pub fn across_shares(all_rows: u32, clusters: u32, tile_packs: u32, share_rows: u32) -> Self {
        let shares = all_rows.div_ceil(share_rows);
        let per_index = shares.div_ceil(most_rows(all_rows, clusters, tile_packs));
        Self { rows: shares.div_ceil(per_index), per_index, count: per_index * share_rows }
    }
}

/// A band has as many rows as fit in a flagged buffer, unless that would leave a cluster idle.
fn most_rows(all_rows: u32, clusters: u32, tile_packs: u32) -> u32 {
    (MAX_TILE_PACKS / tile_packs).min(all_rows / clusters)
}
