//! How ranks find one another during set-up.
//!
//! Set-up needs a rank, a world size and an all-gather of a few hundred bytes: a [`Bootstrap`].
//! The communicator does not keep it. Resetting, resuming and tuning each borrow one again.
//!
//! | Ranks are | Use |
//! |---|---|
//! | threads of one process | [`Threads`] |
//! | processes of one host | [`Rendezvous`], under a name or a [`UniqueId`] |
//! | processes of an MPI job, on any hosts | `from_mpi`, with the feature `mpi` |
//! | already connected, by NCCL or a channel of yours | [`from_fn`], [`from_blocking_fn`] |

mod closure;
mod failures;
mod forks;
mod link;
#[cfg(feature = "mpi")]
mod mpi;
mod rendezvous;
pub(crate) mod socket;
#[cfg(test)]
mod tests;
mod threads;
mod unique_id;

use std::time::Duration;

pub use closure::{from_blocking_fn, from_fn};
use failures::cancelled;
pub(crate) use failures::{check_rank, no_answer};
#[cfg(feature = "mpi")]
pub use mpi::from_mpi;
pub use rendezvous::Rendezvous;
pub use threads::Threads;
pub use unique_id::UniqueId;

/// The error of a bootstrap, of any type.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// One rank's end of a channel between the ranks of a group.
///
/// Only the group's own ranks take part, so any subset of a job can form a communicator.
#[auto_impl::auto_impl(&mut, Box)]
pub trait Bootstrap {
    /// This rank's position in the group, below [`world_size`](Self::world_size).
    fn rank(&self) -> usize;

    /// The number of ranks in the group.
    fn world_size(&self) -> usize;

    /// Returns every rank's `mine`, concatenated in rank order.
    ///
    /// All ranks pass the same number of bytes, as NCCL's and MPI's all-gathers demand.
    ///
    /// # Errors
    /// Fail once `timeout` has passed, naming the missing ranks if you know them: set-up waits for
    /// its peers nowhere else, so this is what keeps it from hanging. Time for which this process is
    /// stopped need not count.
    fn all_gather(&mut self, mine: &[u8], timeout: Duration) -> Result<Vec<u8>, BoxError>;

    /// As [`all_gather`](Self::all_gather), but fails early once `is_cancelled` returns true.
    /// [`Threads`] and [`Rendezvous`] call it ten times a second, and tell the other ranks. By
    /// default it is called only before the wait.
    fn all_gather_unless(
        &mut self,
        is_cancelled: &dyn Fn() -> bool,
        mine: &[u8],
        timeout: Duration,
    ) -> Result<Vec<u8>, BoxError> {
        if is_cancelled() {
            Err(cancelled(self.rank()).into())
        } else {
            self.all_gather(mine, timeout)
        }
    }
}
