//! The fused call.

use super::{AllReduce, DeviceSlice, Element};
use crate::{Call, Communicator, Result, RmsNorm, Stream};

/// The fusion of a residual add and RMSNorm, as [`RmsNorm`] defines it.
pub struct Norm<'a, T> {
    weight: &'a dyn DeviceSlice<T>,
    normed: &'a dyn DeviceSlice<T>,
    residual_in: Option<&'a dyn DeviceSlice<T>>,
    residual_out: Option<&'a dyn DeviceSlice<T>>,
    eps: f32,
    weight_bias: f32,
}

impl<'a, T: Element> AllReduce<'a, T, Norm<'a, T>> {
    /// Sums every rank's `input` and normalises it into `normed`. Rows are as long as `weight`.
    pub fn rms_norm(
        input: &'a impl DeviceSlice<T>,
        weight: &'a impl DeviceSlice<T>,
        normed: &'a mut impl DeviceSlice<T>,
    ) -> Self {
        Self::with_norm(input, weight, normed)
    }

    /// As [`rms_norm`](Self::rms_norm), with the result written over the input.
    pub fn rms_norm_in_place(
        tensor: &'a mut impl DeviceSlice<T>,
        weight: &'a impl DeviceSlice<T>,
    ) -> Self {
        Self::with_norm(tensor, weight, tensor)
    }

    fn with_norm(
        input: &'a dyn DeviceSlice<T>,
        weight: &'a dyn DeviceSlice<T>,
        normed: &'a dyn DeviceSlice<T>,
    ) -> Self {
        let eps = RmsNorm::DEFAULT_EPS;
        let norm =
            Norm { weight, normed, residual_in: None, residual_out: None, eps, weight_bias: 0.0 };
        Self::new(input, weight.element_count(), norm)
    }

    /// Adds the sum to this tensor, in place, and normalises the result.
    pub fn residual(mut self, tensor: &'a mut impl DeviceSlice<T>) -> Self {
        self.fusion.residual_in = Some(tensor);
        self.fusion.residual_out = Some(tensor);
        self
    }

    /// As [`RmsNorm::residual_in`].
    pub fn residual_in(mut self, tensor: &'a impl DeviceSlice<T>) -> Self {
        self.fusion.residual_in = Some(tensor);
        self
    }

    /// As [`RmsNorm::residual_out`].
    pub fn residual_out(mut self, tensor: &'a mut impl DeviceSlice<T>) -> Self {
        self.fusion.residual_out = Some(tensor);
        self
    }

    /// As [`RmsNorm::eps`].
    pub fn eps(mut self, eps: f32) -> Self {
        self.fusion.eps = eps;
        self
    }

    /// As [`RmsNorm::weight_bias`].
    pub fn weight_bias(mut self, weight_bias: f32) -> Self {
        self.fusion.weight_bias = weight_bias;
        self
    }

    /// Queues the call on the stream that its tensors belong to.
    ///
    /// # Errors
    /// As for [`Communicator::launch`], and if a tensor has the wrong length or stream.
    pub fn launch(self, communicator: &Communicator, stream: &Stream) -> Result<()> {
        let Norm { weight, normed, residual_in, residual_out, eps, weight_bias } = self.fusion;
        self.launch_as(communicator, stream, |operands, input| {
            let weight = operands.row("weight", weight)?;
            let mut norm = RmsNorm::new(weight, operands.rows("normed", normed)?);
            if let Some(tensor) = residual_in {
                norm = norm.residual_in(operands.rows("residual_in", tensor)?);
            }
            if let Some(tensor) = residual_out {
                norm = norm.residual_out(operands.rows("residual_out", tensor)?);
            }
            Ok(Call::fused(operands.shape, input, norm.eps(eps).weight_bias(weight_bias)))
        })
    }
}
