//! The element types: how a pack widens to f32 and rounds back.

use core::array::from_fn;
use core::ops::IndexMut;

use super::{Pack, Thread};

/// An element type, as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ElementKind {
    /// See [`F16`].
    F16,
    /// See [`Bf16`].
    Bf16,
    /// See [`F32`].
    F32,
}

impl ElementKind {
    /// The type's part of a kernel's name.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::F32 => "f32",
        }
    }
}

/// An element type. All rounding is to nearest even, and keeps subnormals.
pub trait Element: Copy {
    /// The type, as a value.
    const KIND: ElementKind;
    /// The number of elements in a pack.
    const PER_PACK: usize;
    /// Negative zeros, which leave every addend's bits as they are.
    const IDENTITY: Pack;
    /// A pack's elements as f32.
    type Values: Copy + IndexMut<usize, Output = f32>;

    /// Converts a pack to f32, exactly.
    fn widen(thread: impl Thread, pack: Pack) -> Self::Values;
    /// Rounds to this type.
    fn round(thread: impl Thread, values: Self::Values) -> Pack;
    /// Adds and rounds once. For the 16-bit types that equals rounding the f32 sum, since f32's
    /// precision is at least twice theirs plus two bits.
    fn add(thread: impl Thread, a: Pack, b: Pack) -> Pack;

    /// Changes each of a pack's values.
    fn map(values: Self::Values, f: impl Fn(f32) -> f32) -> Self::Values {
        Self::zip(values, values, |value, _| f(value))
    }

    /// Combines two packs' values, element by element.
    fn zip(mut a: Self::Values, b: Self::Values, f: impl Fn(f32, f32) -> f32) -> Self::Values {
        for i in 0..Self::PER_PACK {
            a[i] = f(a[i], b[i]);
        }
        a
    }
}

/// IEEE half precision.
#[derive(Clone, Copy)]
pub struct F16;

impl Element for F16 {
    const KIND: ElementKind = ElementKind::F16;
    const PER_PACK: usize = 8;
    const IDENTITY: Pack = Pack([0x8000_8000; 4]);
    type Values = [f32; 8];

    fn widen(thread: impl Thread, pack: Pack) -> [f32; 8] {
        from_fn(|i| thread.widen_f16((pack.0[i / 2] >> (i % 2 * 16)) as u16))
    }

    fn round(thread: impl Thread, values: [f32; 8]) -> Pack {
        Pack(from_fn(|i| thread.round_f16x2(values[2 * i], values[2 * i + 1])))
    }

    fn add(thread: impl Thread, a: Pack, b: Pack) -> Pack {
        Pack(from_fn(|i| thread.add_f16x2(a.0[i], b.0[i])))
    }
}

/// bfloat16: the upper half of an f32.
#[derive(Clone, Copy)]
pub struct Bf16;

impl Element for Bf16 {
    const KIND: ElementKind = ElementKind::Bf16;
    const PER_PACK: usize = 8;
    const IDENTITY: Pack = Pack([0x8000_8000; 4]);
    type Values = [f32; 8];

    fn widen(_: impl Thread, pack: Pack) -> [f32; 8] {
        from_fn(|i| f32::from_bits((pack.0[i / 2] >> (i % 2 * 16)) << 16))
    }

    fn round(thread: impl Thread, values: [f32; 8]) -> Pack {
        Pack(from_fn(|i| thread.round_bf16x2(values[2 * i], values[2 * i + 1])))
    }

    fn add(thread: impl Thread, a: Pack, b: Pack) -> Pack {
        Pack(from_fn(|i| thread.add_bf16x2(a.0[i], b.0[i])))
    }
}

/// IEEE single precision.
#[derive(Clone, Copy)]
pub struct F32;

impl Element for F32 {
    const KIND: ElementKind = ElementKind::F32;
    const PER_PACK: usize = 4;
    const IDENTITY: Pack = Pack([0x8000_0000; 4]);
    type Values = [f32; 4];

    fn widen(_: impl Thread, pack: Pack) -> [f32; 4] {
        pack.0.map(f32::from_bits)
    }

    fn round(_: impl Thread, values: [f32; 4]) -> Pack {
        Pack(values.map(f32::to_bits))
    }

    fn add(thread: impl Thread, a: Pack, b: Pack) -> Pack {
        let sum = Self::zip(Self::widen(thread, a), Self::widen(thread, b), |a, b| a + b);
        Self::round(thread, sum)
    }
}
