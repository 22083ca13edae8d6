//! The operands of the reductions that learn their element type at run time.
//!
//! One set of kernels serves every type and operation, so that set-up compiles no more for each.

/// The type of a reduction's elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
#[allow(missing_docs, reason = "each is the type of that name")]
pub enum NumberType {
    #[default]
    F32,
    F16,
    Bf16,
    E4m3,
    E5m2,
    F64,
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
}

impl NumberType {
    /// The size of one element.
    pub const fn bytes(self) -> u32 {
        match self {
            Self::E4m3 | Self::E5m2 | Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    /// Whether the type is an integer that can be negative.
    pub const fn is_signed_integer(self) -> bool {
        matches!(self, Self::I8 | Self::I32 | Self::I64)
    }
}

/// What [`NumberArgs::factor`] holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum FactorKind {
    /// Nothing: the input is not multiplied.
    #[default]
    None,
    /// The bits of one element.
    Bits,
    /// The address of one element.
    Address,
}

/// The element type, and what this rank multiplies its input by.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct NumberArgs {
    /// The factor, as its kind says.
    pub factor: u64,
    /// How to read `factor`.
    pub factor_kind: FactorKind,
    /// The type of the elements.
    pub number_type: NumberType,
}
