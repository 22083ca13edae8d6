//! The quantised output of a fused call.

use super::DeviceSlice;
use super::tensor::Tensor;
use crate::Quantization;
use crate::call::{Builder, Operand, Parts, builders, quantizers};

/// [`allfuse::Quantized`](crate::Quantized), on typed tensors. FP8, FP4 and INT8 are held as bytes.
///
/// [`Quantization::value_bytes`] and [`Quantization::scale_bytes`] give the tensors' sizes.
#[must_use]
pub struct Quantized<'a>(pub(super) Parts<Tensor<'a>>);

builders!(Quantized<'a>; field: 0, tensor: Tensor<'a>);

impl<'a> Quantized<'a> {
    quantizers!(
        &'a mut impl DeviceSlice<u8>,
        &'a mut impl DeviceSlice<f32>,
        &'a impl DeviceSlice<f32>
    );
}
