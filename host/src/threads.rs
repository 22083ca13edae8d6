//! The library's own threads.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use crate::{Error, Result};

/// Starts a thread called `allfuse-<role>`.
pub(crate) fn spawn(role: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let builder = Builder::new().name(format!("allfuse-{role}"));
    builder.spawn(work).map_err(Error::system("starting a thread"))
}

/// A thread that calls a function every 50 ms. Dropping the ticker waits for the thread to end.
pub(crate) struct Ticker(Option<(Sender<()>, JoinHandle<()>)>);

impl Ticker {
    pub(crate) fn start(role: &str, mut tick: impl FnMut() + Send + 'static) -> Result<Self> {
        let (running, stopped) = channel();
        let thread = spawn(role, move || {
            while stopped.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout)
            {
                tick();
            }
        })?;
        Ok(Self(Some((running, thread))))
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        if let Some((running, thread)) = self.0.take() {
            drop(running);
            // A panic of the thread has been printed, and must not make a drop panic too.
            let _ = thread.join();
        }
    }
}

/// Runs `work` on a thread for each item, and returns the results in order or the first error.
pub(crate) fn each_on_a_thread<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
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
