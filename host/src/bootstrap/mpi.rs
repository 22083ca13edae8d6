//! Ranks that are processes of an MPI job, on one host or several.

use std::time::Duration;

use mpi::request::StaticScope;
use mpi::traits::{Communicator, CommunicatorCollectives};

use super::{Bootstrap, BoxError, from_fn};
use crate::deadline::Deadline;

const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// A bootstrap over an MPI communicator: the world, or any group split from it.
///
/// MPI cannot cancel a collective. After a timeout the communicator is out of step and
/// `MPI_Finalize` may wait for ever, so end the job with `abort`.
///
/// ```no_run
/// let universe = mpi::initialize().unwrap();
/// let world = universe.world();
/// let bootstrap = allfuse::bootstrap::from_mpi(&world);
/// ```
pub fn from_mpi(communicator: &impl Communicator) -> impl Bootstrap {
    let (rank, world_size) = (communicator.rank() as usize, communicator.size() as usize);
    from_fn(rank, world_size, move |mine, timeout| all_gather(communicator, mine, timeout))
}

fn all_gather(
    communicator: &impl Communicator,
    mine: &[u8],
    timeout: Duration,
) -> Result<Vec<u8>, BoxError> {
    let mut deadline = Deadline::after(timeout);
    // The bytes to send, then room for those to receive. MPI owns them until the request completes.
    let buffer = Box::into_raw(mine.repeat(1 + communicator.size() as usize).into_boxed_slice());
    // SAFETY: the buffer is freed only below, once MPI is done with it.
    let (sent, received) = unsafe { (*buffer).split_at_mut(mine.len()) };
    let mut request = communicator.immediate_all_gather_into(StaticScope, &*sent, received);
    while let Err(pending) = request.test() {
        if deadline.next_wait().is_none() {
            std::mem::forget(pending);
            return Err(format!("not every MPI rank answered within {timeout:?}").into());
        }
        request = pending;
        std::thread::sleep(POLL_INTERVAL);
    }
    // SAFETY: the request, which held the only borrows, is complete.
    Ok(unsafe { Box::from_raw(buffer) }[mine.len()..].to_vec())
}
