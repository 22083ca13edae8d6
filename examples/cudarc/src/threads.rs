//! Set-up in a stack whose ranks are threads of one process.

use std::sync::Arc;

use allfuse::{Communicator, Config, DType, Device};
use anyhow::Result;
use cudarc::driver::CudaStream;
use cudarc::nccl::Comm;

use crate::stack::nccl_error;

pub fn connect_nccl(streams: &[Arc<CudaStream>]) -> Result<Vec<Comm>> {
    Comm::from_devices(streams.to_vec()).map_err(nccl_error)
}

pub fn connect_allfuse(streams: &[Arc<CudaStream>]) -> Result<Vec<Communicator>> {
    let devices = streams.iter().map(|stream| Device::cuda(stream.context().ordinal()));
    let devices: Vec<_> = devices.collect::<Result<_, _>>()?;
    Ok(Communicator::connect_all(&Config::new(DType::Bf16), &devices)?)
}
