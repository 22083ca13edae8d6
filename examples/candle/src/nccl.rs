//! The model's collectives on NCCL, as a stack makes them without allfuse.

use allfuse_candle::Scalar;
use allfuse_candle::allfuse::{bf16, f16};
use anyhow::{Result, anyhow, bail};
use candle_core::cuda::cudarc::driver::{CudaSlice, CudaView};
use candle_core::cuda::cudarc::nccl::result::{NcclError, NcclStatus};
use candle_core::cuda::cudarc::nccl::{Comm, Id, NcclType, ReduceOp};
use candle_core::op::BackpropOp;
use candle_core::{CudaStorage, DType, Device, Shape, Storage, Tensor};

use crate::collectives::{Collectives, Lockstep, Sublayer};

pub struct Nccl {
    comm: Comm,
    lockstep: Lockstep,
}

impl Nccl {
    pub fn new_id() -> Result<Id> {
        Id::new().map_err(failed)
    }

    pub fn connect(
        device: &Device,
        rank: usize,
        ranks: usize,
        id: Id,
        lockstep: Lockstep,
    ) -> Result<Self> {
        let stream = device.as_cuda_device()?.cuda_stream();
        stream.context().bind_to_thread()?;
        Ok(Self { comm: Comm::from_rank(stream, rank, ranks, id).map_err(failed)?, lockstep })
    }

    fn all_reduce<T: Scalar + NcclType>(&self, x: &Tensor) -> Result<Tensor> {
        self.call::<T>(x, x.shape().clone(), |x, sum| self.comm.all_reduce(x, sum, &ReduceOp::Sum))
    }

    fn all_gather<T: Scalar + NcclType>(&self, part: &Tensor) -> Result<Tensor> {
        let len = part.elem_count() * self.comm.world_size();
        self.call::<T>(part, len.into(), |part, all| self.comm.all_gather(part, all))
    }

    /// `launch` writes all of a new tensor of that shape.
    fn call<T: Scalar + NcclType>(
        &self,
        input: &Tensor,
        shape: Shape,
        launch: impl FnOnce(&CudaView<T>, &mut CudaSlice<T>) -> Result<NcclStatus, NcclError>,
    ) -> Result<Tensor> {
        let input = input.contiguous()?;
        let (storage, layout) = input.storage_and_layout();
        let Storage::Cuda(storage) = &*storage else { bail!("NCCL takes only tensors on a GPU") };
        let start = layout.start_offset();
        let view = storage.as_cuda_slice::<T>()?.slice(start..start + input.elem_count());
        // SAFETY: NCCL writes every element.
        let mut output = unsafe { storage.device.alloc::<T>(shape.elem_count()) }?;
        self.lockstep.around(|| launch(&view, &mut output).map_err(failed))?;
        let output = Storage::Cuda(CudaStorage::wrap_cuda_slice(output, storage.device.clone()));
        Ok(Tensor::from_storage(output, shape, BackpropOp::none(), false))
    }
}

impl Collectives for Nccl {
    fn run(
        &self,
        state: [Tensor; 2],
        weights: &[Tensor],
        eps: f32,
        sublayer: Sublayer,
    ) -> Result<[Tensor; 2]> {
        weights.iter().enumerate().try_fold(state, |[residual, normed], (index, weight)| {
            let x = sublayer(index, 0..normed.dim(0)?, &normed)?;
            let sum = match x.dtype() {
                DType::F16 => self.all_reduce::<f16>(&x),
                DType::BF16 => self.all_reduce::<bf16>(&x),
                _ => self.all_reduce::<f32>(&x),
            };
            let total = (sum? + residual)?;
            let normed = candle_nn::ops::rms_norm(&total, weight, eps)?;
            Ok([total, normed])
        })
    }

    /// The ranks must divide the vocabulary.
    fn best_token(&self, _: u32, logits: &Tensor, _: usize) -> Result<u32> {
        let all = match logits.dtype() {
            DType::F16 => self.all_gather::<f16>(logits),
            DType::BF16 => self.all_gather::<bf16>(logits),
            _ => self.all_gather::<f32>(logits),
        };
        Ok(all?.argmax(0)?.to_scalar()?)
    }
}

/// cudarc's NCCL error is not a `std::error::Error`.
fn failed(error: NcclError) -> anyhow::Error {
    anyhow!("NCCL failed: {:?}", error.0)
}
