//! What lies between the ranks, and its figures.
//!
//! Only those of [`Link::OneGpu`] are fitted to times of these kernels. The others are round ones.

use allfuse_kernels::abi::kernel::{Kernel, MAX_CHANNELS, Path};
use allfuse_kernels::abi::workspace::HOST_CHANNELS;

/// The slowest way that any two ranks are joined by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::enum_variant_names, reason = "NVLink is a name")]
pub(crate) enum Link {
    /// Nothing: they share a GPU.
    OneGpu,
    /// As between H100 SXM.
    NvLink,
    /// Peer access, as over PCIe 4 x16.
    Pcie,
    /// The same bus, to workspaces in host memory.
    HostMemory,
}

impl Link {
    /// Whether the kernel is of use there. With peer access, the all-reduce of rows has better ones
    /// than the flagged.
    pub(super) fn carries(self, kernel: &Kernel) -> bool {
        match self {
            Self::HostMemory => kernel.path.is_flagged(),
            _ => kernel.has_spans() || !kernel.path.is_flagged(),
        }
    }

    /// Enough to fill the link. Each further block only adds its handshakes.
    pub(super) fn most_blocks(self) -> u32 {
        match self {
            Self::OneGpu | Self::NvLink => MAX_CHANNELS,
            Self::Pcie => 32,
            // A round waits for a fence, a flag and a read, each across the bus.
            Self::HostMemory => HOST_CHANNELS,
        }
    }

    /// From a store to the poll that sees it, or from a load of a peer's memory to its answer.
    pub(super) fn hop_ns(self) -> u64 {
        match self {
            Self::OneGpu => 500,
            Self::NvLink => 1500,
            Self::Pcie | Self::HostMemory => 2000,
        }
    }

    /// A fence under load, then a header.
    pub(super) fn handshake_ns(self) -> u64 {
        match self {
            Self::OneGpu => 1750,
            Self::NvLink => 3000,
            Self::Pcie | Self::HostMemory => 4000,
        }
    }

    /// Into one GPU, on this path. With multicast or without, that is the busier direction.
    pub(super) fn bytes_per_ns(self, path: Path) -> u64 {
        match self {
            Self::OneGpu => u64::MAX,
            Self::NvLink => 370,
            // A read of a peer is a request and an answer, and many hosts route those slowly.
            Self::Pcie if !path.pushes() => 14,
            Self::Pcie | Self::HostMemory => 22,
        }
    }
}
