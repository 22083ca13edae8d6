//! A client's collective or messages, from their check to their launch.

use std::sync::Arc;

use allfuse::{Call, Messages, RawStream};

use crate::comm::Comm;
use crate::error::Result;

pub(crate) enum Work {
    Call(Box<Call>),
    Messages(Messages),
}

/// Checked work. If it is dropped without running it counts as skipped, so that the rank's next
/// call never meets the one that its peers have made.
pub(crate) struct Launch {
    pub comm: Arc<Comm>,
    pub stream: RawStream,
    /// `None` once it has been launched.
    work: Option<Work>,
}

impl Launch {
    /// # Safety
    /// The buffers and the stream are as NCCL demands for this work, until it has run.
    pub(crate) unsafe fn new(comm: Arc<Comm>, work: Work, stream: RawStream) -> Self {
        Self { comm, stream, work: Some(work) }
    }

    pub(crate) fn run(mut self) -> Result<()> {
        let Some(work) = self.work.take() else { return Ok(()) };
        // SAFETY: the caller of `new` has promised valid buffers and a live stream.
        self.comm.launch(self.stream, |communicator, stream| unsafe {
            match work {
                Work::Call(call) => communicator.launch(&call, stream),
                Work::Messages(messages) => communicator.transfer(&messages, stream),
            }
        })
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        match &self.work {
            // SAFETY: the caller of `new` has promised a live stream.
            Some(Work::Call(_)) => unsafe { self.comm.skip(self.stream) },
            Some(Work::Messages(messages)) => self.comm.communicator().skip_messages(messages),
            None => {}
        }
    }
}

/// Joins each rank's messages, so that they make progress together. As in NCCL, they follow the
/// collectives.
pub(crate) fn join_messages(launches: Vec<Launch>) -> Vec<Launch> {
    let (mut calls, mut transfers) = (Vec::new(), Vec::<Launch>::new());
    for mut launch in launches {
        let earlier = transfers.iter_mut().find(|earlier| Arc::ptr_eq(&earlier.comm, &launch.comm));
        match (&launch.work, earlier) {
            (Some(Work::Messages(_)), Some(earlier)) => {
                if let [Some(Work::Messages(first)), Some(Work::Messages(second))] =
                    [earlier.work.take(), launch.work.take()]
                {
                    earlier.work = Some(Work::Messages(first.and(second)));
                }
            }
            (Some(Work::Messages(_)), None) => transfers.push(launch),
            _ => calls.push(launch),
        }
    }
    calls.into_iter().chain(transfers).collect()
}
