//! The state behind an `ncclComm_t`, from before its set-up until its abort or destruction.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use parking_lot::{Condvar, Mutex};

use crate::comm::Comm;
use crate::error::{Error, Result};

/// `blocking` of `ncclConfig_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Blocking,
    /// Set-up, split and finalize go on in the background.
    NonBlocking,
}

pub(crate) struct Lifetime {
    pub mode: Mode,
    /// Locked while an adoption uses the handle of NVIDIA's NCCL.
    pub nvidias_handle: Mutex<()>,
    comm: OnceLock<Arc<Comm>>,
    progress: Mutex<Progress>,
    has_settled: Condvar,
}

#[derive(Default)]
struct Progress {
    waits_under_way: usize,
    is_aborted: bool,
    is_left_to_nvidia: bool,
    /// The error of a wait, if no function could return it to the client.
    failure: Option<Error>,
}

impl Lifetime {
    pub(crate) fn new(mode: Mode) -> Arc<Self> {
        let (nvidias_handle, comm, progress, has_settled) = Default::default();
        Arc::new(Self { mode, nvidias_handle, comm, progress, has_settled })
    }

    pub(crate) fn fill(&self, comm: Comm) {
        self.comm.get_or_init(|| Arc::new(comm));
    }

    pub(crate) fn leave_to_nvidia(&self) {
        self.progress.lock().is_left_to_nvidia = true;
    }

    /// Whether NVIDIA's NCCL serves the communicator, and allfuse is not busy with a split of it.
    pub(crate) fn is_nvidias(&self) -> bool {
        let is_left = self.progress.lock().is_left_to_nvidia;
        is_left && !self.is_in_progress()
    }

    /// The communicator, even if it is busy.
    pub(crate) fn comm(&self) -> Option<&Arc<Comm>> {
        self.comm.get()
    }

    /// The communicator. Fails if it is busy in the background, or was never set up.
    pub(crate) fn ready(&self) -> Result<Arc<Comm>> {
        if self.is_in_progress() {
            let advice = "wait until ncclCommGetAsyncError no longer says ncclInProgress";
            return Err(Error::argument(format!("the communicator is busy: {advice}")));
        }
        self.comm().cloned().ok_or_else(|| {
            Error::usage("the communicator's set-up has failed, or its group has not ended yet")
        })
    }

    /// What `ncclCommGetAsyncError` reports.
    pub(crate) fn status(&self) -> Result<()> {
        if self.is_in_progress() {
            return Err(Error::in_progress());
        }
        let failure = self.progress.lock().failure.clone();
        match (failure, self.comm()) {
            (Some(failure), _) => Err(failure),
            (None, Some(comm)) => comm.status(),
            (None, None) if self.mode == Mode::NonBlocking => Err(Error::in_progress()),
            (None, None) => self.ready().map(drop),
        }
    }

    pub(crate) fn fail(&self, error: &Error) {
        self.progress.lock().failure.get_or_insert_with(|| error.clone());
    }

    /// Marks the lifetime as busy with a wait, until the result is dropped.
    pub(crate) fn busy(self: &Arc<Self>) -> impl Deref<Target = Arc<Self>> + use<> {
        self.progress.lock().waits_under_way += 1;
        scopeguard::guard(Arc::clone(self), |lifetime| {
            lifetime.progress.lock().waits_under_way -= 1;
            lifetime.has_settled.notify_all();
        })
    }

    /// Blocks until no set-up, split or finalize is under way.
    pub(crate) fn settle(&self) {
        self.has_settled
            .wait_while(&mut self.progress.lock(), |progress| progress.waits_under_way > 0);
    }

    /// Ends the waits of the communicator's calls, its set-up and its splits.
    pub(crate) fn abort(&self) {
        self.progress.lock().is_aborted = true;
        self.comm().into_iter().for_each(|comm| comm.abort());
    }

    pub(crate) fn is_aborted(&self) -> bool {
        self.progress.lock().is_aborted
    }

    fn is_in_progress(&self) -> bool {
        self.mode == Mode::NonBlocking && self.progress.lock().waits_under_way > 0
    }
}
