//! Fused tensor-parallel all-reduce + residual + RMSNorm for NVIDIA GPUs.

pub mod bootstrap;
mod call;
mod communicator;
mod config;
mod device;
mod error;
mod fault;
pub mod harness;
mod plan;
mod platform;
mod probe;
mod setup;
mod shape;

pub use bootstrap::Bootstrap;
pub use call::{Call, Release, RmsNorm, Strategy};
pub use communicator::Communicator;
pub use config::Config;
pub use device::{Backend, Buffer, CpuOptions, Device, Event, Graph, RawStream, Stream};
pub use error::{Error, Result};
pub use fault::{CallInfo, Fault, Monitor};
pub use plan::Plan;
pub use probe::CudaDriver;
pub use setup::{Broadcast, HandleKind, Transport};
pub use shape::{DType, DeviceAddress, Shape};
