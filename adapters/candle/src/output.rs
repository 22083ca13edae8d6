//! Memory for a call's result.

#[cfg(feature = "cuda")]
use candle_core::cuda::{CudaDevice, CudaStorage, cudarc::driver::CudaSlice};
use candle_core::op::BackpropOp;
use candle_core::{Device, Result, Shape, Storage, Tensor, bail};

use crate::Scalar;

/// What becomes a tensor once calls have written it.
///
/// Calls never write to a `Tensor`, whose storage may be shared with any number of others.
#[derive(Debug)]
pub struct Output<T> {
    pub(crate) memory: Memory<T>,
    shape: Shape,
}

#[derive(Debug)]
pub(crate) enum Memory<T> {
    Host(Vec<T>),
    #[cfg(feature = "cuda")]
    Gpu(CudaSlice<T>, CudaDevice),
}

impl<T: Scalar> Output<T> {
    /// All zeros.
    pub fn zeros(shape: impl Into<Shape>, device: &Device) -> Result<Self> {
        let shape = shape.into();
        let memory = match device {
            Device::Cpu => Memory::Host(vec![T::zero(); len(&shape)?]),
            #[cfg(feature = "cuda")]
            Device::Cuda(gpu) => Memory::Gpu(gpu.alloc_zeros(len(&shape)?)?, gpu.clone()),
            _ => bail!("allfuse cannot reach the memory of {device:?}"),
        };
        Ok(Self { memory, shape })
    }

    /// A copy of a tensor, for the calls that work in place.
    pub fn copy_of(tensor: &Tensor) -> Result<Self> {
        check_storage::<T>(tensor)?;
        let tensor = tensor.contiguous()?;
        let (storage, layout) = tensor.storage_and_layout();
        let elements = layout.start_offset()..layout.start_offset() + tensor.elem_count();
        let memory = match &*storage {
            Storage::Cpu(storage) => Memory::Host(storage.as_slice()?[elements].to_vec()),
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => {
                let (gpu, all) = (&storage.device, storage.as_cuda_slice::<T>()?);
                let copy = gpu.cuda_stream().clone_dtod(&all.slice(elements));
                Memory::Gpu(copy.map_err(candle_core::Error::wrap)?, gpu.clone())
            }
            _ => bail!("allfuse cannot reach the memory of {tensor:?}"),
        };
        Ok(Self { memory, shape: tensor.shape().clone() })
    }

    /// As [`zeros`](Self::zeros), but leaves a GPU's memory uninitialised.
    ///
    /// # Safety
    /// A call must write every element before it becomes a tensor.
    pub(crate) unsafe fn unset(shape: impl Into<Shape>, device: &Device) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(gpu) = device {
            let shape = shape.into();
            // SAFETY: the caller's promise.
            let memory = Memory::Gpu(unsafe { gpu.alloc(len(&shape)?) }?, gpu.clone());
            return Ok(Self { memory, shape });
        }
        Self::zeros(shape, device)
    }

    /// The tensor, without a copy.
    pub fn into_tensor(self) -> Tensor {
        let storage = match self.memory {
            Memory::Host(values) => Storage::Cpu(T::to_cpu_storage_owned(values)),
            #[cfg(feature = "cuda")]
            Memory::Gpu(slice, gpu) => Storage::Cuda(CudaStorage::wrap_cuda_slice(slice, gpu)),
        };
        Tensor::from_storage(storage, self.shape, BackpropOp::none(), false)
    }
}

/// The number of elements. Fails if their size in bytes could overflow, for any element type.
fn len(shape: &Shape) -> Result<usize> {
    match shape.dims().iter().try_fold(1_usize, |len, &dim| len.checked_mul(dim)) {
        Some(len) if len <= isize::MAX as usize / size_of::<f64>() => Ok(len),
        _ => bail!("an output of {shape:?} is too large"),
    }
}

/// Fails if the tensor reaches past its storage, which the safe `Tensor::from_storage` allows.
pub(crate) fn check_storage<T: Scalar>(tensor: &Tensor) -> Result<()> {
    let (storage, layout) = tensor.storage_and_layout();
    let len = match &*storage {
        Storage::Cpu(storage) => storage.as_slice::<T>()?.len(),
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => storage.as_cuda_slice::<T>()?.len(),
        _ => bail!("allfuse cannot reach the memory of {tensor:?}"),
    };
    let reach = |(dim, stride): (&usize, &usize)| dim.saturating_sub(1).saturating_mul(*stride);
    let last = layout.dims().iter().zip(layout.stride()).map(reach);
    if !layout.dims().contains(&0) && last.fold(layout.start_offset(), usize::saturating_add) >= len
    {
        bail!("a tensor of {:?} exceeds its storage of {len} elements", layout.shape());
    }
    Ok(())
}
