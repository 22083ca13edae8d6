//! Work that waits for other ranks or for the GPU: set-up, split and finalize.

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::lifetime::{Lifetime, Mode};

/// The argument tells the work whether it has been cancelled.
type Work = Box<dyn FnOnce(&dyn Fn() -> bool) -> Result<()> + Send>;

pub(crate) struct Wait {
    /// The communicator that the client named, then the child of a split. Aborting any of them
    /// cancels the work of the whole group, as in NCCL.
    concerned: Vec<Arc<Lifetime>>,
    work: Work,
}

impl Wait {
    pub(crate) fn new(
        concerned: impl IntoIterator<Item = Arc<Lifetime>>,
        work: impl FnOnce(&dyn Fn() -> bool) -> Result<()> + Send + 'static,
    ) -> Self {
        Self { concerned: concerned.into_iter().collect(), work: Box::new(work) }
    }

    /// Drops the work without running it, and fails any communicator that it would have set up.
    pub(crate) fn abandon(self, why: &Error) {
        fail(&self.concerned, Mode::Blocking, why);
    }

    fn run(self, mode: Mode, is_cancelled: &dyn Fn() -> bool) -> Result<()> {
        (self.work)(is_cancelled).inspect_err(|error| fail(&self.concerned, mode, error))
    }
}

/// Keeps the error for `ncclCommGetAsyncError`. After a blocking wait, which returns the error
/// itself, only a communicator that will now never exist keeps it.
fn fail(concerned: &[Arc<Lifetime>], mode: Mode, error: &Error) {
    for lifetime in concerned {
        if mode == Mode::NonBlocking || (lifetime.comm().is_none() && !lifetime.is_nvidias()) {
            lifetime.fail(error);
        }
    }
}

/// Runs the waits of one communicator in their order, and those of different ones side by side, since
/// they may be waiting for one another. If none is blocking, they go on in the background.
pub(crate) fn run_all(waits: Vec<Wait>) -> Result<()> {
    let is_blocking =
        waits.is_empty() || waits.iter().any(|wait| wait.concerned[0].mode == Mode::Blocking);
    let mode = if is_blocking { Mode::Blocking } else { Mode::NonBlocking };
    let busy: Vec<_> = waits.iter().flat_map(|wait| &wait.concerned).map(Lifetime::busy).collect();
    let mut chains = BTreeMap::<usize, Vec<Wait>>::new();
    for wait in waits {
        chains.entry(Arc::as_ptr(&wait.concerned[0]).addr()).or_default().push(wait);
    }
    let run = move || {
        let is_cancelled = || busy.iter().any(|lifetime| lifetime.is_aborted());
        // Every wait runs even after a failure, or its peers would wait for their deadline.
        let run_chain = |chain: Vec<Wait>| {
            chain.into_iter().map(|wait| wait.run(mode, &is_cancelled)).fold(Ok(()), Result::and)
        };
        side_by_side(chains.into_values().collect(), run_chain)
    };
    match mode {
        Mode::Blocking => run(),
        Mode::NonBlocking => {
            std::thread::Builder::new().spawn(run).map_err(Error::system("starting a thread"))?;
            Err(Error::in_progress())
        }
    }
}

/// Runs each item but the first on a thread of its own. Returns the first error, once all have ended.
pub(crate) fn side_by_side<T: Send>(
    items: Vec<T>,
    run: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let (mut items, run) = (items.into_iter(), &run);
    let first = items.next();
    std::thread::scope(|scope| {
        let spawn = |item| std::thread::Builder::new().spawn_scoped(scope, move || run(item));
        let threads: Result<Vec<_>, _> = items.map(spawn).collect();
        let threads = threads.map_err(Error::system("starting a thread"))?;
        first.map_or(Ok(()), run)?;
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|why| resume_unwind(why)))
    })
}
