//! Calls that a rank does not make. Its next call must not meet the one that its peers are in.

use std::sync::atomic::Ordering;

use allfuse_kernels::abi::layout::private;

use super::Communicator;
use crate::platform::Order;
use crate::{Result, Stream};

/// The calls that a rank has skipped.
#[derive(Default)]
pub(super) struct Refusals {
    count: u32,
    /// Its work waits for the rank's earlier calls, which set-up's stream must never do.
    stream: Option<Stream>,
}

impl Refusals {
    /// The private memory is about to be written whole, and its count with it.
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
        // Relaxed: the counter guards no other data.
        self.next_call.fetch_add(1, Ordering::Relaxed);
        let refusals = &mut *self.refusals.lock();
        // The top bit of each word of a header is the handshake's flag.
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
        // Relaxed: the counter guards no other data.
        let count = || self.next_call.load(Ordering::Relaxed);
        let before = count();
        call().inspect_err(|_| {
            if count() == before {
                self.skip();
            }
        })
    }

    /// For ranks that compare the count in place of their calls' numbers. A graph has its arguments
    /// baked in, so the count lies in device memory, and changes in the order of the calls.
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
