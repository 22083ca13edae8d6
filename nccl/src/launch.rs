//! A client's collective, from its check to its launch.

use std::sync::Arc;

use allfuse::{Call, RawStream};

use crate::collective::{Buffers, Collective};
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
    /// `None` for an empty call, for which NCCL does not wait for the other ranks. A refused call
    /// counts as skipped.
    ///
    /// # Safety
    /// The buffers and the stream are as NCCL demands for this collective, until the call has run.
    pub(crate) unsafe fn new(
        comm: Arc<Comm>,
        collective: Result<Collective>,
        buffers: Buffers,
        stream: RawStream,
    ) -> Result<Option<Self>> {
        let checked = collective.and_then(|collective| {
            comm.check_usable()?;
            let call = collective.call(comm.world_size(), buffers);
            comm.communicator.check(&call)?;
            Ok((!collective.is_empty()).then(|| Box::new(call)))
        });
        // SAFETY: the caller's promise.
        let call = checked.inspect_err(|_| unsafe { comm.skip(stream) })?;
        Ok(call.is_some().then(|| Self { comm, stream, call }))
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
