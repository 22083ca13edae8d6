//! Dealing a launch's warps to its messages. Each rank does that for itself.

use std::collections::BTreeMap;

use allfuse_kernels::abi::messages::{CHUNK_RUNS, Links, Message};
use allfuse_kernels::abi::workspace::RUN_BYTES;

use crate::plan::Link;

/// The warps of one launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub blocks: u32,
    pub block_warps: u32,
}

impl Grid {
    /// A warp for each of an SM's schedulers.
    const FEWEST_WARPS: u32 = 4;

    pub(crate) fn warps(self) -> u32 {
        self.blocks * self.block_warps
    }

    /// Gives each peer and direction a warp for each chunk of its longest message, as far as the links and
    /// the `largest` grid allow. There must be room for one each.
    pub(crate) fn deal(
        messages: &mut [Message],
        links: Links,
        fabric: Link,
        largest: Self,
    ) -> Self {
        let flow = |message: &Message| (message.peer, message.direction as u8);
        let mut warps = BTreeMap::<_, u32>::new();
        for message in &mut *messages {
            let runs = chunk_runs(message.bytes, links, fabric);
            message.chunk_runs = runs as u8;
            let chunks =
                message.bytes.div_ceil((runs * RUN_BYTES).into()).min(links.per_peer.into());
            let wanted = warps.entry(flow(message)).or_default();
            *wanted = (chunks as u32).next_power_of_two().max(*wanted);
        }
        while warps.values().sum::<u32>() > largest.warps() {
            *warps.values_mut().max().expect("the sum is not zero") /= 2;
        }
        for message in messages {
            message.warps = warps[&flow(message)] as u16;
            message.first_warp = warps.range(..flow(message)).map(|(_, &count)| count as u16).sum();
        }
        let all: u32 = warps.values().sum();
        let block_warps = all.div_ceil(largest.blocks).max(Self::FEWEST_WARPS);
        Self { blocks: all.div_ceil(block_warps), block_warps }
    }
}

/// A message is spread over all links. A short one goes a run at a time, since such a chunk needs no fence.
fn chunk_runs(bytes: u64, links: Links, fabric: Link) -> u32 {
    match bytes.div_ceil((links.per_peer * RUN_BYTES).into()).min(CHUNK_RUNS.into()) as u32 {
        runs if runs <= fabric.chunks_per_fence() => 1,
        runs => runs,
    }
}
