//! Set-up in a stack whose ranks each connect for themselves, as processes must.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allfuse::{Communicator, Config, DType, Device, bootstrap};
use anyhow::{Result, ensure};
use cudarc::driver::CudaStream;
use cudarc::nccl::{Comm, Id};

use crate::stack::{Stack, nccl_error};

pub fn connect_nccl(stream: Arc<CudaStream>, rank: usize, ranks: usize, id: Id) -> Result<Comm> {
    Comm::from_rank(stream, rank, ranks, id).map_err(nccl_error)
}

pub fn connect_allfuse(stack: &Stack) -> Result<Communicator> {
    let device = Device::cuda(stack.stream.context().ordinal())?;
    let gather = |mine: &[u8], timeout| Ok(stack.all_gather(mine, timeout)?);
    let mut bootstrap = bootstrap::from_fn(stack.rank, stack.ranks, gather);
    Ok(Communicator::connect(&Config::new(DType::Bf16), &device, &mut bootstrap)?)
}

pub fn all_gather(nccl: &Comm, mine: &[u8], timeout: Duration) -> Result<Vec<u8>> {
    let stream = nccl.stream();
    let mut all = stream.alloc_zeros(mine.len() * nccl.world_size())?;
    nccl.all_gather(&stream.clone_htod(mine)?, &mut all).map_err(nccl_error)?;
    let (gathered, start) = (stream.record_event(None)?, Instant::now());
    while !gathered.try_is_complete()? {
        ensure!(start.elapsed() < timeout, "a rank is missing after {timeout:?}");
    }
    Ok(stream.clone_dtoh(&all)?)
}
