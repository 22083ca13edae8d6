//! A rank's own multiplier for its input to a sum, as NCCL's `PreMulSum` has.

use allfuse_kernels::abi::numbers::{FactorKind, NumberArgs};

use crate::{DType, DeviceAddress};

/// One element of a call's type. See [`Call::factor`](crate::Call::factor).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Factor {
    /// The element's bits, in the low end of the number.
    Bits(u64),
    /// The element's address, which is read while the call runs.
    At(DeviceAddress),
}

/// The kernel's operands for this type and factor.
pub(super) fn number_args(dtype: DType, factor: Option<Factor>) -> NumberArgs {
    let (factor_kind, factor) = match factor {
        None => (FactorKind::None, 0),
        Some(Factor::Bits(bits)) => (FactorKind::Bits, bits & u64::MAX >> (64 - 8 * dtype.bytes())),
        Some(Factor::At(address)) => (FactorKind::Address, address),
    };
    NumberArgs { factor, factor_kind, number_type: dtype.number_type() }
}
