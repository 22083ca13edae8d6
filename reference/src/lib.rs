//! What allfuse must compute, written plainly and sharing no code with it.
//!
//! A [`Problem`] holds every rank's inputs. [`Problem::solve`] gives the [`Expected`] outputs,
//! which judge a rank's [`Outputs`] by the numerics contract. A [`Fusion`] adds the optional stages.
//! The other [`collectives`] are plain functions.

pub mod collectives;
mod expected;
mod experts;
mod format;
mod fusion;
mod int8_wire;
pub mod messages;
mod minifloat;
mod mismatch;
mod norm;
pub mod numbers;
mod pre_norm;
mod problem;
mod quantizer;
mod scale_layouts;
mod sigmoid;
mod spoiled;
mod streams;
mod tensor;

pub use expected::{Accuracy, Expected, Outputs};
pub use experts::Experts;
pub use format::Format;
pub use fusion::Fusion;
pub use mismatch::Mismatch;
pub use norm::{Forms, Norm, Normed};
pub use problem::Problem;
pub use quantizer::{QuantizedBytes, Quantizer};
pub use streams::Streams;
pub use tensor::Tensor;
