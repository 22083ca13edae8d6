//! The SMs that a rank's calls may take, so that no call keeps out what it waits for.

use allfuse_kernels::abi::kernel::MAX_CLUSTER_SIZE;
use serde::{Deserialize, Serialize};

/// A GPU has up to eight groups of SMs, so two of this many lie in one, as a GEMM's clusters need.
const SPARE_SMS: u32 = 9;

/// What a rank's calls may use of its device.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Sms {
    /// Its equal part of the device's SMs.
    pub own: u32,
    /// The most that a call may hold while it waits for a peer.
    pub while_waiting: u32,
    /// The most blocks of any call.
    pub most_blocks: u32,
}

impl Sms {
    /// For a context of `in_context` SMs, which `sharers` ranks of the communicator run on.
    pub(crate) fn of(in_context: u32, on_gpu: u32, sharers: u32, must_leave_room: bool) -> Self {
        let half = |sms: u32| (sms / 2).max(MAX_CLUSTER_SIZE);
        let own = in_context / sharers;
        // The GPU spreads a grid's blocks over the SMs before it doubles any up. If the other sharers'
        // waiting blocks lay on every SM, what room is left might not suit the last rank's block, or
        // another stream's kernel that the GPU starts before it.
        let beside_sharers = (in_context.saturating_sub(SPARE_SMS).checked_div(sharers - 1))
            .map_or(u32::MAX, |blocks| blocks.max(own).max(MAX_CLUSTER_SIZE));
        Self {
            own,
            while_waiting: own.min(half(on_gpu) / sharers),
            most_blocks: beside_sharers.min(if must_leave_room { half(own) } else { u32::MAX }),
        }
    }

    /// The SMs that both ranks may use.
    pub(crate) fn least(self, other: Self) -> Self {
        Self {
            own: self.own.min(other.own),
            while_waiting: self.while_waiting.min(other.while_waiting),
            most_blocks: self.most_blocks.min(other.most_blocks),
        }
    }
}

#[test]
fn ranks_that_share_a_context_leave_whole_sms_to_the_last() {
    let most_blocks = |sharers| Sms::of(132, 132, sharers, false).most_blocks;
    assert_eq!([1, 2, 3, 4, 8].map(most_blocks), [u32::MAX, 123, 61, 41, 17]);
    assert_eq!(Sms::of(132, 132, 2, true).most_blocks, 33);
}
