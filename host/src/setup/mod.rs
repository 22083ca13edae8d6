//! Set-up: from a bootstrap to memory that every rank can write.
//!
//! Ranks move in lockstep. Each takes a local step that waits for nobody, then all exchange the
//! outcome through the [`Group`]. So they fail or fall back together, the only wait is the
//! bootstrap's, and no rank makes a blocking driver call before the others have done their part.

mod barrier;
mod bindings;
mod fallback;
mod group;
mod handles;
mod host_window;
mod lifelines;
mod local_memory;
mod mailbox;
mod multicast;
mod peer_window;
mod per_process;
mod placement;
mod scratch;
mod shared_memory;
#[cfg(test)]
mod tests;
mod topology;
mod transport;
mod watchdog;

pub(crate) use fallback::{Attempt, first_that_works};
pub(crate) use group::Group;
pub(crate) use host_window::take_overdue_views;
pub(crate) use lifelines::Lifelines;
pub(crate) use local_memory::LocalMemory;
pub(crate) use shared_memory::SharedMemory;
pub(crate) use transport::Policy;
pub use transport::{Broadcast, Transport, TransportKind};
pub(crate) use watchdog::Watchdogs;
