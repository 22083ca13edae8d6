//! What the host can change about calls that it has launched or captured already.

use crate::abi::Address;
use crate::abi::fault::Header;
use crate::abi::layout::{private, shared};
use crate::block::Context;
use crate::hardware::{Target, Thread};

/// The first two words of the rank's private memory.
#[derive(Clone, Copy)]
pub(super) struct Settings {
    /// Whether other ranks run in this context. If so, an early release could take their SMs.
    pub is_crowded: bool,
    pub refusals: u32,
}

impl Settings {
    /// May precede the wait for the previous kernel, since only the host writes these words.
    pub(super) fn load<T: Thread>(cx: Context<T>) -> Self {
        // SAFETY: two words of the private memory. Relaxed: they guard no other data.
        let [is_crowded, refusals] =
            unsafe { cx.thread.load_pair_relaxed_sys(cx.private(private::IS_CROWDED)) };
        Self { is_crowded: is_crowded != 0, refusals }
    }

    /// Copies the refusal count to shared memory, for [`header`] to read after the next barrier.
    pub(super) fn share<T: Thread>(self, cx: Context<T>) {
        if cx.lane == 0 {
            cx.thread.store_shared(shared::REFUSALS, self.refusals);
        }
    }
}

/// The call's whole header, with the rank's count of refusals.
pub(super) fn header<T: Thread>(cx: Context<T>) -> Header {
    cx.header().with_refusals(cx.thread.load_shared(shared::REFUSALS))
}

/// The word at this offset of the private memory.
pub(super) fn word<T: Thread>(cx: Context<T>, offset: u32) -> u32 {
    // SAFETY: a word of the private memory. Relaxed: the word guards no other data.
    unsafe { cx.thread.load_word_relaxed_sys(Target::at(cx.private(offset)), 0) }
}

/// The u64 at this offset of the private memory: an address or a time.
pub(super) fn double_word<T: Thread>(cx: Context<T>, offset: u32) -> u64 {
    // SAFETY: two words of the private memory. Relaxed: no kernel writes them.
    let [low, high] = unsafe { cx.thread.load_pair_relaxed_sys(cx.private(offset)) };
    u64::from(high) << 32 | u64::from(low)
}

/// The address of `offset` in the host's page.
pub(super) fn on_host<T: Thread>(cx: Context<T>, offset: u32) -> Address {
    double_word(cx, private::HOST_PAGE) + u64::from(offset)
}
