//! What lies between the ranks, and its figures.
//!
//! Only the figures of [`Link::OneGpu`] are fitted to times of these kernels. The others are round ones.

use allfuse_kernels::abi::kernel::{Kernel, MAX_CHANNELS};
use allfuse_kernels::abi::needs::Buffers;
use allfuse_kernels::abi::workspace::HOST_CHANNELS;

/// The slowest link between any two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::enum_variant_names, reason = "NVLink is a name")]
pub(crate) enum Link {
    /// The ranks share a GPU.
    OneGpu,
    /// NVLink, as between H100 SXM.
    NvLink,
    /// Peer access, as over PCIe 4 x16.
    Pcie,
    /// PCIe 4 x16, to workspaces in host memory.
    HostMemory,
}

impl Link {
    /// Whether the kernel is of use there. With peer access, the all-reduce of rows has better ones
    /// than the flagged.
    pub(super) fn carries(self, kernel: &Kernel) -> bool {
        let is_flagged = kernel.needs.buffers == Buffers::Flagged;
        if self == Self::HostMemory { is_flagged } else { kernel.has_spans || !is_flagged }
    }

    /// Whether bytes cost enough here to be worth compressing.
    pub(super) fn is_slow(self) -> bool {
        matches!(self, Self::Pcie | Self::HostMemory)
    }

    /// The number of blocks that fill the link. Each further block only adds its handshakes.
    pub(super) fn most_blocks(self) -> u32 {
        match self {
            Self::OneGpu | Self::NvLink => MAX_CHANNELS,
            Self::Pcie => 32,
            // A round waits for a fence, a flag and a read, each across the bus.
            Self::HostMemory => HOST_CHANNELS,
        }
    }

    /// The links that messages have from each peer. A slow link is full with few.
    pub(super) fn links_per_peer(self, world_size: u32) -> u32 {
        /// They take 8.6 MB.
        const IN_ALL: u32 = 512;
        1 << (IN_ALL / world_size).min(if self.is_slow() { 32 } else { 128 }).ilog2()
    }

    /// The time from a store to the poll that sees it, or from a load of a peer's memory to its answer.
    pub(super) fn hop_ns(self) -> u64 {
        match self {
            Self::OneGpu => 500,
            Self::NvLink => 1500,
            Self::Pcie | Self::HostMemory => 2000,
        }
    }

    /// The time of a fence under load, and then of a header.
    pub(super) fn handshake_ns(self) -> u64 {
        match self {
            Self::OneGpu => 1750,
            Self::NvLink => 3000,
            Self::Pcie | Self::HostMemory => 4000,
        }
    }

    /// The rate into one GPU, which is the busier direction with multicast or without.
    pub(super) fn bytes_per_ns(self, buffers: Buffers) -> u64 {
        match self {
            Self::OneGpu => u64::MAX,
            Self::NvLink => 370,
            // A read of a peer is a request and an answer, and many hosts route those slowly.
            Self::Pcie if buffers != Buffers::Lamport => 14,
            Self::Pcie | Self::HostMemory => 22,
        }
    }
}
