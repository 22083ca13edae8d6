//! The weights of a call's norms.

use std::marker::PhantomData;

use allfuse_kernels::abi::stages::Stages;

use super::tensor::Tensor;
use super::{DeviceSlice, Element};
use crate::call::{Builder, Operand, Parts, builders, norm_forms};
use crate::{DType, Error, Result, Shape};

/// Which norms a call has, and their rows of `W`: the call's element type, or f32.
///
/// All but [`rms`](Self::rms) in the element type need their [`Pattern`](crate::Pattern).
#[must_use]
pub struct Weights<'a, W>(pub(super) Parts<Tensor<'a>>, PhantomData<&'a W>);

builders!(Weights<'a, W>; field: 0, tensor: Tensor<'a>);

impl<'a, W: Element> Weights<'a, W> {
    /// An RMSNorm. Rows are as long as `weight`.
    pub fn rms(weight: &'a impl DeviceSlice<W>) -> Self {
        let width = if W::DTYPE == DType::F32 { Stages::F32_WEIGHTS } else { Stages::NONE };
        Self(Parts::new(), PhantomData)
            .with_stage(Stages::NORM | width)
            .with_tensor(Operand::Weight, weight)
    }

    /// A [LayerNorm](crate::RmsNorm::layer_norm) without a bias.
    pub fn layer(weight: &'a impl DeviceSlice<W>) -> Self {
        Self::rms(weight).with_stage(Stages::LAYER_NORM)
    }

    /// A [LayerNorm](crate::RmsNorm::layer_norm) with a bias.
    pub fn layer_with_bias(weight: &'a impl DeviceSlice<W>, bias: &'a impl DeviceSlice<W>) -> Self {
        Self::layer(weight).with_tensor(Operand::NormBias, bias)
    }

    norm_forms!(with weights &'a impl DeviceSlice<W>);

    pub(super) fn hidden(&self) -> usize {
        self.0.get(Operand::Weight).map_or(0, Tensor::len)
    }

    /// Refuses weights of one 16-bit type on rows of another type.
    pub(super) fn check_type(shape: Shape) -> Result<()> {
        if [shape.dtype, DType::F32].contains(&W::DTYPE) {
            return Ok(());
        }
        let reason =
            format!("the weights are {}, which is neither f32 nor the rows' type", W::DTYPE);
        Err(Error::UnsupportedShape { shape, reason })
    }
}
