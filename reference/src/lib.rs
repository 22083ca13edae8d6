//! What allfuse must compute, written plainly and sharing no code with it.
//!
//! A [`Problem`] holds every rank's inputs. [`Problem::solve`] gives the [`Expected`] outputs,
//! which judge a rank's [`Outputs`] by the numerics contract.

mod expected;
mod format;
mod problem;
mod spoiled;
mod tensor;

pub use expected::{Accuracy, Expected, Mismatch, Outputs};
pub use format::Format;
pub use problem::{Norm, Problem};
pub use tensor::Tensor;
