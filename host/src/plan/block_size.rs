//! How many warps of a block carry data, in an untuned plan.
//!
//! The rules were fitted on an H100. They are about SMs, so they hold on any fabric.

use allfuse_kernels::abi::PACK_BYTES;
use allfuse_kernels::abi::kernel::MAX_CLUSTER_SIZE;
use allfuse_kernels::abi::needs::{Adder, Buffers, MAX_TILE_PACKS, Needs};

use super::{Limits, Link, MAX_WARPS, Variant, Work};
use crate::collective::Flow;

/// A warp for each of an SM's schedulers. Smaller blocks only add handshakes.
pub(super) const FEWEST_WARPS: u32 = 4;
/// Without clusters, blocks that share a row make a trip through the L2 cache. It takes about as long
/// as one SM needs to receive this much. The figure has not been measured.
const WORTH_A_BLOCK_BYTES: u32 = 32 << 10;

impl Limits {
    pub(super) fn warps(&self, work: Work, variant: Variant) -> u32 {
        match work.module {
            module if module.scans_rows() => self.warps_for_logits(work),
            module if module.has_rows() => self.warps_for_rows(work, variant),
            _ => self.warps_for_flat_tensor(work, variant),
        }
    }

    /// A block reads a whole row, and should have an SM's worth of warps if it can.
    fn warps_for_logits(&self, work: Work) -> u32 {
        let share = MAX_WARPS * self.useful_sms(work) / work.tokens.max(1);
        1 << share.clamp(FEWEST_WARPS, MAX_WARPS).ilog2()
    }

    /// A row is cut evenly over a cluster, which is larger while SMs would be idle.
    fn warps_for_rows(&self, work: Work, variant: Variant) -> u32 {
        let row_warps = work.row_packs.div_ceil(variant.warp_packs()).max(1);
        let needed = row_warps.div_ceil(self.most_warps(work, variant)).next_power_of_two();
        let worthwhile = self.worthwhile_cluster(work, variant.needs(), row_warps);
        let spread = 1 << (self.useful_sms(work) / work.tokens.max(1)).clamp(1, worthwhile).ilog2();
        row_warps.div_ceil(needed.max(spread))
    }

    /// Each SM gets about the same part of the tensor.
    fn warps_for_flat_tensor(&self, work: Work, variant: Variant) -> u32 {
        let per_sm = (work.packs() * u64::from(work.flat_shares))
            .div_ceil(variant.warp_packs().into())
            .div_ceil(self.useful_sms(work).into());
        let warps = per_sm.clamp(FEWEST_WARPS.into(), MAX_WARPS.into()).next_power_of_two();
        (warps as u32).min(1 << self.most_warps(work, variant).ilog2())
    }

    /// Each block of a cluster costs a handshake, so only a lone row, or one with streams to mix, is worth the largest.
    fn worthwhile_cluster(&self, work: Work, needs: Needs, row_warps: u32) -> u32 {
        if self.route.link == Link::HostMemory {
            1
        } else if !self.arch.generation().has_clusters() {
            let received = work.row_packs * PACK_BYTES * (self.world_size - 1);
            (received / WORTH_A_BLOCK_BYTES).clamp(1, MAX_CLUSTER_SIZE / 2)
        } else if (needs.buffers, needs.adder) == (Buffers::Lamport, Adder::EveryRank)
            && (work.tokens == 1 || work.has_streams())
        {
            MAX_CLUSTER_SIZE
        } else {
            row_warps.div_ceil(FEWEST_WARPS).min(MAX_CLUSTER_SIZE / 2)
        }
    }

    /// The largest block that makes good use of the path's buffers.
    fn most_warps(&self, work: Work, variant: Variant) -> u32 {
        let (needs, warp_packs) = (variant.needs(), variant.warp_packs());
        let for_each_rank = |packs| packs / (warp_packs * self.world_size);
        let in_slots = for_each_rank(self.layout.narrow_bytes() / PACK_BYTES);
        let most = match (needs.buffers, needs.adder) {
            (Buffers::Lamport, Adder::EveryRank | Adder::RowOwner | Adder::Nobody) => {
                in_slots / needs.lamport_rows(1, 1, work.module.pattern.0.sum_packs())
            }
            // A band should have a row of every rank, if a cluster can then cover the row.
            (Buffers::Flagged, Adder::RowOwner) if work.module.flow() == Flow::Scattered => {
                let covering = work.row_packs.div_ceil(warp_packs * MAX_CLUSTER_SIZE);
                let is_flat = !work.module.has_rows() && !self.route.link.is_slow();
                let least = if is_flat { self.warps_that_fill(work) } else { FEWEST_WARPS };
                for_each_rank(MAX_TILE_PACKS).max(covering).max(least)
            }
            (Buffers::Flagged, Adder::RowOwner | Adder::Nobody) => {
                self.most_warps_for_adjacent_rows(work, variant)
            }
            _ => MAX_WARPS,
        };
        most.min(self.longest_tile(work, needs) / warp_packs).clamp(1, variant.most_warps())
    }

    /// Over several rounds of a gather or a reduce, small blocks are best: they share an SM, and each fills
    /// a buffer for a handshake.
    fn most_warps_for_adjacent_rows(&self, work: Work, variant: Variant) -> u32 {
        let all_warps = MAX_WARPS * self.useful_sms(work);
        if self.route.link.is_slow() {
            FEWEST_WARPS
        } else if work.packs() <= u64::from(all_warps * variant.warp_packs()) {
            MAX_WARPS
        } else {
            self.warps_that_fill(work)
        }
    }

    /// The smallest block that fills the SMs, with as many blocks as the call may have.
    fn warps_that_fill(&self, work: Work) -> u32 {
        let all_warps = MAX_WARPS * self.useful_sms(work);
        let blocks = self.short_call_sms(work).unwrap_or(u32::MAX).min(self.channels);
        (all_warps / blocks.max(1)).next_power_of_two().max(FEWEST_WARPS)
    }
}
