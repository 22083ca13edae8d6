//! Whose turn it is on a channel, and which of its buffers and boards come next.
//!
//! A ticket lock that never waits. The kernels of one stream draw their tickets in order, since each
//! draws before it releases the next, and each finds its turn come. A kernel that does not has
//! overlapped another call, or follows one that gave up: it must not touch the channel.

use super::board::Boards;
use crate::context::Context;
use crate::hardware::Thread;
use crate::layout::{Layout, shared};

/// The lowest bit of the turn word is the next buffer: the whole epoch, so nothing can overflow.
const BUFFER: u32 = 1;
/// The bits that a call hands to the next: that one, and above it the [`Boards`].
const STATE: u32 = (2 << Boards::BITS) - 1;
/// Tickets count in the other bits, and may wrap.
const TICKET_STEP: u32 = STATE + 1;

/// A block's claim to its channel.
#[derive(Clone, Copy, Default)]
pub(crate) struct Turn {
    ticket: u32,
    pub(super) has_come: bool,
    pub(super) buffer: u32,
    pub(super) boards: Boards,
}

impl Turn {
    /// One thread of the block. This alone may precede the wait for the previous kernel, which has
    /// no more use for the counter.
    pub(super) fn draw_ticket<T: Thread>(cx: Context<T>) {
        let tickets = cx.local(cx.channel + Layout::TICKETS);
        // SAFETY: a word of this block's channel. Relaxed: it guards no other data.
        let ticket = unsafe { cx.thread.fetch_add_relaxed_sys(tickets, TICKET_STEP) };
        cx.thread.store_shared(shared::TICKET, ticket);
        cx.thread.store_shared(shared::MISSED_TURN, 0);
    }

    /// Every thread of the block: starts loading the word that says whose turn it is.
    pub(crate) fn ask<T: Thread>(cx: Context<T>) -> u32 {
        // SAFETY: a word of this block's channel.
        // Relaxed: the grid dependency orders it after `pass`. A kernel of another stream has only
        // its accesses' dependence on this value, which is enough on the hardware: slots are read
        // from the L2 cache, where `pass` has put the clears.
        unsafe { cx.thread.load_word_relaxed_sys(cx.local(cx.channel + Layout::TURN)) }
    }

    /// Every thread of the block: compares that word with the ticket. The next kernel may now draw.
    pub(super) fn read<T: Thread>(cx: Context<T>, turn: u32) -> Self {
        cx.thread.block_sync();
        let ticket = cx.thread.load_shared(shared::TICKET);
        if cx.args.release_early {
            cx.thread.release_next_grid();
        }
        let (buffer, boards) = (turn & BUFFER, Boards((turn & STATE) >> 1));
        let has_come = turn | STATE == ticket;
        if !has_come {
            cx.thread.store_shared(shared::MISSED_TURN, 1);
        }
        Self { ticket, has_come, buffer, boards }
    }

    /// Whether a thread that this one has met since looked too early, even if this one did not.
    /// Others may be storing the word meanwhile, which only decides how a fault is named.
    pub(super) fn was_missed<T: Thread>(cx: Context<T>) -> bool {
        cx.thread.load_shared(shared::MISSED_TURN) != 0
    }

    /// One thread of the block, after its last verdict: hands the channel to the next ticket.
    pub(super) fn pass<T: Thread>(self, cx: Context<T>) {
        let turn =
            self.ticket.wrapping_add(TICKET_STEP) & !STATE | self.boards.0 << 1 | self.buffer;
        // SAFETY: a word of this block's channel.
        // Release: completes the block's clears before a kernel of another stream can `ask` for this.
        unsafe { cx.thread.store_word_release_gpu(cx.local(cx.channel + Layout::TURN), turn) };
    }
}
