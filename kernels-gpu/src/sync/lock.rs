//! Taking and releasing the context's [lock](crate::abi::admission).
//!
//! The lock guards no data, so every access is relaxed. Ranks of one communicator that share a
//! context hold the lock together.

use super::deadline::wait_until;
use super::settings;
use crate::abi::Address;
use crate::abi::admission::{FREE, claim, owner_of};
use crate::abi::layout::private;
use crate::block::Context;
use crate::hardware::{Target, Thread};

#[derive(Clone, Copy)]
pub(super) struct Lock<T> {
    cx: Context<T>,
    address: Address,
    owner_id: u32,
}

impl<T: Thread> Lock<T> {
    pub(super) fn of(cx: Context<T>) -> Self {
        let address = settings::double_word(cx, private::LOCK);
        Self { cx, address, owner_id: settings::word(cx, private::OWNER_ID) }
    }

    /// The whole warp: waits until no other communicator holds the lock. False if the wait gave up.
    pub(super) fn await_free(self) -> bool {
        wait_until(self.cx, || self.is_free_for_us(self.load()))
    }

    /// The whole warp: takes the lock, unless a larger claim holds it. A smaller claim is waited
    /// for, so of two calls that each hold a lock that the other needs, exactly one backs off.
    ///
    /// Returns whether the lock was taken, or `None` if the wait gave up.
    pub(super) fn take(self, lost_attempts: u32) -> Option<bool> {
        let (thread, claim) = (self.cx.thread, claim(self.owner_id, lost_attempts));
        let mut holder = FREE;
        let is_settled = || {
            // SAFETY: the lock's word. Only lane 0 tries, and the other lanes get `FREE`.
            holder = unsafe { thread.compare_and_swap_relaxed_gpu(self.for_lane_0(), FREE, claim) };
            self.is_free_for_us(holder) || holder > claim
        };
        let has_ended_well = wait_until(self.cx, is_settled);
        let is_taken = thread.ballot(!self.is_free_for_us(holder)) == 0;
        (thread.ballot(!has_ended_well) == 0).then_some(is_taken)
    }

    /// Frees the lock, if this communicator holds it.
    pub(super) fn release(self) {
        let holder = self.load();
        let at = self.for_lane_0().only_if(owner_of(holder) == self.owner_id);
        // SAFETY: the lock's word.
        unsafe { self.cx.thread.compare_and_swap_relaxed_gpu(at, holder, FREE) };
    }

    /// The current claim on lane 0, and `FREE` on the other lanes.
    fn load(self) -> u32 {
        // SAFETY: the lock's word.
        unsafe { self.cx.thread.load_word_relaxed_sys(self.for_lane_0(), FREE) }
    }

    fn is_free_for_us(self, holder: u32) -> bool {
        holder == FREE || owner_of(holder) == self.owner_id
    }

    fn for_lane_0(self) -> Target {
        Target::when(self.cx.lane == 0, self.address)
    }
}
