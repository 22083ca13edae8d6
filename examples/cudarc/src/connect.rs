//! Set-up, where each rank connects for itself and where one thread connects them all.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use crate::stack::Stack;

/// `None` on every rank if it fails on any.
pub fn one_rank(stack: &Stack, id: allfuse_cudarc::Id) -> Option<allfuse_cudarc::Comm> {
    let comm = allfuse_cudarc::Comm::from_rank(stack.stream.clone(), stack.rank, stack.ranks, id);
    comm.inspect_err(|error| eprintln!("keeping NCCL: {error}")).ok()
}

/// Connects every rank from one thread, in a stack that calls NCCL's `from_devices`.
pub fn all_ranks(streams: &[Arc<CudaStream>]) -> Option<Vec<allfuse_cudarc::Comm>> {
    let comms = allfuse_cudarc::Comm::from_devices(streams.to_vec());
    comms.inspect_err(|error| eprintln!("keeping NCCL: {error}")).ok()
}
