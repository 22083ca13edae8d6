//! Counts the calls that a rank refuses, so that its next call is never summed with the call that
//! its peers did make.

use std::sync::atomic::Ordering;

use allfuse_kernels::abi::layout::private;

use super::Communicator;
use crate::platform::Order;
use crate::{Result, Stream};

/// The calls that a rank has skipped.
#[derive(Default)]
pub(super) struct Refusals {
    count: u32,
    /// Carries the count to the device. Unlike set-up's stream, it may wait for earlier calls.
    stream: Option<Stream>,
}

impl Refusals {
    /// Call this before rewriting the private memory zeroes the device's count.
    pub(super) fn restart_count(&mut self) {
        self.count = 0;
    }
}

impl Communicator {
    /// Counts a call that this rank will not make, as [`launch`](Self::launch) does for one that it
    /// refuses. If the peers do make it, the ranks get a [`Fault::Mismatch`](crate::Fault::Mismatch)
    /// in place of a sum with this rank's next call. If all ranks skip it, nothing happens.
    ///
    /// Call it when checks of your own refuse a call.
    pub fn skip(&self) {
        // Relaxed: only the counter's value matters, and it publishes no other data.
        self.next_call.fetch_add(1, Ordering::Relaxed);
        let refusals = &mut *self.refusals.lock();
        // The count goes into a word of the header, whose top bit is the handshake's flag.
        refusals.count = refusals.count.wrapping_add(1) % (1 << 31);
        let can_call = !self.is_suspended() && self.status().is_ok();
        if self.config.order == Order::OfIssue
            && can_call
            && let Err(error) = self.tell_device(refusals)
        {
            tracing::warn!(%error, "could not count a refused call, so the rank is aborted");
            self.engine.monitor.abort();
        }
    }

    /// Runs `call`, which makes checks of its own and then launches. If it fails without having
    /// launched or skipped anything, it counts as [skipped](Self::skip).
    pub fn attempt<T, E>(&self, call: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        // Relaxed: only the counter's value matters, and it publishes no other data.
        let count = || self.next_call.load(Ordering::Relaxed);
        let before = count();
        call().inspect_err(|_| {
            if count() == before {
                self.skip();
            }
        })
    }

    /// Stores the count on the device, for ranks whose headers carry it instead of a call's number.
    /// A graph's arguments are fixed, so the count must be in memory and change in call order.
    fn tell_device(&self, Refusals { count, stream }: &mut Refusals) -> Result<()> {
        let stream = match stream {
            Some(stream) => stream,
            none => none.insert(self.device().stream()?),
        };
        let word = self.engine.private.address_of(private::REFUSALS);
        // SAFETY: the stream is this device's. The private memory outlives the pending calls.
        unsafe { self.pending.add(stream.raw(), 0, |_| stream.queue.store_later(word, *count)) }
    }
}
