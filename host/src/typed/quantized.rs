//! The quantised output of a fused call.

use super::DeviceSlice;
use super::operands::Operands;
use crate::{Quantization, Result};

/// [`allfuse::Quantized`](crate::Quantized), on typed tensors. FP8 and FP4 are held as bytes.
///
/// [`Quantization::value_bytes`] and [`Quantization::scale_bytes`] give the tensors' sizes.
#[must_use]
pub struct Quantized<'a> {
    quantization: Quantization,
    values: &'a dyn DeviceSlice<u8>,
    scales: Option<Scales<'a>>,
    given_scale: Option<&'a dyn DeviceSlice<f32>>,
}

enum Scales<'a> {
    Floats(&'a dyn DeviceSlice<f32>),
    Bytes(&'a dyn DeviceSlice<u8>),
}

impl<'a> Quantized<'a> {
    /// [`Quantization::Fp8Static`], which reads `scale`: one positive number.
    pub fn fp8_static(
        values: &'a mut impl DeviceSlice<u8>,
        scale: &'a impl DeviceSlice<f32>,
    ) -> Self {
        Self {
            quantization: Quantization::Fp8Static,
            values,
            scales: None,
            given_scale: Some(scale),
        }
    }

    /// [`Quantization::Fp8PerToken`].
    pub fn fp8_per_token(
        values: &'a mut impl DeviceSlice<u8>,
        scales: &'a mut impl DeviceSlice<f32>,
    ) -> Self {
        Self::scaled(Quantization::Fp8PerToken, values, Scales::Floats(scales))
    }

    /// [`Quantization::Fp8PerGroup`].
    pub fn fp8_per_group(
        values: &'a mut impl DeviceSlice<u8>,
        scales: &'a mut impl DeviceSlice<f32>,
        group_size: usize,
    ) -> Self {
        Self::scaled(Quantization::Fp8PerGroup(group_size), values, Scales::Floats(scales))
    }

    /// [`Quantization::Fp8PerGroupPacked`].
    pub fn fp8_per_group_packed(
        values: &'a mut impl DeviceSlice<u8>,
        scales: &'a mut impl DeviceSlice<u8>,
        group_size: usize,
    ) -> Self {
        Self::scaled(Quantization::Fp8PerGroupPacked(group_size), values, Scales::Bytes(scales))
    }

    /// [`Quantization::Nvfp4`], which reads `global_scale`: one positive number.
    pub fn nvfp4(
        values: &'a mut impl DeviceSlice<u8>,
        scales: &'a mut impl DeviceSlice<u8>,
        global_scale: &'a impl DeviceSlice<f32>,
    ) -> Self {
        let scaled = Self::scaled(Quantization::Nvfp4, values, Scales::Bytes(scales));
        Self { given_scale: Some(global_scale), ..scaled }
    }

    /// [`Quantization::Nvfp4Swizzled`], which reads `global_scale`: one positive number.
    pub fn nvfp4_swizzled(
        values: &'a mut impl DeviceSlice<u8>,
        scales: &'a mut impl DeviceSlice<u8>,
        global_scale: &'a impl DeviceSlice<f32>,
    ) -> Self {
        Self {
            quantization: Quantization::Nvfp4Swizzled,
            ..Self::nvfp4(values, scales, global_scale)
        }
    }

    fn scaled(
        quantization: Quantization,
        values: &'a dyn DeviceSlice<u8>,
        scales: Scales<'a>,
    ) -> Self {
        Self { quantization, values, scales: Some(scales), given_scale: None }
    }

    pub(super) fn resolve(&self, operands: &Operands) -> Result<crate::Quantized> {
        let (quantization, shape) = (self.quantization, operands.shape);
        // A bad group size would otherwise be blamed on the length of the scales.
        quantization.check(shape)?;
        let bytes = quantization.scale_bytes(shape);
        let scales = self.scales.as_ref().map(|scales| match *scales {
            Scales::Floats(scales) => operands.batched("scales", scales, bytes / size_of::<f32>()),
            Scales::Bytes(scales) => operands.batched("scales", scales, bytes),
        });
        let given_scale = self.given_scale.map(|scale| operands.exactly("scale", scale, 1));
        Ok(crate::Quantized {
            quantization,
            values: operands.batched("values", self.values, quantization.value_bytes(shape))?,
            scales: scales.transpose()?,
            given_scale: given_scale.transpose()?,
        })
    }
}
