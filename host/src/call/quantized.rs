//! The quantised output of a fused call.

use super::builder::{Builder, Parts, builders};
use super::{Operand, Quantization};
use crate::DeviceAddress;

/// Where [`RmsNorm::quantized`](crate::RmsNorm::quantized) writes, and in which [`Quantization`].
///
/// [`Quantization::value_bytes`] and [`Quantization::scale_bytes`] give the sizes of `values` and
/// `scales`. Where `normed` has a NaN or an infinity, the scale that covers it is NaN.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Quantized(pub(super) Parts<DeviceAddress>);

builders!(Quantized; field: 0, tensor: DeviceAddress);

/// The constructors and setters of the raw and the typed `Quantized`, given the types of a tensor of
/// bytes and one of f32 that are written, and of an f32 that is read.
macro_rules! quantizers {
    ($Bytes:ty, $Floats:ty, $Given:ty) => {
        /// [`Quantization::Fp8Static`], which reads `scale`: one positive f32 on the device.
        pub fn fp8_static(values: $Bytes, scale: $Given) -> Self {
            Self::of(Quantization::Fp8Static, values).with_tensor(Operand::GivenScale, scale)
        }

        /// [`Quantization::Fp8PerToken`].
        pub fn fp8_per_token(values: $Bytes, scales: $Floats) -> Self {
            Self::of(Quantization::Fp8PerToken, values).with_tensor(Operand::Scales, scales)
        }

        /// [`Quantization::Fp8PerGroup`]. A group is a multiple of 16 bytes that divides the row.
        pub fn fp8_per_group(values: $Bytes, scales: $Floats, group_size: usize) -> Self {
            Self::of(Quantization::Fp8PerGroup(group_size), values)
                .with_tensor(Operand::Scales, scales)
        }

        /// [`Quantization::Fp8PerGroupPacked`]. A group is a multiple of 16 bytes that divides the row.
        pub fn fp8_per_group_packed(values: $Bytes, scales: $Bytes, group_size: usize) -> Self {
            Self::of(Quantization::Fp8PerGroupPacked(group_size), values)
                .with_tensor(Operand::Scales, scales)
        }

        /// [`Quantization::Fp8PerGroupColumns`]. A group is a multiple of 16 bytes that divides the row.
        pub fn fp8_per_group_columns(values: $Bytes, scales: $Floats, group_size: usize) -> Self {
            Self::of(Quantization::Fp8PerGroupColumns(group_size), values)
                .with_tensor(Operand::Scales, scales)
        }

        /// [`Quantization::Nvfp4`], which reads `global_scale`: one positive f32 on the device.
        pub fn nvfp4(values: $Bytes, scales: $Bytes, global_scale: $Given) -> Self {
            Self::of(Quantization::Nvfp4, values)
                .with_tensor(Operand::Scales, scales)
                .with_tensor(Operand::GivenScale, global_scale)
        }

        /// [`Quantization::Nvfp4Swizzled`], which reads `global_scale`: one positive f32 on the device.
        pub fn nvfp4_swizzled(values: $Bytes, scales: $Bytes, global_scale: $Given) -> Self {
            Self::of(Quantization::Nvfp4Swizzled, values)
                .with_tensor(Operand::Scales, scales)
                .with_tensor(Operand::GivenScale, global_scale)
        }

        /// [`Quantization::Nvfp4Swizzled8x4`], which reads `global_scale`: one positive f32 on the device.
        pub fn nvfp4_swizzled_8x4(values: $Bytes, scales: $Bytes, global_scale: $Given) -> Self {
            Self::of(Quantization::Nvfp4Swizzled8x4, values)
                .with_tensor(Operand::Scales, scales)
                .with_tensor(Operand::GivenScale, global_scale)
        }

        /// [`Quantization::Mxfp8`].
        pub fn mxfp8(values: $Bytes, scales: $Bytes) -> Self {
            Self::of(Quantization::Mxfp8, values).with_tensor(Operand::Scales, scales)
        }

        /// [`Quantization::Mxfp8Swizzled`].
        pub fn mxfp8_swizzled(values: $Bytes, scales: $Bytes) -> Self {
            Self::of(Quantization::Mxfp8Swizzled, values).with_tensor(Operand::Scales, scales)
        }

        /// [`Quantization::Mxfp4`].
        pub fn mxfp4(values: $Bytes, scales: $Bytes) -> Self {
            Self::of(Quantization::Mxfp4, values).with_tensor(Operand::Scales, scales)
        }

        /// [`Quantization::Mxfp4Swizzled`].
        pub fn mxfp4_swizzled(values: $Bytes, scales: $Bytes) -> Self {
            Self::of(Quantization::Mxfp4Swizzled, values).with_tensor(Operand::Scales, scales)
        }

        /// [`Quantization::Int8PerToken`].
        pub fn int8_per_token(values: $Bytes, scales: $Floats) -> Self {
            Self::of(Quantization::Int8PerToken, values).with_tensor(Operand::Scales, scales)
        }

        /// Rounds each f32 scale of a group up to a power of two. It is only for
        /// [`fp8_per_group`](Self::fp8_per_group) and [`fp8_per_group_columns`](Self::fp8_per_group_columns).
        pub fn power_of_two_scales(self) -> Self {
            self.with(|recipe| recipe.has_power_of_two_scales = true)
        }

        /// Caps `amax` at `bound`, one positive f32 on the device, so that larger values saturate. It is
        /// only for [`fp8_per_token`](Self::fp8_per_token).
        pub fn amax_bound(self, bound: $Given) -> Self {
            self.with_tensor(Operand::AmaxBound, bound)
        }

        fn of(quantization: Quantization, values: $Bytes) -> Self {
            Self(Parts::new())
                .with(|recipe| recipe.quantize(quantization))
                .with_tensor(Operand::Quantized, values)
        }
    };
}

pub(crate) use quantizers;

impl Quantized {
    quantizers!(DeviceAddress, DeviceAddress, DeviceAddress);
}
