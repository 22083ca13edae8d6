//! Whose turn it is on a channel: a ticket lock that never waits.
//!
//! The kernels of one stream draw their tickets in order, since each draws before it releases the
//! next, and so each finds that its turn has come. A kernel that does not has overlapped another
//! call or follows one that gave up, and must not touch the channel.
//!
//! The turn is passed on in two words, so that different warps can do it. The first says that the
//! call has read all it needs. The second says that its clears are complete, and takes a fence.

use crate::abi::WARP_SIZE;
use crate::abi::epoch::{Epoch, HAS_RUN, is_turn_of, nobodys_turn};
use crate::abi::kernel::MAX_CHANNELS;
use crate::abi::layout::{private, shared};
use crate::block::Context;
use crate::hardware::{Target, Thread};

/// A ticket that the control warp has drawn, and not yet shown to the block.
pub(super) struct Ticket(u32);

impl Ticket {
    /// May precede the wait for the previous kernel, which drew before it released this one.
    pub(super) fn draw<T: Thread>(cx: Context<T>) -> Self {
        let tickets = Target::when(cx.lane == 0, cx.private(private::tickets(cx.channel)));
        // SAFETY: this channel's counter. Relaxed: the counter guards no other data.
        Self(unsafe { cx.thread.increment_relaxed_gpu(tickets) })
    }

    /// The ticket that the next kernel will draw, if none is running.
    pub(super) fn peek<T: Thread>(cx: Context<T>) -> u32 {
        let tickets = Target::at(cx.private(private::tickets(cx.channel)));
        // SAFETY: this channel's counter. Relaxed: the counter guards no other data.
        unsafe { cx.thread.load_word_relaxed_sys(tickets, 0) }
    }

    /// Readies the block's shared memory for [`Turn::has_come`].
    pub(super) fn share<T: Thread>(&self, cx: Context<T>) {
        if cx.lane == 0 {
            cx.thread.store_shared(shared::GAVE_UP, 0);
            cx.thread.store_shared(shared::MISSED_TURN, 0);
            cx.thread.store_shared(shared::TICKET, self.0);
        }
    }
}

/// The channel's turn words, as one thread found them.
#[derive(Clone, Copy, Default)]
pub(super) struct Turn([u32; 2]);

impl Turn {
    pub(super) fn load<T: Thread>(cx: Context<T>) -> Self {
        // SAFETY: this channel's turn words.
        // Relaxed: the grid dependency orders the load after the previous call. On another stream
        // only the data dependence on this value does, which is enough on the hardware: slots are
        // read from the L2 cache, where `release_buffers` has put the clears.
        Self(unsafe { cx.thread.load_pair_relaxed_sys(cx.private(private::turn(cx.channel))) })
    }

    pub(super) fn epoch(self) -> Epoch {
        Epoch::decode(self.0)
    }

    pub(super) fn is_for(self, ticket: u32) -> bool {
        is_turn_of(ticket, self.0)
    }

    /// Every thread of the block: compares the words with the ticket. The next kernel may now draw.
    pub(super) fn has_come<T: Thread>(self, cx: Context<T>) -> bool {
        cx.sync_block();
        let has_come = is_turn_of(cx.thread.load_shared(shared::TICKET), self.0);
        if !has_come {
            cx.thread.store_shared(shared::MISSED_TURN, 1);
        }
        has_come
    }

    /// After a verdict: whether any thread found that the turn had not come. If only the clearing
    /// warp did, this call is right but keeps the turn, and the next call reports the overlap.
    pub(super) fn was_missed<T: Thread>(cx: Context<T>) -> bool {
        cx.thread.load_shared(shared::MISSED_TURN) != 0
    }

    /// The control warp, after the last verdict: passes on the first turn word.
    pub(super) fn pass<T: Thread>(self, cx: Context<T>, epoch: Epoch) {
        let to = Target::when(cx.lane == 0, cx.private(private::turn(cx.channel)));
        // A kernel that has waited for no peer must not use up the first call's timeout.
        let has_not_run = if cx.is_copied() { !self.0[0] & HAS_RUN } else { 0 };
        // SAFETY: this channel's first turn word.
        // Relaxed: the release of the second word completes what the next call depends on.
        unsafe { cx.thread.store_word_relaxed_sys(to, next_words(cx, epoch)[0] & !has_not_run) };
    }

    /// A whole warp: passes on the second turn word, unless the channel is broken for any lane.
    pub(super) fn release_buffers<T: Thread>(self, cx: Context<T>, epoch: Epoch, is_broken: bool) {
        let is_whole = cx.thread.ballot(is_broken) == 0;
        let to = Target::when(is_whole & (cx.lane == 0), cx.private(private::turn(cx.channel) + 4));
        // Orders the other lanes' stores before lane 0's release.
        cx.thread.sync_warp();
        // SAFETY: this channel's second turn word.
        // Release: completes the clears before another stream's kernel sees the word in `load`.
        unsafe { cx.thread.store_word_release_gpu(to, next_words(cx, epoch)[1]) };
    }
}

/// The control warp of a block that has given up: denies later calls their turn on every channel.
///
/// If the ranks' grids differ, a peer's block may still wait on a channel that this call does not use.
/// Ranks that compare no call numbers would pair that block with a later call, and write their sum.
pub(super) fn close_channels<T: Thread>(cx: Context<T>) {
    // The alarm comes first, or a block that misses its turn here could report an overlap.
    cx.thread.sync_warp();
    // `opaque` hides the count, so that the compiler does not unroll this rare loop.
    for step in 0..cx.thread.opaque((MAX_CHANNELS / WARP_SIZE).into()) as u32 {
        let words = cx.private(private::turn(step * WARP_SIZE + cx.lane));
        // SAFETY: a channel's turn words. Relaxed: later calls wait for this kernel's end.
        unsafe {
            let first = cx.thread.load_word_relaxed_sys(Target::at(words), 0);
            cx.thread.store_word_relaxed_sys(Target::at(words + 4), nobodys_turn(first)[1]);
        }
    }
}

fn next_words<T: Thread>(cx: Context<T>, epoch: Epoch) -> [u32; 2] {
    epoch.encode(cx.thread.load_shared(shared::TICKET).wrapping_add(1))
}
