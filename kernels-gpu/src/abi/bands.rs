//! How scatters and gathers deal their rows to blocks.
//!
//! A block takes a *band* of rows in each round, so that one handshake serves a whole buffer. Where
//! ranks own shares, a band has the rows at one *place*, or index, in several shares, whose owners then all add
//! at the same time. Neighbouring bands cover the other shares, which keeps every link busy.

use super::Context;
use super::args::Tiling;
use super::workspace::MAX_TILE_PACKS;
use crate::hardware::Thread;

/// The bands of a call.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Bands {
    /// The number of rows in each, of which some may lie past the end.
    pub(super) rows: u32,
    /// The number that it takes to cover one place of every share.
    per_place: u32,
    /// Their number: at least one for each cluster.
    pub(super) count: u32,
}

impl Bands {
    /// Of adjacent rows, where no rank owns any.
    pub fn adjacent(tiling: Tiling, tile_packs: u32) -> Self {
        let rows = most_rows(tiling, tile_packs);
        Self { rows, per_place: 1, count: tiling.rows.div_ceil(rows) }
    }

    /// Of at most one row of each share.
    pub fn across_shares(tiling: Tiling, tile_packs: u32, share_rows: u32) -> Self {
        let shares = tiling.rows.div_ceil(share_rows);
        let per_place = shares.div_ceil(most_rows(tiling, tile_packs));
        Self { rows: shares.div_ceil(per_place), per_place, count: per_place * share_rows }
    }
}

/// As many as fit in a flagged buffer and leave no cluster idle.
fn most_rows(tiling: Tiling, tile_packs: u32) -> u32 {
    (MAX_TILE_PACKS / tile_packs).min(tiling.rows / tiling.clusters)
}

/// Where rows have owners: the row in a slot of a band, and its owner.
pub(super) fn row_and_owner<T: Thread>(cx: Context<T>, band: u32, slot: u32) -> (u32, u32) {
    let (spans, per_place) = (&cx.args.spans, cx.args.spans.bands.per_place.max(1));
    let share = band % per_place * spans.bands.rows + slot;
    (share.wrapping_mul(spans.share_rows).wrapping_add(band / per_place), spans.root + share)
}
