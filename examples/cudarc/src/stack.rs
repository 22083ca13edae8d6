//! What the stack has without allfuse: a stream, its collectives and an add + RMSNorm.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use allfuse_cudarc::allfuse::bootstrap::Threads;
use allfuse_cudarc::allfuse::{Bootstrap, bf16};
use anyhow::{Result, anyhow};
use cudarc::driver::{CudaSlice, CudaStream};
use cudarc::nccl::result::NcclError;
use cudarc::nccl::{Comm, ReduceOp};

pub const EPS: f32 = 1e-6;
const TIMEOUT: Duration = Duration::from_secs(60);

/// One rank.
pub struct Stack {
    pub rank: usize,
    pub ranks: usize,
    pub stream: Arc<CudaStream>,
    pub peers: Peers,
}

pub enum Peers {
    Nccl(Comm),
    /// By default NCCL refuses two ranks on one GPU, so there the host stands in for it.
    Host(RefCell<Threads>),
}

impl Stack {
    pub fn all_reduce(&self, tensor: &mut CudaSlice<bf16>) -> Result<()> {
        match &self.peers {
            Peers::Nccl(nccl) => {
                nccl.all_reduce_in_place(tensor, &ReduceOp::Sum).map_err(nccl_error)?;
            }
            Peers::Host(threads) => {
                let mine = self.stream.clone_dtoh(tensor)?;
                let all = all_gather(threads, bytemuck::cast_slice(&mine))?;
                let all: Vec<bf16> = bytemuck::pod_collect_to_vec(&all);
                let sum = |index| all[index..].iter().step_by(mine.len()).sum::<bf16>();
                self.stream.memcpy_htod(&Vec::from_iter((0..mine.len()).map(sum)), tensor)?;
            }
        }
        Ok(())
    }

    /// A real stack has a kernel for this. To need no CUDA compiler, this one uses the host.
    pub fn add_rms_norm(
        &self,
        x: &mut CudaSlice<bf16>,
        residual: &mut CudaSlice<bf16>,
        weight: &CudaSlice<bf16>,
    ) -> Result<()> {
        let mut total = self.stream.clone_dtoh(residual)?;
        add(&mut total, &self.stream.clone_dtoh(x)?);
        self.stream.memcpy_htod(&total, residual)?;
        Ok(self.stream.memcpy_htod(&rms_norm(&total, &self.stream.clone_dtoh(weight)?), x)?)
    }
}

pub fn add(total: &mut [bf16], term: &[bf16]) {
    total.iter_mut().zip(term).for_each(|(total, term)| *total += term);
}

pub fn rms_norm(rows: &[bf16], weight: &[bf16]) -> Vec<bf16> {
    let normed = rows.chunks(weight.len()).flat_map(|row| {
        let mean_square = row.iter().map(|x| x.to_f32().powi(2)).sum::<f32>() / row.len() as f32;
        let scale = (mean_square + EPS).sqrt().recip();
        row.iter().zip(weight).map(move |(x, w)| bf16::from_f32(x.to_f32() * scale * w.to_f32()))
    });
    normed.collect()
}

/// cudarc's NCCL error is not a `std::error::Error`.
pub fn nccl_error(error: NcclError) -> anyhow::Error {
    anyhow!("NCCL failed: {:?}", error.0)
}

/// Every rank's bytes, through the host.
pub fn all_gather(threads: &RefCell<Threads>, mine: &[u8]) -> Result<Vec<u8>> {
    threads.borrow_mut().all_gather(mine, TIMEOUT).map_err(anyhow::Error::from_boxed)
}
