//! A client's collective, from its check to its launch.

use std::sync::Arc;

use allfuse::{Call, RawStream};

use crate::comm::Comm;
use crate::error::Result;

/// A checked call. If it is dropped without running it counts as skipped, so that the rank's next
/// call is never summed with the one that its peers have made.
pub(crate) struct Launch {
    pub comm: Arc<Comm>,
    pub stream: RawStream,
    /// `None` once the call has been launched.
    call: Option<Box<Call>>,
}

impl Launch {
    /// # Safety
    /// The buffers and the stream are as NCCL demands for this collective, until the call has run.
    pub(crate) unsafe fn new(comm: Arc<Comm>, call: Call, stream: RawStream) -> Self {
        Self { comm, stream, call: Some(Box::new(call)) }
    }

    pub(crate) fn run(mut self) -> Result<()> {
        // SAFETY: the caller of `new` has promised valid buffers and a live stream.
        self.call.take().map_or(Ok(()), |call| unsafe { self.comm.launch(&call, self.stream) })
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        if self.call.is_some() {
            // SAFETY: the caller of `new` has promised a live stream.
            unsafe { self.comm.skip(self.stream) };
        }
    }
}
