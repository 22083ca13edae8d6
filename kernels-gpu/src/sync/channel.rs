//! A thread's view of its block's channel.

use super::deadline::wait_until;
use super::give_up;
use super::turn::Turn;
use crate::abi::epoch::Epoch;
use crate::abi::layout::{barrier, shared};
use crate::abi::{Address, Pack, WARP_SIZE};
use crate::block::Context;
use crate::hardware::{Target, Thread};

/// What one thread knows of its block's channel.
pub(crate) struct Channel<T> {
    pub cx: Context<T>,
    pub epoch: Epoch,
    pub(super) turn: Turn,
    /// A broken channel touches no workspace and waits for no peer, so the kernel runs to its end.
    pub(super) is_broken: bool,
}

impl<T: Thread> Channel<T> {
    /// Waits for the previous kernel, and starts loading the turn words.
    pub(crate) fn open(cx: Context<T>) -> Self {
        cx.thread.wait_for_previous_grid();
        let turn = Turn::load(cx);
        Self { cx, epoch: turn.epoch(), turn, is_broken: true }
    }

    /// Checks that the block has the turn. Every thread calls it once, before touching a workspace.
    pub(crate) fn take_turn(&mut self) {
        self.is_broken = !self.turn.has_come(self.cx);
    }

    /// The whole warp: completes the stores to this GPU that it has made or seen through a barrier,
    /// and hands the Lamport buffers to the next call.
    pub(crate) fn release_buffers(&self) {
        self.turn.release_buffers(self.cx, self.epoch, self.is_broken);
    }

    pub(crate) fn is_broken(&self) -> bool {
        self.is_broken
    }

    /// An access to a workspace, which happens if `enabled` and the channel is not broken.
    pub(crate) fn target(&self, enabled: bool, address: Address) -> Target {
        Target::when(enabled & !self.is_broken, address)
    }

    /// The whole warp: loads with `thread`'s cache policy until no slot holds the sentinel. A
    /// disabled slot keeps its entry of `packs`, which must be sendable or the wait never ends.
    ///
    /// # Safety
    /// The enabled slots lie in workspaces.
    pub(crate) unsafe fn poll<const N: usize>(
        &mut self,
        thread: T,
        slots: [Target; N],
        mut packs: [Pack; N],
    ) -> [Pack; N] {
        let have_arrived = || {
            for i in 0..N {
                // SAFETY: the caller's promise. Relaxed: every word is its own flag.
                packs[i] = unsafe { thread.load_relaxed_sys(slots[i], packs[i]) };
            }
            Pack::all_arrived(&packs)
        };
        self.is_broken |= !wait_until(self.cx, have_arrived);
        packs
    }

    /// Breaks the channel if a rank has given up.
    pub(crate) fn check_alarm(&mut self) {
        self.is_broken |= give_up::load_alarm(self.cx, !self.is_broken).is_raised();
    }

    /// The data warps and the control warp: breaks the channel for all if it is broken for one. A
    /// slow thread may see the next barrier's failure early, which only turns good results to NaN.
    pub(super) fn barrier(&mut self) {
        let thread = self.cx.thread;
        // Not `barrier.red`, which compute-sanitizer cannot follow when warps reach two copies.
        if self.is_broken {
            thread.store_shared(shared::GAVE_UP, 1);
        }
        thread.barrier::<{ barrier::VERDICT }>(self.cx.args.tiling.data_threads + WARP_SIZE);
        self.is_broken = thread.load_shared(shared::GAVE_UP) != 0;
    }
}
