//! The fused call, and its forms that keep only a share of the rows.

use std::marker::PhantomData;

use allfuse_kernels::abi::stages::Stages;

use super::all_reduce::launches;
use super::draft::Draft;
use super::{AllReduce, DeviceSlice, Element, Input, Quantized, Weights};
use crate::call::{Builder, Number, Operand, norm_forms};
use crate::shape::Extent;
use crate::{Collective, Communicator, DType, Error, Result, Stream};

/// The fusion of a residual add and a norm with weights of `W`, as [`RmsNorm`](crate::RmsNorm) defines it.
pub struct Norm<'a, T, W = T> {
    /// The types of the residual where it is read and where it is written, which must be the same.
    residual_types: [Option<DType>; 2],
    types: PhantomData<&'a (T, W)>,
}

impl<'a, T: Element> AllReduce<'a, T, Norm<'a, T>> {
    /// Sums every rank's `input` and normalises it into `normed`. Rows are as long as `weight`.
    pub fn rms_norm(
        input: impl Into<Input<'a, T>>,
        weight: &'a impl DeviceSlice<T>,
        normed: &'a mut impl DeviceSlice<T>,
    ) -> Self {
        Self::norm(input, Weights::rms(weight), normed)
    }

    /// As [`rms_norm`](Self::rms_norm), with the result written over the input.
    pub fn rms_norm_in_place(
        tensor: &'a mut impl DeviceSlice<T>,
        weight: &'a impl DeviceSlice<T>,
    ) -> Self {
        Self::norm_in_place(tensor, Weights::rms(weight))
    }

    /// As [`rms_norm`](Self::rms_norm), with the result written only in quantised form.
    pub fn rms_norm_quantized(
        input: impl Into<Input<'a, T>>,
        weight: &'a impl DeviceSlice<T>,
        quantized: Quantized<'a>,
    ) -> Self {
        Self::norm_quantized(input, Weights::rms(weight), quantized)
    }
}

impl<'a, T: Element, W: Element> AllReduce<'a, T, Norm<'a, T, W>> {
    /// Sums every rank's `input` and normalises it into `normed`, with any kind of [`Weights`].
    pub fn norm(
        input: impl Into<Input<'a, T>>,
        weights: Weights<'a, W>,
        normed: &'a mut impl DeviceSlice<T>,
    ) -> Self {
        Self::with_weights(input.into(), weights).normed(normed)
    }

    /// As [`norm`](Self::norm), with the result written over the input.
    pub fn norm_in_place(tensor: &'a mut impl DeviceSlice<T>, weights: Weights<'a, W>) -> Self {
        let mut call = Self::with_weights(Input::from(&*tensor), weights);
        call.draft = call.draft.in_place(Operand::Output, Operand::Input);
        call
    }

    /// As [`norm`](Self::norm), with the result written only in quantised form.
    pub fn norm_quantized(
        input: impl Into<Input<'a, T>>,
        weights: Weights<'a, W>,
        quantized: Quantized<'a>,
    ) -> Self {
        let mut call = Self::with_weights(input.into(), weights);
        call.draft.parts = call.draft.parts.merged(&quantized.0);
        call
    }

    fn with_weights(mut input: Input<'a, T>, weights: Weights<'a, W>) -> Self {
        input.0 = input.0.merged(&weights.0);
        Self::new(input, weights.hidden(), Norm { residual_types: [None; 2], types: PhantomData })
    }

    /// Sets the one tensor that `normed` goes to. After
    /// [`rms_norm_quantized`](Self::rms_norm_quantized) that is an output more; otherwise it replaces
    /// the tensor given at first.
    pub fn normed(self, tensor: &'a mut impl DeviceSlice<T>) -> Self {
        self.with_tensor(Operand::Output, tensor)
    }

    /// Adds the sum to this tensor, in place, and normalises the result.
    pub fn residual(self, tensor: &'a mut impl DeviceSlice<T>) -> Self {
        self.reading(&*tensor).writing(&*tensor)
    }

    /// As [`RmsNorm::residual_in`](crate::RmsNorm::residual_in).
    pub fn residual_in(self, tensor: &'a impl DeviceSlice<T>) -> Self {
        self.reading(tensor)
    }

    /// As [`RmsNorm::residual_out`](crate::RmsNorm::residual_out).
    pub fn residual_out(self, tensor: &'a mut impl DeviceSlice<T>) -> Self {
        self.writing(tensor)
    }

    /// As [`residual`](Self::residual), but an [f32 one](crate::RmsNorm::f32_residual).
    pub fn f32_residual(self, tensor: &'a mut impl DeviceSlice<f32>) -> Self {
        self.reading(&*tensor).writing(&*tensor)
    }

    /// As [`residual_in`](Self::residual_in), but an [f32 one](crate::RmsNorm::f32_residual).
    pub fn f32_residual_in(self, tensor: &'a impl DeviceSlice<f32>) -> Self {
        self.reading(tensor)
    }

    /// As [`residual_out`](Self::residual_out), but an [f32 one](crate::RmsNorm::f32_residual).
    pub fn f32_residual_out(self, tensor: &'a mut impl DeviceSlice<f32>) -> Self {
        self.writing(tensor)
    }

    fn reading<R: Element>(mut self, residual: &'a impl DeviceSlice<R>) -> Self {
        self.fusion.residual_types[0] = Some(R::DTYPE);
        self.with_tensor(Operand::ResidualIn, residual)
    }

    fn writing<R: Element>(mut self, residual: &'a impl DeviceSlice<R>) -> Self {
        self.fusion.residual_types[1] = Some(R::DTYPE);
        self.with_tensor(Operand::ResidualOut, residual)
    }

    norm_forms!(of any norm);
    norm_forms!(around the add);

    /// Makes it a [`Call::sharded_norm`](crate::Call::sharded_norm): the residuals hold only this rank's
    /// [`share`](Communicator::share) of the rows.
    pub fn sharded(self) -> Self {
        self.with(|recipe| recipe.collective = Collective::ShardedNorm)
    }

    /// Makes it a [`Call::reduce_scatter_norm`](crate::Call::reduce_scatter_norm): the residuals and `normed`
    /// hold only this rank's [`share`](Communicator::share) of the rows. In place, the result replaces those rows.
    pub fn scattered(self) -> Self {
        self.with(|recipe| recipe.collective = Collective::ReduceScatter)
    }

    launches!();

    fn checked(self) -> (Draft<'a, T>, Result<Extent>) {
        let [read, written] = self.fusion.residual_types;
        let width =
            if read.or(written) == Some(DType::F32) { Stages::F32_RESIDUAL } else { Stages::NONE };
        let check = |shape| match (read, written) {
            (Some(read), Some(written)) if read != written => {
                let reason = format!("`residual_in` is {read}, but `residual_out` is {written}");
                Err(Error::UnsupportedShape { shape, reason })
            }
            _ => Weights::<W>::check_type(shape),
        };
        self.with_stage(width).checked_by(check)
    }
}
