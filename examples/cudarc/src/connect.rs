//! Set-up: through NCCL, from an id, or from one thread for all ranks.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use crate::stack::Stack;

/// `None` on every rank if it fails on any. The log then says why.
pub fn through_nccl(nccl: &cudarc::nccl::Comm) -> Option<allfuse_cudarc::Comm> {
    allfuse_cudarc::Comm::from_nccl(&allfuse_cudarc::config(), nccl).ok()
}

/// Connects ranks that have no NCCL communicator.
pub fn one_rank(stack: &Stack, id: allfuse_cudarc::Id) -> Option<allfuse_cudarc::Comm> {
    let comm = allfuse_cudarc::Comm::from_rank(stack.stream.clone(), stack.rank, stack.ranks, id);
    comm.inspect_err(|error| eprintln!("keeping NCCL: {error}")).ok()
}

/// Connects every rank from one thread, in a stack that calls NCCL's `from_devices`.
pub fn all_ranks(streams: &[Arc<CudaStream>]) -> Option<Vec<allfuse_cudarc::Comm>> {
    let comms = allfuse_cudarc::Comm::from_devices(streams.to_vec());
    comms.inspect_err(|error| eprintln!("keeping NCCL: {error}")).ok()
}
