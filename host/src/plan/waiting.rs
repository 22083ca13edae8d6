//! Which calls may wait for a late peer in place, holding their SMs.
//!
//! Any other is first admitted by a kernel of one warp, which costs a launch and two hops. So a short
//! call keeps to the SMs that it may hold, and a longer one pays for admission and takes them all.

use allfuse_kernels::abi::PACK_BYTES;

use super::{Limits, Plan, Work};
use crate::collective::Flow;

/// An SM moves about 13 bytes a nanosecond. With this much for each, twice the SMs would save about
/// what admission costs.
const SHORT_BYTES_PER_SM: u64 = 64 << 10;
/// Admission takes about 6 µs, which is under 3% of a call that the model puts above this.
const LONG_CALL_NS: u64 = 200_000;

impl Limits {
    /// Whether a call on this many SMs may wait in place, if its context has room.
    pub(crate) fn may_wait_in_place(&self, work: Work, plan: Plan, sms: u32) -> bool {
        sms <= self.waiting_sms && self.predict(work, plan.variant.needs()) < LONG_CALL_NS
    }

    /// The most blocks of a transfer of messages. No admission can wait for just one peer, so a transfer
    /// always waits in place, on a quarter of the GPU, or on half where that is too few to fill a link.
    pub(crate) fn most_transfer_blocks(&self) -> u32 {
        let blocks = (self.waiting_sms / 2).clamp(16, 32).min(self.waiting_sms);
        blocks.min(self.sm_count).min(self.most_blocks).max(1)
    }

    /// The SMs that a call can keep busy.
    pub(super) fn useful_sms(&self, work: Work) -> u32 {
        let sms = self.short_call_sms(work).unwrap_or(self.sm_count);
        sms.min(self.most_blocks).max(1)
    }

    /// The most clusters like the plan's that a call should have.
    pub(super) fn widest_grid(&self, work: Work, plan: Plan) -> u32 {
        let waiting_sms = self.short_call_sms(work).filter(|_| !plan.variant.is_copied());
        waiting_sms.map_or(u32::MAX, |sms| (sms / plan.cluster_size).max(1))
    }

    /// The SMs that a short call keeps to, if those are not all that the rank has.
    pub(super) fn short_call_sms(&self, work: Work) -> Option<u32> {
        let bytes = work.packs() * u64::from(work.flat_shares * PACK_BYTES);
        let bytes = match work.module.flow() {
            Flow::Gathered => bytes * u64::from(self.world_size),
            // The rows' lengths differ between ranks, and may be many times an SM's share.
            _ if work.module.scans_rows() => u64::from(work.tokens) * SHORT_BYTES_PER_SM,
            _ => bytes,
        };
        let is_short = bytes <= u64::from(self.waiting_sms) * SHORT_BYTES_PER_SM;
        (is_short && self.world_size > 1 && self.waiting_sms < self.sm_count)
            .then_some(self.waiting_sms)
    }
}
