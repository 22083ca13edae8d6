//! Fused tensor-parallel all-reduce + residual + RMSNorm for NVIDIA GPUs.
//!
//! Under tensor parallelism every transformer layer sums its ranks' partial outputs, adds the
//! residual and normalises. allfuse does the three in one kernel, which gives up at a deadline if a
//! rank is missing, and whose results do not depend on the batch.
//!
//! # A first call
//!
//! Two ranks on emulated GPUs. For real ones, enable the feature `cuda-dynamic` and say
//! [`Backend::Cuda`].
//!
//! ```
//! use allfuse::{Backend, Communicator, Config, DType, Device, typed::AllReduce};
//!
//! # fn main() -> allfuse::Result<()> {
//! let devices = Device::for_ranks(Backend::Cpu, 2)?;
//! let mut ranks = Vec::new();
//! for communicator in Communicator::connect_all(&Config::new(DType::F32), &devices)? {
//!     let stream = communicator.device().stream()?;
//!     let x = stream.upload(&[1.5_f32; 4 * 64])?; // This rank's part of 4 tokens.
//!     let residual = stream.upload(&[1.0_f32; 4 * 64])?;
//!     let weight = stream.upload(&[0.5_f32; 64])?;
//!     ranks.push((communicator, stream, x, residual, weight));
//! }
//! for (communicator, stream, x, residual, weight) in &mut ranks {
//!     let call = AllReduce::rms_norm_in_place(x, weight).residual(residual).eps(1e-6);
//!     call.launch(communicator, stream)?;
//! }
//! for (communicator, _, x, residual, _) in &ranks {
//!     let (normed, residual) = (x.read()?, residual.read()?);
//!     communicator.status()?; // Says which rank was missing, if one was.
//!     assert_eq!(residual[0], 1.5 + 1.5 + 1.0);
//!     assert!((normed[0] - 0.5).abs() < 1e-6);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! # Where to go next
//!
//! | To | See |
//! |---|---|
//! | connect ranks that are processes, or over your own channel | [`Communicator::connect`], [`bootstrap`] |
//! | call on typed tensors, without `unsafe` | [`typed`] |
//! | call on cudarc's slices or candle's tensors | the crates `allfuse-cudarc` and `allfuse-candle`; [`adapter`] to write another |
//! | call on the addresses and streams of any binding | [`Call`], [`Communicator::launch`] |
//! | know the arithmetic | [`RmsNorm`] |
//! | add quantised outputs, MoE inputs or a bias | [`Config::pattern`], [`Quantized`], [`MoeFinalize`], [`Call::bias`] |
//! | serve Gemma, Granite or StarCoder2, f32 norm weights, or views | [`RmsNorm::pre_norm`] and the forms after it, [`Strides`] |
//! | gather, scatter, broadcast or take an argmax, in place of NCCL | [`Collective`], [`Config::collective`] |
//! | send and receive, or make an all-to-all | [`Messages`], [`typed::Transfer`], [`Config::messages`] |
//! | hide a prefill's call behind its GEMMs | [`Config::copy_engines`], [`Communicator::begin`], [`Communicator::bands`] |
//! | have peers read a GEMM's output where it lies | [`Communicator::allocate`] |
//! | time the plans on your hardware, and keep the result | [`Communicator::tune`], [`Tuning`] |
//! | notice a missing rank, and recover | [`Fault`], [`Communicator::on_fault`], [`Call::label`], [`Monitor`], [`Communicator::reset`] |
//!
//! # Features
//!
//! | Feature | Adds | Needs |
//! |---|---|---|
//! | `cuda-dynamic` | NVIDIA GPUs of compute capability 8.0 or more, if a driver is found at run time | nothing |
//! | `cuda` | the same through `cust`, in place of `cuda-dynamic` if both are on | a toolkit's `libcuda` stub to build, and the driver to start |
//! | `mpi` | set-up over an MPI communicator | an MPI library and libclang |

pub mod adapter;
mod arch;
pub mod bootstrap;
mod call;
mod collective;
mod communicator;
mod config;
mod copies;
mod deadline;
mod device;
mod error;
mod fault;
#[doc(hidden)]
pub mod harness;
#[cfg(test)]
mod layering;
mod messages;
mod plan;
mod platform;
mod probe;
mod setup;
mod shape;
mod threads;
mod tune;
pub mod typed;
#[cfg(test)]
mod verifier;

pub use arch::Arch;
pub use bootstrap::Bootstrap;
pub use call::{
    Call, Factor, HyperConnections, Input, MoeFinalize, MoeReduction, Pattern, Quantization,
    Quantized, Release, RmsNorm, Strides,
};
pub use collective::{Collective, Op};
pub use communicator::{Communicator, Flight};
pub use config::Config;
#[doc(hidden)]
pub use device::ClientContext;
pub use device::{Backend, Buffer, CpuOptions, Device, Event, Graph, RawStream, Stream};
pub use error::{Error, Result};
pub use fault::{CallInfo, Fault, FaultReport, Monitor};
pub use half::{bf16, f16};
pub use messages::Messages;
pub use plan::{Plan, Strategy, Wire};
pub use platform::sharing::{HandleKind, Interconnect};
pub use probe::CudaDriver;
pub use setup::{Broadcast, Transport, TransportKind};
pub use shape::{DType, DeviceAddress, Shape};
pub use tune::{Cache, TuneOptions, Tuning};

/// Calls of any collective and stages, made from plain data: fill in a [`Recipe`](fixture::Recipe), ask it for
/// each [`Operand`](fixture::Operand)'s layout, and have it make the call on your addresses.
///
/// Public only for this project's program, tests and comparison. Any release may change it.
#[doc(hidden)]
pub mod fixture {
    pub use allfuse_kernels::abi::stages::Stages;

    pub use crate::call::{Experts, Layout, Number, Operand, Recipe};
    pub use crate::collective::{Definition, Flow, Part};
    pub use crate::shape::{Extent, RankInfo};

    /// What a collective takes, and who holds its tensors.
    pub fn definition(collective: crate::Collective) -> &'static Definition {
        collective.definition()
    }
}
