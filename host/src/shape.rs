//! Element types and tensor shapes.

use std::ops::Range;

use allfuse_kernels::abi::PACK_BYTES;
use allfuse_kernels::abi::numbers::NumberType;
use allfuse_kernels::hardware::ElementKind;
use derive_more::Display;
use strum::VariantArray;

/// A device address, as the driver's `CUdeviceptr`. On the CPU back end, a host address.
pub type DeviceAddress = u64;

/// The type of a tensor's elements. Those beyond [`ALL`](Self::ALL) are for the reductions without a norm.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, VariantArray, strum::Display,
)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum DType {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
    /// FP8 with 4 bits of exponent, and no infinity.
    E4m3,
    /// FP8 with 5 bits of exponent.
    E5m2,
    /// A signed integer of 8 bits.
    I8,
    /// An unsigned integer of 8 bits.
    U8,
    /// A signed integer of 32 bits.
    I32,
    /// An unsigned integer of 32 bits.
    U32,
    /// A signed integer of 64 bits.
    I64,
    /// An unsigned integer of 64 bits.
    U64,
}

impl DType {
    /// The element types that all collectives and fusions take, and that a [`Config`](crate::Config) lists.
    pub const ALL: &[Self] = &[Self::F16, Self::Bf16, Self::F32];

    /// Every element type. A flat all-reduce, a reduce and a plain reduce-scatter take each.
    pub const REDUCIBLE: &[Self] = Self::VARIANTS;

    /// The size of one element.
    pub const fn bytes(self) -> usize {
        self.number_type().bytes() as usize
    }

    pub(crate) const fn per_pack(self) -> usize {
        PACK_BYTES as usize / self.bytes()
    }

    /// The PTX module that has its kernels. Those for any type lie in that of f32.
    pub(crate) const fn kind(self) -> ElementKind {
        match self {
            Self::F16 => ElementKind::F16,
            Self::Bf16 => ElementKind::Bf16,
            _ => ElementKind::F32,
        }
    }

    pub(crate) const fn number_type(self) -> NumberType {
        match self {
            Self::F16 => NumberType::F16,
            Self::Bf16 => NumberType::Bf16,
            Self::F32 => NumberType::F32,
            Self::F64 => NumberType::F64,
            Self::E4m3 => NumberType::E4m3,
            Self::E5m2 => NumberType::E5m2,
            Self::I8 => NumberType::I8,
            Self::U8 => NumberType::U8,
            Self::I32 => NumberType::I32,
            Self::U32 => NumberType::U32,
            Self::I64 => NumberType::I64,
            Self::U64 => NumberType::U64,
        }
    }
}

/// One rank's input: `tokens` contiguous rows of `hidden` elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display)]
#[display("{dtype} [{tokens}, {hidden}]")]
#[non_exhaustive]
pub struct Shape {
    /// The number of rows. It may be zero.
    pub tokens: usize,
    /// The number of elements in a row. A row is a whole number of 16-byte packs.
    pub hidden: usize,
    /// The type of the elements.
    pub dtype: DType,
}

impl Shape {
    /// The most tokens in one call.
    pub const MAX_TOKENS: usize = i32::MAX as usize;
    /// The most elements in a row.
    pub const MAX_HIDDEN: usize = 65_536;

    /// A shape. [`Communicator::supports`](crate::Communicator::supports) says if it can be used.
    pub const fn new(tokens: usize, hidden: usize, dtype: DType) -> Self {
        Self { tokens, hidden, dtype }
    }

    /// The shape must be a supported one, or this could overflow.
    pub(crate) const fn row_bytes(&self) -> usize {
        self.hidden * self.dtype.bytes()
    }
}

/// The size of one rank's input, in the terms of its call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// Rows of whole packs, aligned to a pack.
    Rows(Shape),
    /// Rows of any length, aligned to an element. A flat count is rows of one element.
    Elements(Shape),
    /// Rows of bytes, at any address.
    Bytes {
        /// The number of rows.
        rows: usize,
        /// The size of each.
        row_bytes: usize,
    },
}

impl Extent {
    /// Bytes have no type. Their kernels lie in the f32 module, so messages and tunings say f32.
    pub(crate) const TYPE_OF_BYTES: DType = DType::F32;

    /// The extent as errors and faults give it. For bytes, `hidden` counts those.
    pub fn shape(self) -> Shape {
        match self {
            Self::Rows(shape) | Self::Elements(shape) => shape,
            Self::Bytes { rows, row_bytes } => Shape::new(rows, row_bytes, Self::TYPE_OF_BYTES),
        }
    }

    pub(crate) fn element_bytes(self) -> usize {
        if matches!(self, Self::Bytes { .. }) { 1 } else { self.shape().dtype.bytes() }
    }

    pub(crate) fn row_bytes(self) -> usize {
        self.shape().hidden * self.element_bytes()
    }
}

/// A rank, and how many there are.
#[derive(Clone, Copy, Debug)]
pub struct RankInfo {
    /// The rank.
    pub rank: usize,
    /// The number of ranks.
    pub world_size: usize,
}

impl RankInfo {
    /// The rank's share of this many rows.
    pub(crate) fn share(self, rows: usize) -> Range<usize> {
        let start = |rank: usize| rank.saturating_mul(rows.div_ceil(self.world_size)).min(rows);
        start(self.rank)..start(self.rank + 1)
    }
}
