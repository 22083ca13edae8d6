//! Fused tensor-parallel all-reduce + residual + RMSNorm for NVIDIA GPUs.

pub mod bootstrap;
mod error;
mod platform;
mod setup;

pub use bootstrap::Bootstrap;
pub use error::{Error, Result};
pub use setup::{Broadcast, HandleKind, Transport};
