//! [allfuse]'s fused all-reduce + residual + RMSNorm, and its other collectives, on [cudarc]'s
//! slices and streams.
//!
//! ```no_run
//! use allfuse_cudarc::{Comm, Id, Norm, allfuse::bf16, cudarc::driver::CudaContext};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
//! # let (rank, world_size, id) = (0, 1, Id::new()?);
//! let stream = CudaContext::new(rank)?.default_stream();
//! let comm = Comm::from_rank(stream.clone(), rank, world_size, id)?;
//!
//! let mut x = stream.clone_htod(&[bf16::ONE; 4 * 64])?; // This rank's part of 4 tokens.
//! let mut residual = stream.clone_htod(&[bf16::ONE; 4 * 64])?;
//! let weight = stream.clone_htod(&[bf16::ONE; 64])?;
//! comm.add_norm(&mut x, &mut residual, Norm::rms(&weight, 1e-6))?;
//!
//! let normed = allfuse_cudarc::to_host(&x)?; // Says which rank was missing, if one was.
//! assert!((normed[0].to_f32() - 1.0).abs() < 0.01);
//! # Ok(())
//! # }
//! ```
//!
//! [`Comm::lend`] gives every other collective and fusion. With the feature `nccl`, `Comm::from_nccl`
//! connects through the stack's NCCL communicator, with no id.
//!
//! The crate chooses neither cudarc's CUDA version nor its linking. Its default feature `fallbacks`
//! only lets cudarc build where nothing else does.

mod bands;
mod calls;
mod comm;
mod lender;
#[cfg(feature = "nccl")]
mod nccl;
mod results;
mod rows;

pub use allfuse::adapter::{Norm, config};
pub use allfuse::bootstrap::UniqueId as Id;
pub use comm::Comm;
pub use lender::Lender;
#[cfg(feature = "nccl")]
pub use nccl::nccl_bootstrap;
pub use results::{synchronize, to_host};
pub use rows::Rows;
pub use {allfuse, cudarc};
