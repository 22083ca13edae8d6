//! The fused call.

use super::operands::Operands;
use super::{AllReduce, DeviceSlice, Element, Input, Quantized};
use crate::{Call, Communicator, Result, RmsNorm, Stream};

/// The fusion of a residual add and RMSNorm, as [`RmsNorm`] defines it.
pub struct Norm<'a, T> {
    weight: &'a dyn DeviceSlice<T>,
    output: Output<'a, T>,
    residual_in: Option<&'a dyn DeviceSlice<T>>,
    residual_out: Option<&'a dyn DeviceSlice<T>>,
    eps: f32,
    weight_bias: f32,
}

enum Output<'a, T> {
    Normed(&'a dyn DeviceSlice<T>),
    /// With `normed` beside it, or not.
    Quantized(Quantized<'a>, Option<&'a dyn DeviceSlice<T>>),
}

impl<'a, T: Element> AllReduce<'a, T, Norm<'a, T>> {
    /// Sums every rank's `input` and normalises it into `normed`. Rows are as long as `weight`.
    pub fn rms_norm(
        input: impl Into<Input<'a, T>>,
        weight: &'a impl DeviceSlice<T>,
        normed: &'a mut impl DeviceSlice<T>,
    ) -> Self {
        Self::with_norm(input.into(), weight, Output::Normed(normed))
    }

    /// As [`rms_norm`](Self::rms_norm), with the result written over the input.
    pub fn rms_norm_in_place(
        tensor: &'a mut impl DeviceSlice<T>,
        weight: &'a impl DeviceSlice<T>,
    ) -> Self {
        Self::with_norm(Input::from(&*tensor), weight, Output::Normed(tensor))
    }

    /// As [`rms_norm`](Self::rms_norm), with the result written only in quantised form.
    pub fn rms_norm_quantized(
        input: impl Into<Input<'a, T>>,
        weight: &'a impl DeviceSlice<T>,
        quantized: Quantized<'a>,
    ) -> Self {
        Self::with_norm(input.into(), weight, Output::Quantized(quantized, None))
    }

    fn with_norm(
        input: Input<'a, T>,
        weight: &'a dyn DeviceSlice<T>,
        output: Output<'a, T>,
    ) -> Self {
        let eps = RmsNorm::DEFAULT_EPS;
        let norm =
            Norm { weight, output, residual_in: None, residual_out: None, eps, weight_bias: 0.0 };
        Self::new(input, weight.element_count(), norm)
    }

    /// Sets the one tensor that `normed` goes to. After
    /// [`rms_norm_quantized`](Self::rms_norm_quantized) that is an output more; otherwise it replaces
    /// the tensor given at first.
    pub fn normed(mut self, tensor: &'a mut impl DeviceSlice<T>) -> Self {
        match &mut self.fusion.output {
            Output::Normed(normed) => *normed = tensor,
            Output::Quantized(_, normed) => *normed = Some(tensor),
        }
        self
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
        self.launch_as(communicator, stream, |operands, input| {
            Ok(Call::fused(operands.shape, input, self.fusion.resolve(operands)?))
        })
    }
}

impl<T> Norm<'_, T> {
    fn resolve(&self, operands: &Operands) -> Result<RmsNorm> {
        let weight = operands.exactly("weight", self.weight, operands.shape.hidden)?;
        let mut norm = match &self.output {
            Output::Normed(normed) => RmsNorm::new(weight, operands.rows("normed", *normed)?),
            Output::Quantized(output, _) => RmsNorm::quantized(weight, output.resolve(operands)?),
        };
        if let Output::Quantized(_, Some(tensor)) = self.output {
            norm = norm.normed(operands.rows("normed", tensor)?);
        }
        if let Some(tensor) = self.residual_in {
            norm = norm.residual_in(operands.rows("residual_in", tensor)?);
        }
        if let Some(tensor) = self.residual_out {
            norm = norm.residual_out(operands.rows("residual_out", tensor)?);
        }
        Ok(norm.eps(self.eps).weight_bias(self.weight_bias))
    }
}
