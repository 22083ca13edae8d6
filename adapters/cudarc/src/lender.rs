//! cudarc's slices as operands of allfuse's typed calls.

use std::sync::Arc;

use allfuse::Stream;
use allfuse::adapter::{Loan, Loans};
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};

use crate::Comm;

impl Comm {
    /// Launches any of [`allfuse::typed`]'s calls on cudarc's slices and views.
    ///
    /// Like cudarc's own launches, the calls are ordered with other streams' uses of the slices,
    /// unless event tracking is off.
    ///
    /// ```
    /// use allfuse_cudarc::allfuse::typed::{AllReduce, Quantized};
    /// # use allfuse_cudarc::{Comm, allfuse::{Result, bf16}, cudarc::driver::CudaSlice};
    ///
    /// # fn layer(comm: &Comm, x: &CudaSlice<bf16>, weight: &CudaSlice<bf16>, residual: &mut CudaSlice<bf16>,
    /// #     fp8: &mut CudaSlice<u8>, scales: &mut CudaSlice<f32>) -> Result<()> {
    /// comm.lend(|lender| {
    ///     let output = Quantized::fp8_per_token(lender.write(fp8), lender.write(scales));
    ///     AllReduce::rms_norm_quantized(lender.read(x), lender.read(weight), output)
    ///         .residual(lender.write(residual))
    ///         .launch(comm, lender.stream())
    /// })
    /// # }
    /// ```
    ///
    /// A slice that is only read cannot be an output:
    ///
    /// ```compile_fail,E0308
    /// # use allfuse_cudarc::{Comm, allfuse::typed::Reduction, cudarc::driver::CudaSlice};
    /// # fn layer(comm: &Comm, x: &CudaSlice<f32>) {
    /// comm.lend(|lender| Reduction::all_in_place(lender.read(x)).launch(comm, lender.stream()));
    /// # }
    /// ```
    ///
    /// Nor can one be freed before the call that it is lent to:
    ///
    /// ```compile_fail,E0597
    /// # use allfuse_cudarc::{Comm, allfuse::typed::Reduction};
    /// # fn layer(comm: &Comm) {
    /// comm.lend(|lender| {
    ///     let loan = {
    ///         let mut x = comm.stream().alloc_zeros::<f32>(8).unwrap();
    ///         lender.write(&mut x)
    ///     };
    ///     Reduction::all_in_place(loan).launch(comm, lender.stream())
    /// });
    /// # }
    /// ```
    pub fn lend<'a, R>(&'a self, calls: impl FnOnce(&Lender<'a>) -> R) -> R {
        calls(&Lender { loans: Loans::new(self.rank.stream()), stream: self.stream() })
    }
}

/// Lends slices until [`Comm::lend`] returns. Calls refuse those of another `CudaContext`.
pub struct Lender<'a> {
    loans: Loans<'a, SyncOnDrop<'a>>,
    stream: &'a CudaStream,
}

impl<'a> Lender<'a> {
    /// The stream to launch on.
    pub fn stream(&self) -> &Stream {
        self.loans.stream()
    }

    /// An input.
    pub fn read<T>(&self, slice: &'a impl DevicePtr<T>) -> &Loan<'_, T> {
        if !self.can_order(slice.stream()) {
            return self.loans.foreign(slice.len());
        }
        let (address, guard) = slice.device_ptr(self.stream);
        // SAFETY: cudarc has ordered the stream after the last write, and the guard orders the next
        // after the calls. The loan is shared.
        unsafe { self.loans.lend(address, slice.len(), guard) }
    }

    /// An output, or a tensor that is changed in place.
    #[allow(clippy::mut_from_ref, reason = "each loan is new")]
    pub fn write<T>(&self, slice: &'a mut impl DevicePtrMut<T>) -> &mut Loan<'_, T> {
        let len = slice.len();
        if !self.can_order(slice.stream()) {
            return self.loans.foreign(len);
        }
        let (address, guard) = slice.device_ptr_mut(self.stream);
        // SAFETY: cudarc has ordered the stream after every use, and the guard orders the next
        // after the calls.
        unsafe { self.loans.lend(address, len, guard) }
    }

    /// Whether cudarc can order `other` with our stream. The contexts must be one object: two
    /// `CudaContext`s of one GPU are equal, but neither tracks the other's streams.
    fn can_order(&self, other: &CudaStream) -> bool {
        other == self.stream || Arc::ptr_eq(other.context(), self.stream.context())
    }
}
