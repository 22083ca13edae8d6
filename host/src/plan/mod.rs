//! The launch planner: which kernel runs a call, on how many threads.
//!
//! A plan depends only on the call and on limits that all ranks have agreed, so they all make the
//! same one. No plan changes a result's bits.

mod block_size;
mod broadcast;
mod candidates;
mod choice;
mod copies;
mod fit;
mod grouped;
mod limits;
mod link;
mod model;
mod module;
mod sms;
mod strategy;
mod table;
mod variant;
mod waiting;
mod wire;
mod work;

use std::fmt;

use allfuse_kernels::abi::WARP_SIZE;
use allfuse_kernels::abi::needs::MAX_DATA_THREADS;
pub(crate) use allfuse_kernels::collective::Path;
pub(crate) use broadcast::Multicast;
pub(crate) use grouped::{GroupedKernel, MAX_MEMBER_BYTES};
pub(crate) use limits::{Limits, Residency};
pub(crate) use link::Link;
pub(crate) use module::Module;
pub(crate) use sms::Sms;
pub use strategy::Strategy;
pub(crate) use table::{Bucket, Table, Timed};
pub(crate) use variant::Variant;
pub(crate) use wire::Route;
pub use wire::Wire;
pub(crate) use work::{RegisteredInput, Work};

use crate::Broadcast;
use crate::platform::LaunchShape;

pub(crate) const MAX_WARPS: u32 = MAX_DATA_THREADS / WARP_SIZE;

/// How a call is launched: its strategy and the shape of its grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub(crate) variant: Variant,
    /// The warps of a block that carry data.
    pub(crate) warps: u32,
    pub(crate) cluster_size: u32,
    pub(crate) clusters: u32,
    pub(crate) is_multicast: bool,
}

/// How much of the plan the caller has decided.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Choice {
    Strategy(Strategy),
    Plan(Plan),
}

impl Choice {
    pub(crate) fn is_automatic(self) -> bool {
        matches!(self, Self::Strategy(Strategy::Auto))
    }
}

impl Plan {
    /// The strategy, which is never [`Strategy::Auto`]. Through host memory and in the other
    /// [`Collective`](crate::Collective)s it tells the number of hops, except that a long flat all-reduce, reduce or
    /// broadcast with peer access is a [`Strategy::Pull`].
    pub fn strategy(&self) -> Strategy {
        Strategy::of(self.variant.needs())
    }

    /// How it sends one pack to all ranks. A pull sends none, and counts as unicast.
    pub fn broadcast(&self) -> Broadcast {
        if self.is_multicast { Broadcast::Multicast } else { Broadcast::Unicast }
    }

    /// [`Wire::Lossless`] if it compresses what it sends, and else [`Wire::Raw`].
    pub fn wire(&self) -> Wire {
        if self.variant.needs().compresses { Wire::Lossless } else { Wire::Raw }
    }

    /// Whether the [copy engines](crate::Config::copy_engines) exchange its addends.
    pub fn uses_copy_engines(&self) -> bool {
        self.variant.is_copied()
    }

    /// The number of blocks in the grid. All are resident at once.
    pub fn blocks(&self) -> usize {
        (self.clusters * self.cluster_size) as usize
    }

    /// The number of blocks that share a row.
    pub fn cluster_size(&self) -> usize {
        self.cluster_size as usize
    }

    /// The number of threads in a block, those that carry no data included.
    pub fn threads_per_block(&self) -> usize {
        self.block_threads() as usize
    }

    /// The number of 16-byte packs that a thread carries at a time.
    pub fn packs_per_thread(&self) -> usize {
        self.variant.packs() as usize
    }

    pub(crate) fn launch_shape(&self, pdl: bool) -> LaunchShape {
        let Self { clusters, cluster_size, .. } = *self;
        LaunchShape { clusters, cluster_size, block_threads: self.block_threads(), pdl }
    }

    fn block_threads(&self) -> u32 {
        self.variant.kernel().block_threads(self.warps * WARP_SIZE)
    }

    pub(crate) fn tile_packs(&self) -> u32 {
        self.warps * self.variant.warp_packs()
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { variant, cluster_size, clusters, .. } = self;
        let (threads, packs) = (self.threads_per_block(), variant.packs());
        let path = variant.path().name;
        write!(f, "{path} on {clusters}x{cluster_size} blocks of {threads} threads x{packs}")
    }
}
