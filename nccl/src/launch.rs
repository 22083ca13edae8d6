//! A client's collectives or messages, from their check to their launch.

use std::sync::Arc;

use allfuse::{Call, Communicator, Messages, RawStream};

use crate::comm::Comm;
use crate::error::Result;

pub(crate) enum Work {
    Calls(Vec<Call>),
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
    /// The buffers and the stream are as NCCL demands for this work, until it has run. The communicator
    /// has checked its calls.
    pub(crate) unsafe fn new(comm: Arc<Comm>, work: Work, stream: RawStream) -> Self {
        Self { comm, stream, work: Some(work) }
    }

    /// Drops the work as if the client had never asked for it.
    pub(crate) fn withdraw(mut self) {
        self.work = None;
    }

    pub(crate) fn run(mut self) -> Result<()> {
        let Some(work) = self.work.take() else { return Ok(()) };
        // SAFETY: the caller of `new` has promised checked calls, valid buffers and a live stream.
        self.comm.launch(self.stream, |communicator, stream| unsafe {
            match work {
                Work::Calls(calls) => match &calls[..] {
                    [call] => communicator.launch(call, stream),
                    calls => communicator.launch_checked_group(calls, stream),
                },
                Work::Messages(messages) => communicator.transfer(&messages, stream),
            }
        })
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        match &self.work {
            Some(Work::Calls(calls)) => {
                // SAFETY: the caller of `new` has promised a live stream.
                calls.iter().for_each(|_| unsafe { self.comm.skip(self.stream) });
            }
            Some(Work::Messages(messages)) => self.comm.communicator().skip_messages(messages),
            None => {}
        }
    }
}

/// Joins each rank's collectives, so that the short ones share a kernel, and each rank's messages, so
/// that they make progress together. As in NCCL, the messages follow the collectives.
pub(crate) fn join(launches: Vec<Launch>) -> Vec<Launch> {
    let (mut calls, mut transfers) = (Vec::<Launch>::new(), Vec::new());
    for mut launch in launches {
        let is_transfer = matches!(launch.work, Some(Work::Messages(_)));
        let joined = if is_transfer { &mut transfers } else { &mut calls };
        let earlier = joined.iter_mut().rfind(|earlier| Arc::ptr_eq(&earlier.comm, &launch.comm));
        match (earlier.and_then(|earlier| earlier.work.as_mut()), launch.work.take()) {
            // A longer list would only undo the lockstep of ranks that one thread drives.
            (Some(Work::Calls(first)), Some(Work::Calls(second)))
                if first.len() < Communicator::MAX_CALLS_PER_LAUNCH =>
            {
                first.extend(second);
            }
            (Some(Work::Messages(first)), Some(Work::Messages(second))) => {
                *first =
                    std::mem::replace(first, launch.comm.communicator().messages()).and(second);
            }
            (_, work) => {
                launch.work = work;
                joined.push(launch);
            }
        }
    }
    // One stream runs them in turn. As in NCCL, ranks may have named their communicators in any order.
    transfers.sort_by_cached_key(|transfer| transfer.comm.communicator().id());
    calls.into_iter().chain(transfers).collect()
}
