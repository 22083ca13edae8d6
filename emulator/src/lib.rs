//! Runs allfuse's kernels on the CPU, each GPU thread as a coroutine. An implementation detail:
//! depend on `allfuse` instead.
//!
//! The CPU back end calls [`run`], which runs a launch to its end on the host's memory. The verifier
//! uses [`Stepped`], whose threads stop at every [`Request`]. Both use the one thread type
//! [`Emulated`], so the kernels are compiled once, here, and not with every build of the library.

mod block;
mod grid;
mod native;
mod request;
mod running;
mod stacks;
mod stepped;
mod thread;

pub use block::Passed;
pub use grid::Host;
pub use native::run;
pub use request::{AsyncStore, Order, Request, Span, pack_of};
pub use running::{Entry, Launch};
pub use stacks::{StackMapping, Stacks};
pub use stepped::Stepped;
pub use thread::Emulated;

/// The kernel whose entry point has this name.
// Inlining would make the caller's crate compile every kernel again.
#[inline(never)]
pub fn find(name: &str) -> Option<Entry> {
    allfuse_kernels::collective::find(name)
}
