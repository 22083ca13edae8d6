//! Plans for the copy engines: of a call in two halves, of its bands, and of an ordinary call's chunks.

use allfuse_kernels::abi::PACK_BYTES;

use super::{Limits, Plan, Variant, Work};
use crate::copies::CHUNK_BYTES;

/// With shorter bands a GEMM reads its weights twice for too few rows, and the gates take most of the time.
const SHORTEST_BAND_BYTES: u64 = 5 << 19;
const FEWEST_BAND_ROWS: u32 = 192;

impl Limits {
    /// The plan of a call in two halves.
    pub(crate) fn plan_halves(&self, work: Work) -> Option<Plan> {
        let variant = self.route.variants(work.module).find(|variant| variant.is_copied())?;
        self.grid_for(Work { has_its_path: true, ..work }, variant.path())
    }

    /// Whether two bands in flight should beat one ordinary call between the same GEMMs.
    ///
    /// Over a slow link those GEMMs take about as long as the ordinary call. Every rank's copy engines
    /// bring all of every addend, so with many ranks they take longer than both together.
    pub(crate) fn is_worth_cutting(&self, work: Work, tokens: usize) -> bool {
        let time = |variant: Variant| self.predict(work, variant.needs());
        let ordinary = self.rank_paths(work).next().map_or(0, |(time, _)| time);
        self.route.link.is_slow()
            && self.world_size > 1
            && work.bytes() >= 2 * SHORTEST_BAND_BYTES
            && tokens >= 2 * FEWEST_BAND_ROWS as usize
            && self.plan_halves(work).is_some_and(|plan| time(plan.variant) < 2 * ordinary)
    }

    /// How many rows of every rank's addend fit in the scratch of an ordinary call.
    pub(crate) fn chunk_rows(&self, row_packs: u32) -> u32 {
        CHUNK_BYTES as u32 / (self.world_size * row_packs.max(1) * PACK_BYTES)
    }
}
