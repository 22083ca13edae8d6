//! Fused tensor-parallel all-reduce + residual + RMSNorm for NVIDIA GPUs.

mod error;
mod platform;

pub use error::{Error, Result};
