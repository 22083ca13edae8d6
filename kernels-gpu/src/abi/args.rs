//! What the host passes to a collective's kernel.
//!
//! Between GEMMs the arguments are in no cache. The GPU fetches 256 bytes of them at a time from
//! memory, which takes 0.4 µs, and then reads those 64 bytes at a time. So the common operands must
//! fit in the first fetch, and those that the first loads need come first.

use super::copies::CopyArgs;
use super::numbers::NumberArgs;
use super::spans::SpanArgs;
use super::stages::{MoreStageArgs, StageArgs, StreamArgs};
use super::workspace::Layout;
use super::{Address, Pack};

/// The arguments of every kernel in [`KERNELS`](crate::collective::KERNELS).
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Args {
    /// This rank's addend.
    pub input: Address,
    /// This rank's [private memory](super::layout::private).
    pub private: Address,
    /// How the tensors are dealt to blocks.
    pub tiling: Tiling,
    /// Channels with a lower index than this may keep their packs in the L2 cache.
    pub cached_channels: u16,
    /// How the call was launched.
    pub launch: LaunchFlags,
    /// The bytes of the last pack that lie past the tensors' end. Zero but in a plain all-reduce.
    pub missing_bytes: u8,
    /// The operands of the norm, if the call has one.
    pub norm: NormArgs,
    /// The output. With a norm this is the new residual, and may be 0 to skip storing it.
    pub sum: Address,
    /// The ranks and their workspaces.
    pub group: Group,
    /// The first pack of the header that ranks compare. Word 0 is the call's number, and only the
    /// host decodes the rest. Every word's top bit must be clear, for the handshake's flag.
    pub call: Pack,
    /// The caller's own name for the call, which ranks compare too.
    pub label: u32,
    /// The offset of a registered input from the start of every rank's workspace, or 0 if the input
    /// is not registered. Only the pipelined pulls use it.
    pub registered: u32,
    /// The operands of the optional stages.
    pub staged: StageArgs,
    /// The operands of the rarer stages. From here on the arguments take a second fetch.
    pub more: MoreStageArgs,
    /// The operands of the collectives other than the all-reduce of rows.
    pub spans: SpanArgs,
    /// The operands of hyper-connections.
    pub streams: StreamArgs,
    /// The operands of a call whose addends the copy engines exchange.
    pub copies: CopyArgs,
    /// The operands of a reduction whose kernel serves any element type.
    pub numbers: NumberArgs,
}

/// The driver's own constants take the first 16 bytes of the fetch.
const _: () = {
    assert!(core::mem::offset_of!(Args, more) <= 256 - 16, "the arguments take a second fetch");
    assert!(size_of::<Args>() <= 512 - 16, "the arguments take a third fetch");
};

bitflags::bitflags! {
    /// How this rank launched a call. Ranks need not agree on these flags.
    #[derive(Clone, Copy, Debug, Default)]
    #[repr(transparent)]
    pub struct LaunchFlags: u8 {
        /// The next kernel is released at the start instead of the end.
        const RELEASES_EARLY = 1;
        /// The admission kernel has run just before, and has taken the context's lock for this call.
        const ADMITTED = 1 << 1;
        /// Each block [counts its exit](super::layout::private::exits).
        const COUNTS_EXITS = 1 << 2;
        /// The handshake does not compare the calls' numbers.
        const IGNORES_NUMBERS = 1 << 3;
    }
}

/// The ranks and their workspaces.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Group {
    /// Rank 0's workspace.
    pub base: Address,
    /// The multicast address of all the workspaces, or 0 to broadcast with unicast stores.
    pub multicast: Address,
    /// The distance from one rank's workspace to the next.
    pub stride: u32,
    /// This rank.
    pub rank: u32,
    /// The offsets of the buffers within a workspace.
    pub layout: Layout,
}

/// Rows are dealt to clusters in turn, and a row is cut into a tile for each block of the cluster.
///
/// Without a norm the host may choose any row length, and the last row may be short.
#[derive(Clone, Copy, Debug, Default)]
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
    /// The number of threads in a block that carry data: whole warps, before the helper warps.
    pub data_threads: u32,
    /// One over the number of elements in a row.
    pub per_element: f32,
}

/// The operands of the residual add and the norm.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct NormArgs {
    /// Added to the sum, or 0 for nothing.
    pub residual_in: Address,
    /// One row of weights.
    pub weight: Address,
    /// Where the norm's result goes, or 0 to skip storing it.
    pub normed: Address,
    /// Added to the mean square.
    pub eps: f32,
    /// Added to each weight.
    pub weight_bias: f32,
}
