//! Counts the calls that a rank refuses, so that its next call is never summed with the call that
//! its peers did make.

use std::sync::atomic::Ordering;

use allfuse_kernels::abi::layout::private;

use super::Communicator;
use crate::fault::header::RefusalDigest;
use crate::platform::Order;
use crate::{RawStream, Result, Stream};

/// The calls that a rank has skipped.
#[derive(Default)]
pub(super) struct Refusals {
    pub digest: RefusalDigest,
    /// Carries the digest to the device. Unlike set-up's stream, it may wait for earlier calls.
    stream: Option<Stream>,
}

impl Communicator {
    /// Counts a call that this rank will not make, as [`launch`](Self::launch) does for one that it
    /// refuses. If the peers do make it, the ranks get a [`Fault::Mismatch`](crate::Fault::Mismatch)
    /// in place of a sum with this rank's next call. If all ranks skip it, nothing happens.
    ///
    /// Call it when checks of your own refuse a call, with the stream that the call was meant for.
    pub fn skip(&self, stream: &Stream) {
        // SAFETY: the stream is live.
        unsafe { self.skip_on(stream.raw()) }
    }

    /// Runs `call`, which makes checks of its own and then launches on `stream`. If it fails without
    /// having launched or skipped anything, messages included, it counts as [skipped](Self::skip).
    pub fn attempt<T, E>(
        &self,
        stream: &Stream,
        call: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        // Relaxed: only the counter's value matters, and it publishes no other data.
        let count = || (self.next_call.load(Ordering::Relaxed), self.messenger.refused());
        let before = count();
        call().inspect_err(|_| {
            if count() == before {
                self.skip(stream);
            }
        })
    }

    /// # Safety
    /// `stream` is live.
    pub(super) unsafe fn skip_on(&self, stream: RawStream) {
        // Relaxed: only the counter's value matters, and it publishes no other data.
        self.next_call.fetch_add(1, Ordering::Relaxed);
        let can_call = !self.is_suspended() && self.status().is_ok();
        if self.config.order == Order::OfIssue
            && can_call
            // SAFETY: the caller's promise.
            && let Err(error) = unsafe { self.tell_device(stream) }
        {
            tracing::warn!(%error, "could not count a refused call, so the rank is aborted");
            self.engine.monitor.abort();
        }
    }

    /// Updates the digest on the device, for ranks whose headers carry it instead of a call's number.
    /// A graph's arguments are fixed, so the digest must be in memory and change in call order.
    ///
    /// # Safety
    /// As for `skip_on`.
    unsafe fn tell_device(&self, refused_on: RawStream) -> Result<()> {
        let Refusals { digest, stream } = &mut *self.refusals.lock();
        let launches = self.pending.launches.lock();
        // SAFETY: the caller's promise.
        let capture = unsafe { launches.timeline.capture_of(refused_on) }?;
        *digest = digest.add(capture.map(|_| launches.captured_calls));
        drop(launches);
        let stream = match stream {
            Some(stream) => stream,
            none => none.insert(self.device().stream()?),
        };
        let address = self.engine.private.address_of(private::REFUSALS);
        // SAFETY: the stream is this device's. The private memory outlives the pending calls.
        unsafe {
            self.pending
                .add(stream.raw(), |_| stream.queue.store_later(address, digest.into_bits()))
        }
    }
}
