//! Dealing a launch's warps to its messages. Each rank does that for itself.

use std::collections::BTreeMap;

use allfuse_kernels::abi::kernel::MAX_LOADS;
use allfuse_kernels::abi::messages::{CHUNK_RUNS, Links, Message};
use allfuse_kernels::abi::workspace::RUN_BYTES;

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
    pub(crate) fn deal(messages: &mut [Message], links: Links, largest: Self) -> Self {
        let flow = |message: &Message| (message.peer, message.direction as u8);
        let mut warps = BTreeMap::<_, u32>::new();
        for message in &mut *messages {
            let runs = chunk_runs(message.bytes, links);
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

/// A chunk of one run needs no fence, so a message goes that way if one slot of each link holds it all. The
/// other slot stays free for a second send. A fence takes as long for any chunk, so others fill a batch of loads.
fn chunk_runs(bytes: u64, links: Links) -> u32 {
    match bytes.div_ceil((links.per_peer * RUN_BYTES).into()) {
        ..=1 => 1,
        runs => runs.clamp(MAX_LOADS as u64, CHUNK_RUNS.into()) as u32,
    }
}
