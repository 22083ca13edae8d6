//! [allfuse]'s fused all-reduce + residual + RMSNorm, and its other collectives, on
//! [candle](candle_core)'s tensors.
//!
//! Tensors on the CPU run on allfuse's emulated GPU, so a stack's sharding can be tested anywhere.
//! The feature `cuda` adds those on GPUs, and `nccl` connects through the stack's NCCL communicator.
//!
//! ```
//! use allfuse_candle::candle_core::{DType, Device, Error, Tensor};
//! use allfuse_candle::{Comm, Norm, to_host};
//!
//! fn layer(comm: Comm) -> Result<f32, Error> {
//!     let ones = |dims: &[usize]| Tensor::ones(dims, DType::F32, &Device::Cpu);
//!     let (x, residual, weight) = (ones(&[4, 64])?, ones(&[4, 64])?, ones(&[64])?);
//!     let [residual, _normed] = comm.add_norm(&x, &residual, Norm::rms(&weight, 1e-6))?;
//!     to_host(&residual.mean_all()?)?.to_scalar() // Says which rank was missing, if one was.
//! }
//!
//! fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let comms = Comm::from_devices(&[Device::Cpu, Device::Cpu])?;
//!     let spawn = |comm: Comm| std::thread::spawn(|| layer(comm));
//!     let ranks: Vec<_> = comms.into_iter().map(spawn).collect();
//!     for rank in ranks {
//!         assert_eq!(rank.join().unwrap()?, 1.0 + 1.0 + 1.0);
//!     }
//!     Ok(())
//! }
//! ```
//!
//! [`Comm::add_rms_norm_in_bands`] hides a prefill's calls behind its GEMMs.
//! [`Comm::lend`] gives every other collective and fusion. No call has a gradient.

mod bands;
mod calls;
mod comm;
mod lender;
mod messages;
mod output;
mod results;
mod rows;
mod scalar;

pub use allfuse::adapter::{Norm, config};
pub use allfuse::bootstrap::UniqueId as Id;
#[cfg(feature = "nccl")]
pub use allfuse_cudarc::nccl_bootstrap;
pub use comm::Comm;
pub use lender::Lender;
pub use output::Output;
pub use results::{synchronize, to_host};
pub use rows::Rows;
pub use scalar::Scalar;
pub use {allfuse, candle_core};
