//! The best of one candidate per thread, across a block's data warps.

use crate::abi::Pack;
use crate::abi::layout::shared;
use crate::block::Context;
use crate::hardware::Thread;

/// An element of a row. The largest key wins, and then the lowest index.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub key: u32,
    pub index: u32,
    /// The bits of the element as an f32.
    pub value: u32,
}

impl Candidate {
    /// Loses to any other. Its index is no column and its value NaN, like a result after a fault.
    pub(crate) const NONE: Self = Self { key: 0, index: u32::MAX, value: u32::MAX };

    /// The better of the two. A key of 0 never wins a tie, since sending may change its index.
    pub(crate) fn or(self, other: Self) -> Self {
        let wins_tie = (other.key == self.key) & (other.key != 0) & (other.index < self.index);
        if (other.key > self.key) | wins_tie { other } else { self }
    }

    pub(crate) const fn pack(self) -> Pack {
        Pack([self.key, self.index, self.value, 0])
    }
}

impl From<Pack> for Candidate {
    fn from(Pack([key, index, value, _]): Pack) -> Self {
        Self { key, index, value }
    }
}

/// The data warps: returns the best candidate of the block's tile with this `number` to every thread.
pub(crate) fn of_block<T: Thread>(cx: Context<T>, number: u32, own: Candidate) -> Candidate {
    let slot = |warp, word| shared::run_sum(number % 2, 4 * warp + word);
    let Pack(words) = of_warp(cx.thread, own).pack();
    if cx.lane == 0 {
        (0..4).for_each(|word| cx.thread.store_shared(slot(cx.warp, word), words[word as usize]));
    }
    cx.sync_data_warps();
    let warp = cx.lane.min(cx.data_warps() - 1);
    of_warp(cx.thread, cx.thread.load_shared_pack(slot(warp, 0)).into())
}

fn of_warp(thread: impl Thread, own: Candidate) -> Candidate {
    let key = thread.warp_max(own.key);
    let index = !thread.warp_max(if own.key == key { !own.index } else { 0 });
    Candidate { key, index, value: thread.warp_max(if own.index == index { own.value } else { 0 }) }
}
