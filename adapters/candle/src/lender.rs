//! candle's tensors as operands of allfuse's typed calls.

use std::ops::Deref;

use allfuse::adapter::{Loan, Loans};
use allfuse::bootstrap::BoxError;
use allfuse::{DeviceAddress, Stream};
#[cfg(feature = "cuda")]
use candle_core::cuda::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};
use candle_core::{Device, Error, Result, Storage, Tensor, bail};

use crate::output::{Memory, check_storage};
use crate::{Comm, Output, Scalar};

/// The alignment, in bytes, that the kernels demand of a tensor's address.
const ALIGNMENT: usize = 16;

impl Comm {
    /// Launches any of [`allfuse::typed`]'s calls on candle's tensors. If `calls` fails before any
    /// launch, one call counts as [skipped](allfuse::Communicator::skip).
    ///
    /// ```
    /// use allfuse_candle::allfuse::{Op, typed::Reduction};
    /// # use allfuse_candle::{Comm, Output, candle_core::{Result, Tensor}};
    ///
    /// fn largest(comm: &Comm, x: &Tensor) -> Result<Tensor> {
    ///     let mut largest = Output::<f32>::zeros(x.shape(), x.device())?;
    ///     comm.lend(|lender| {
    ///         let call = Reduction::all(lender.read(x)?, lender.write(&mut largest));
    ///         Ok(call.op(Op::Max).launch(comm, lender.stream())?)
    ///     })?;
    ///     Ok(largest.into_tensor())
    /// }
    /// ```
    pub fn lend<'a>(
        &'a self,
        calls: impl FnOnce(&Lender<'a>) -> std::result::Result<(), BoxError>,
    ) -> Result<()> {
        self.with_lender(|lender| {
            self.attempt(self.rank.stream(), || calls(lender)).map_err(Error::wrap)
        })
    }

    /// As [`lend`](Self::lend), but a failure counts as no call.
    pub(crate) fn with_lender<'a, R>(
        &'a self,
        calls: impl FnOnce(&Lender<'a>) -> Result<R>,
    ) -> Result<R> {
        let lender = Lender {
            loans: Loans::new(self.rank.stream()),
            device: &self.device,
            #[cfg(feature = "cuda")]
            stream: self.stream.as_deref(),
        };
        let outcome = calls(&lender)?;
        lender.loans.end().map(|()| outcome).map_err(Error::wrap)
    }
}

/// Lends tensors until [`Comm::lend`] returns. Calls refuse those of another device.
pub struct Lender<'a> {
    loans: Loans<'a, Box<dyn Guard + 'a>>,
    device: &'a Device,
    #[cfg(feature = "cuda")]
    stream: Option<&'a CudaStream>,
}

/// Anything that is kept only to be dropped.
trait Guard {}

impl<T> Guard for T {}

impl<'a> Lender<'a> {
    /// The stream to launch on.
    pub fn stream(&self) -> &Stream {
        self.loans.stream()
    }

    /// An input, whose elements must be `T`. It is copied unless it is contiguous and aligned.
    ///
    /// The tensor stays locked for reading, so do not change it in place before `lend` returns.
    pub fn read<T: Scalar>(&self, tensor: &'a Tensor) -> Result<&Loan<'_, T>> {
        let len = tensor.elem_count();
        if !tensor.device().same_device(self.device) {
            return Ok(self.loans.foreign(len));
        }
        check_storage::<T>(tensor)?;
        let offset = tensor.layout().start_offset() * size_of::<T>();
        let (address, guard): (_, Box<dyn Guard>) = if tensor.is_contiguous()
            && offset.is_multiple_of(ALIGNMENT)
        {
            let (storage, _) = tensor.storage_and_layout();
            (note_read::<T>(&storage)? + offset as u64, Box::new(Reading(storage, note_read::<T>)))
        } else {
            let copy = tensor.force_contiguous()?;
            let address = note_read::<T>(&copy.storage_and_layout().0)?;
            (address, Box::new(copy))
        };
        // SAFETY: the guard keeps the storage as it is, or is its only owner. Afterwards a GPU's
        // tensor is used on this same stream, or after the event of `note_read`. The loan is shared.
        Ok(unsafe { self.loans.lend(address, len, guard) })
    }

    /// An output, or a tensor that is changed in place.
    #[allow(clippy::mut_from_ref, reason = "each loan is new")]
    pub fn write<T: Scalar>(&self, output: &'a mut Output<T>) -> &mut Loan<'_, T> {
        match &mut output.memory {
            Memory::Host(values) if self.device.is_cpu() => {
                let address = values.as_mut_ptr().expose_provenance() as DeviceAddress;
                // SAFETY: the values are borrowed until the emulator is done.
                unsafe { self.loans.lend(address, values.len(), Box::new(())) }
            }
            Memory::Host(values) => self.loans.foreign(values.len()),
            #[cfg(feature = "cuda")]
            Memory::Gpu(slice, gpu) => {
                let (len, is_ours) =
                    (slice.len(), Device::Cuda(gpu.clone()).same_device(self.device));
                let Some(stream) = self.stream.filter(|_| is_ours) else {
                    return self.loans.foreign(len);
                };
                let (address, guard) = slice.device_ptr_mut(stream);
                // SAFETY: the slice belongs to this stream, and the guard orders any other after it.
                unsafe { self.loans.lend(address, len, Box::new(guard)) }
            }
        }
    }
}

/// A locked storage, and its `note_read`, which is called again once the calls are launched.
struct Reading<S: Deref<Target = Storage>>(S, fn(&Storage) -> Result<DeviceAddress>);

impl<S: Deref<Target = Storage>> Drop for Reading<S> {
    fn drop(&mut self) {
        _ = (self.1)(&self.0);
    }
}

/// Where the storage starts, if its elements are `T`. On a GPU cudarc orders the device's stream
/// after the last write, and the next write after what is on that stream now.
fn note_read<T: Scalar>(storage: &Storage) -> Result<DeviceAddress> {
    match storage {
        Storage::Cpu(storage) => Ok(storage.as_slice::<T>()?.as_ptr().expose_provenance() as _),
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => {
            Ok(storage.as_cuda_slice::<T>()?.device_ptr(&storage.device.cuda_stream()).0)
        }
        _ => bail!("allfuse cannot reach this device's memory"),
    }
}
