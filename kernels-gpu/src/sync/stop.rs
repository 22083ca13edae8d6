//! How kernels learn that the host wants every wait to end.
//!
//! The host's word lies across the bus, where reads of one address queue behind one another and
//! hold up copies and launches. So one warp of the rank reads it in each millisecond, and relays
//! what it found through a word of device memory.

use super::settings;
use crate::abi::SENTINEL;
use crate::abi::layout::{host_page, private};
use crate::block::Context;
use crate::hardware::{Target, Thread};

/// Whether the host has asked waits to end. One thread in each `now_ms` reads the host's word.
pub(super) fn is_relayed<T: Thread>(cx: Context<T>, now_ms: u32) -> bool {
    let relay = Target::at(cx.private(private::STOP_RELAY));
    // SAFETY: a word of the private memory. Relaxed: the relay guards no other data.
    unsafe {
        let read_at = cx.thread.load_word_relaxed_sys(relay, 0);
        if read_at == SENTINEL || read_at == now_ms {
            return read_at == SENTINEL;
        }
        let is_elected = cx.thread.compare_and_swap_relaxed_gpu(relay, read_at, now_ms) == read_at;
        let is_stopped = is_elected && host_word(cx) != SENTINEL;
        cx.thread.store_word_relaxed_sys(relay.only_if(is_stopped), SENTINEL);
        is_stopped
    }
}

/// Reads the host's word directly. That is slow, so only a rank's one reporter calls this.
pub(super) fn is_abort<T: Thread>(cx: Context<T>) -> bool {
    host_word(cx) == host_page::ABORT
}

fn host_word<T: Thread>(cx: Context<T>) -> u32 {
    let from = Target::at(settings::on_host(cx, host_page::STOP));
    // SAFETY: a word of the host's page. Relaxed: the word guards no other data.
    unsafe { cx.thread.load_word_relaxed_sys(from, SENTINEL) }
}
