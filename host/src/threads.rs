//! Work that must, or may, run side by side.

use crate::{Error, Result};

/// Runs `work` on a thread for each item, and returns the results in order or the first error.
pub(crate) fn each_on_a_thread<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let work = &work;
    std::thread::scope(|scope| {
        let spawn = |item| std::thread::Builder::new().spawn_scoped(scope, move || work(item));
        let threads: Result<Vec<_>, _> = items.into_iter().map(spawn).collect();
        let threads = threads.map_err(Error::system("starting a thread"))?.into_iter();
        threads
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
