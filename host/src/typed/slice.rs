//! The tensors that the safe layer takes.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::{Buffer, DType, DeviceAddress, Stream};

/// A type that the kernels compute on: `f32`, or the `half` crate's `f16` or `bf16`.
pub trait Element: Pod + sealed::Sealed {
    /// The same type, as a value.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($element:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $element {}

        impl Element for $element {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f16 => F16, bf16 => Bf16, f32 => F32);

/// A type that a [`Reduction`](super::Reduction) takes: an [`Element`], `f64`, or an integer of 8, 32 or
/// 64 bits.
pub trait Reducible: Pod + sealed::Sealed {
    /// The same type, as a value.
    const TYPE: DType;
}

impl<T: Element> Reducible for T {
    const TYPE: DType = T::DTYPE;
}

macro_rules! reducibles {
    ($($number:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $number {}

        impl Reducible for $number {
            const TYPE: DType = DType::$dtype;
        }
    )*};
}

reducibles!(f64 => F64, i8 => I8, u8 => U8, i32 => I32, u32 => U32, i64 => I64, u64 => U64);

/// Contiguous elements in device memory, whose uses are ordered by one stream.
///
/// [`Buffer`] is one. Implement this for your own tensor type to use it without `unsafe`.
///
/// # Safety
/// Whenever [`belongs_to`](Self::belongs_to) holds for a stream:
/// - [`element_count`](Self::element_count) elements lie at [`address`](Self::address), in memory
///   of that stream's device;
/// - whatever frees or writes them later comes after the work that is on that stream by then;
/// - so does whatever reads them later, if that work was given `&mut Self`;
/// - work put on that stream now comes after all earlier uses of them.
pub unsafe trait DeviceSlice<T> {
    /// The address of the first element.
    fn address(&self) -> DeviceAddress;

    /// The number of elements.
    fn element_count(&self) -> usize;

    /// Whether this is the stream that orders its uses.
    fn belongs_to(&self, stream: &Stream) -> bool;
}

// SAFETY: a buffer owns its memory, and its copies and `Drop` wait for its stream.
unsafe impl<T: Pod> DeviceSlice<T> for Buffer<T> {
    fn address(&self) -> DeviceAddress {
        self.address()
    }

    fn element_count(&self) -> usize {
        self.len()
    }

    fn belongs_to(&self, stream: &Stream) -> bool {
        self.stream() == stream
    }
}
