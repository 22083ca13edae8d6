//! Bootstraps over an all-gather that the application already has.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use super::{Bootstrap, BoxError};
use crate::deadline::Deadline;
use crate::{Result, threads};

/// A bootstrap over your own all-gather, such as NCCL's.
///
/// `all_gather` is [`Bootstrap::all_gather`], and should keep to the timeout that it is given. If
/// it cannot, use [`from_blocking_fn`].
///
/// ```
/// # use allfuse::{Bootstrap, bootstrap};
/// let alone = bootstrap::from_fn(0, 1, |mine, _timeout| Ok(mine.to_vec()));
/// assert_eq!(alone.world_size(), 1);
/// ```
pub fn from_fn<F>(rank: usize, world_size: usize, all_gather: F) -> impl Bootstrap
where
    F: FnMut(&[u8], Duration) -> Result<Vec<u8>, BoxError>,
{
    FromFn { rank, world_size, all_gather }
}

/// A bootstrap over an all-gather that has no timeout of its own.
///
/// `all_gather` runs on a thread of its own. If it is still blocked at the deadline, set-up fails
/// and leaves that thread behind.
pub fn from_blocking_fn<F>(
    rank: usize,
    world_size: usize,
    mut all_gather: F,
) -> Result<impl Bootstrap>
where
    F: FnMut(&[u8]) -> Result<Vec<u8>, BoxError> + Send + 'static,
{
    let (request, requests) = mpsc::channel::<(Vec<u8>, mpsc::Sender<_>)>();
    threads::spawn("bootstrap", move || {
        let _ = requests.iter().try_for_each(|(mine, reply)| reply.send(all_gather(&mine)));
    })?;
    Ok(from_fn(rank, world_size, move |mine, timeout| {
        let (reply, replies) = mpsc::channel();
        // If the thread has ended, this drops `reply`, which the wait below reports.
        let _ = request.send((mine.to_vec(), reply));
        let mut deadline = Deadline::after(timeout);
        while let Some(wait) = deadline.next_wait() {
            match replies.recv_timeout(wait) {
                Err(RecvTimeoutError::Timeout) => {}
                reply => return reply.map_err(|_| "the all-gather panicked or timed out")?,
            }
        }
        Err(format!("the all-gather did not return within {timeout:?}").into())
    }))
}

struct FromFn<F> {
    rank: usize,
    world_size: usize,
    all_gather: F,
}

impl<F: FnMut(&[u8], Duration) -> Result<Vec<u8>, BoxError>> Bootstrap for FromFn<F> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn all_gather(&mut self, mine: &[u8], timeout: Duration) -> Result<Vec<u8>, BoxError> {
        (self.all_gather)(mine, timeout)
    }
}
