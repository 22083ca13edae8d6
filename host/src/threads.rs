//! The library's own threads.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use scopeguard::ScopeGuard;

use crate::bootstrap::Threads;
use crate::config::check_world_size;
use crate::{Error, Result};

/// Starts a thread called `allfuse-<role>`.
pub(crate) fn spawn(role: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let builder = Builder::new().name(format!("allfuse-{role}"));
    builder.spawn(work).map_err(Error::system("starting a thread"))
}

/// A thread that calls a function every 50 ms. Dropping the ticker waits for the thread to end.
pub(crate) type Ticker = ScopeGuard<Ticking, fn(Ticking)>;
type Ticking = (Sender<()>, JoinHandle<()>);

pub(crate) fn ticker(role: &str, mut tick: impl FnMut() + Send + 'static) -> Result<Ticker> {
    let (running, stopped) = channel();
    let thread = spawn(role, move || {
        while stopped.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout) {
            tick();
        }
    })?;
    Ok(scopeguard::guard((running, thread), |(running, thread)| {
        drop(running);
        // A panic of the thread has been printed, and must not make a drop panic too.
        let _ = thread.join();
    }))
}

/// Runs `work` on a thread for each item, and returns the results in order or the first error.
pub fn each_on_a_thread<I: Send, T: Send, E: From<Error> + Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    let work = &work;
    std::thread::scope(|scope| {
        let spawn = |item| Builder::new().spawn_scoped(scope, move || work(item));
        let threads: Result<Vec<_>, _> = items.into_iter().map(spawn).collect();
        let threads = threads.map_err(Error::system("starting a thread"))?.into_iter();
        threads
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

/// Takes a step that needs all the ranks at once, each on a thread and with its end of a bootstrap.
pub fn together<R: Send, T: Send>(
    ranks: impl ExactSizeIterator<Item = R>,
    step: impl Fn(R, Threads) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    check_world_size(ranks.len())?;
    let bootstraps = Threads::group(ranks.len());
    each_on_a_thread(ranks.zip(bootstraps), |(rank, own)| step(rank, own))
}
