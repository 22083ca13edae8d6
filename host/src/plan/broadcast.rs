//! Whether a plan's broadcasts are multicast stores.

use allfuse_kernels::abi::needs::Needs;

/// A multicast takes a trip through the switch, and comes back to its sender. That is worth it once
/// it saves the sender about 0.2 µs on NVLink. The figure has not been measured.
const WORTHWHILE_BYTES: u64 = 64 << 10;

/// What set-up found, and what the configuration demands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Multicast {
    Unavailable,
    Available,
    Demanded,
}

impl Multicast {
    /// Whether a call with this many bytes on each rank uses it.
    pub(super) fn suits(self, needs: Needs, world_size: u32, bytes: u64) -> bool {
        let ranks = u64::from(world_size);
        let broadcast_bytes = if needs.has_second_hop { bytes / ranks } else { bytes };
        // One store takes the place of one to each peer.
        let saved_bytes = ranks.saturating_sub(2) * broadcast_bytes;
        needs.broadcasts()
            && match self {
                Self::Unavailable => false,
                Self::Available => saved_bytes >= WORTHWHILE_BYTES,
                Self::Demanded => true,
            }
    }
}
