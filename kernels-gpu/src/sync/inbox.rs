//! The replacement for a cluster's shared memory on GPUs without clusters.
//!
//! Each channel has an inbox in the rank's private memory, with a slot for each word that the other
//! blocks of its row would store in its shared memory. A slot holds the word and a tag, written as
//! one, so it is its own flag and all accesses are relaxed. The tag holds the call's number, which
//! keeps out another stream's words, and alternates with each use of the slot. The receiver empties
//! a slot after its last use, since a graph's replay has the same number.
//!
//! No hardware makes such blocks run together, so these waits have deadlines like any other.

use super::deadline::wait_until;
use crate::abi::Address;
use crate::abi::kernel::needs_inboxes;
use crate::abi::layout::{private, shared};
use crate::block::Context;
use crate::hardware::{SharedOffset, Target, Thread};

const EMPTY: u64 = 0;
/// Replaces a word that never came: NaN if read as a sum, and the largest if read as a magnitude.
const MISSING: u32 = u32::MAX >> 1;

/// Whether the blocks that share a row talk through their inboxes.
pub(super) fn is_used<T: Thread>(cx: Context<T>) -> bool {
    needs_inboxes(cx.thread.constants()) && cx.args.tiling.cluster_size > 1
}

/// One use of some slots, by the data warps of a row's blocks.
#[derive(Clone, Copy)]
pub(super) struct Inbox<T> {
    cx: Context<T>,
    tag: u32,
    is_last_use: bool,
    /// A block that gave up may not own its channel, so it stays silent. Its alarm ends all waits.
    has_given_up: bool,
}

impl<T: Thread> Inbox<T> {
    /// For exchange `number`, whose slots recur every `period` exchanges. A round has `per_round`.
    pub(super) fn new(cx: Context<T>, number: u32, period: u32, per_round: u32) -> Self {
        Self {
            cx,
            tag: cx.call_number() << 2 | (1 + number / period % 2),
            is_last_use: !cx.has_tile((number + period) / per_round),
            has_given_up: cx.thread.load_shared(shared::GAVE_UP) != 0,
        }
    }

    /// Sends a word for offset `to` of the shared memory of one of the row's blocks.
    pub(super) fn send(self, block: u32, to: SharedOffset, word: u32) {
        let cx = self.cx;
        let channel = cx.channel - cx.thread.block_in_cluster() + block;
        let to = Target::when(!self.has_given_up, self.slot(channel, to));
        // SAFETY: a slot in the inbox of one of the grid's channels. Relaxed: the tag is the flag.
        unsafe { cx.thread.store_u64_relaxed_gpu(to, u64::from(self.tag) << 32 | u64::from(word)) };
    }

    /// Awaits `count` words from `first` on, and puts them in shared memory. A barrier must follow.
    pub(super) fn receive(self, first: SharedOffset, count: u32) {
        let cx = self.cx;
        let mut index = cx.thread.thread_idx();
        while index - cx.lane < count {
            let word = self.take(first + 4 * index, index < count);
            if index < count {
                cx.thread.store_shared(first + 4 * index, word);
            }
            index += cx.args.tiling.data_threads;
        }
    }

    /// The whole warp: each lane that `is_due` waits for its word.
    fn take(self, offset: SharedOffset, is_due: bool) -> u32 {
        let cx = self.cx;
        let slot = Target::when(is_due & !self.has_given_up, self.slot(cx.channel, offset));
        let mut found = u64::from(self.tag) << 32 | u64::from(MISSING);
        let has_arrived = || {
            // SAFETY: a slot of this channel's inbox. Relaxed: the tag is the word's flag.
            found = unsafe { cx.thread.load_u64_relaxed_gpu(slot, found) };
            (found >> 32) as u32 == self.tag
        };
        if !wait_until(cx, has_arrived) {
            cx.thread.store_shared(shared::GAVE_UP, 1);
            return MISSING;
        }
        // SAFETY: a slot of this inbox. Relaxed: the kernel's end orders it before the next call.
        unsafe { cx.thread.store_u64_relaxed_gpu(slot.only_if(self.is_last_use), EMPTY) };
        found as u32
    }

    fn slot(self, channel: u32, offset: SharedOffset) -> Address {
        self.cx.private(private::inbox_slot(channel, offset))
    }
}
