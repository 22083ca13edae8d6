//! The element types of candle's tensors.

use candle_core::WithDType;

/// An element type that candle has on every device of this build.
pub trait Scalar: WithDType + sealed::OnGpu {}

mod sealed {
    #[cfg(feature = "cuda")]
    use candle_core::cuda::{CudaDType, cudarc::driver};

    #[cfg(feature = "cuda")]
    pub trait OnGpu: CudaDType + driver::DeviceRepr + driver::ValidAsZeroBits {}
    #[cfg(not(feature = "cuda"))]
    pub trait OnGpu {}
}

macro_rules! scalars {
    ($($scalar:ty),*) => {$(
        impl sealed::OnGpu for $scalar {}
        impl Scalar for $scalar {}
    )*};
}

scalars!(u8, u32, i16, i32, i64, allfuse::f16, allfuse::bf16, f32, f64);

/// Evaluates `$body` with `$T` as the type of a `DType`: one that every kernel computes on, one that sums take, or any scalar.
macro_rules! with_type {
    ($dtype:expr, $T:ident: Element => $body:expr) => {
        with_type!($dtype, $T, $body; F16 allfuse::f16, BF16 allfuse::bf16, F32 f32)
    };
    ($dtype:expr, $T:ident: Reducible => $body:expr) => {
        with_type!(
            $dtype, $T, $body;
            U8 u8, U32 u32, I32 i32, I64 i64, F16 allfuse::f16, BF16 allfuse::bf16, F32 f32, F64 f64
        )
    };
    ($dtype:expr, $T:ident: Scalar => $body:expr) => {
        with_type!(
            $dtype, $T, $body;
            U8 u8, U32 u32, I16 i16, I32 i32, I64 i64,
            F16 allfuse::f16, BF16 allfuse::bf16, F32 f32, F64 f64
        )
    };
    ($dtype:expr, $T:ident, $body:expr; $($variant:ident $type:ty),*) => {
        match $dtype {
            $(candle_core::DType::$variant => {
                type $T = $type;
                $body
            })*
            other => candle_core::bail!("allfuse has no such call for the dtype {other:?}"),
        }
    };
}

pub(crate) use with_type;
