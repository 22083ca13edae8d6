//! What the host passes to an all-reduce kernel.

use crate::hardware::Address;
use crate::layout::Layout;
use crate::pack::Pack;
use crate::stages::StageArgs;

/// The arguments of [`all_reduce`](crate::kernel::all_reduce).
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Args {
    /// What this call is. Ranks compare it; only the host knows its meaning. No word is a sentinel.
    pub header: Pack,
    /// The ranks and their workspaces.
    pub group: Group,
    /// How the tensors are dealt to blocks.
    pub tiling: Tiling,
    /// This rank's addend.
    pub input: Address,
    /// Where the sum goes; with a norm, where the residual goes, or 0 for nowhere.
    pub sum: Address,
    /// Ignored without a norm.
    pub norm: NormArgs,
    /// Where the input lies from the start of every rank's workspace, or 0 if peers cannot read it.
    /// Only for the pulling strategies.
    pub registered: u32,
    /// Whether to release the next kernel at the start instead of the end.
    pub release_early: bool,
    /// Ignored by the kernels without optional stages.
    pub staged: StageArgs,
}

/// The part of the arguments that is the same in every call of a communicator.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Group {
    /// Rank 0's workspace.
    pub base: Address,
    /// The multicast address of all the workspaces, or 0 to broadcast with unicast stores.
    pub multicast: Address,
    /// This rank's [page of host memory](crate::layout::host_page).
    pub host_page: Address,
    /// The longest wait for a peer.
    pub timeout_ns: u64,
    /// The distance from one rank's workspace to the next.
    pub stride: u32,
    /// This rank.
    pub rank: u32,
    /// The number of ranks.
    pub world_size: u32,
    /// Divides by the number of ranks.
    pub per_rank: Divisor,
    /// What lies where in a workspace.
    pub layout: Layout,
}

/// Division as one multiplication, which the driver's compiler would not work out for itself.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Divisor(u32);

impl Divisor {
    /// Divides by `divisor`, which is not zero.
    pub const fn new(divisor: u32) -> Self {
        Self((1u32 << 31).div_ceil(divisor))
    }

    /// Exact while the dividend times the divisor is below 2^31.
    pub const fn divide(self, dividend: u32) -> u32 {
        (((2 * dividend) as u64 * self.0 as u64) >> 32) as u32
    }
}

/// Rows are dealt to clusters in turn, and a row is cut into a tile for each block of the cluster.
///
/// Without a norm the host may choose any row length, and the last row may be short.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Tiling {
    /// The number of rows: at least one for each cluster.
    pub rows: u32,
    /// The number of packs in a row.
    pub row_packs: u32,
    /// The number of packs in the last row.
    pub last_row_packs: u32,
    /// The number of clusters in the grid.
    pub clusters: u32,
    /// The number of blocks in a cluster.
    pub cluster_size: u32,
    /// The threads of a block that carry data: whole warps. The control warp follows them.
    pub data_threads: u32,
}

/// The operands of the residual add and the norm.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct NormArgs {
    /// Added to the sum, or 0 for nothing.
    pub residual_in: Address,
    /// One row of weights.
    pub weight: Address,
    /// The result, or 0 for nowhere.
    pub normed: Address,
    /// Added to the mean square.
    pub eps: f32,
    /// Added to each weight.
    pub weight_bias: f32,
}
