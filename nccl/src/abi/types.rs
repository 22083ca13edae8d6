//! NCCL's element types and operations.

use allfuse::{DType, Op};

use crate::error::{Error, Result};

/// The name, the size and allfuse's type of each `ncclDataType_t`, by its value.
const DATA_TYPES: [(&str, usize, Option<DType>); 12] = [
    ("ncclInt8", 1, None),
    ("ncclUint8", 1, None),
    ("ncclInt32", 4, None),
    ("ncclUint32", 4, None),
    ("ncclInt64", 8, None),
    ("ncclUint64", 8, None),
    ("ncclFloat16", 2, Some(DType::F16)),
    ("ncclFloat32", 4, Some(DType::F32)),
    ("ncclFloat64", 8, None),
    ("ncclBfloat16", 2, Some(DType::Bf16)),
    ("ncclFloat8e4m3", 1, None),
    ("ncclFloat8e5m2", 1, None),
];

/// `ncclDataType_t`. A client can pass any number, so it is no enum.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct DataType(u32);

/// `ncclRedOp_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct RedOp(u32);

impl DataType {
    pub(super) fn bytes(self, count: usize) -> Result<usize> {
        let (name, size, _) = self.describe()?;
        let too_many = || Error::argument(format!("{count} elements of {name} exceed any memory"));
        count.checked_mul(size).ok_or_else(too_many)
    }

    /// The type of a reduction's elements.
    pub(super) fn dtype(self) -> Result<DType> {
        let (name, _, dtype) = self.describe()?;
        dtype.ok_or_else(|| {
            let types = "ncclFloat16, ncclBfloat16 and ncclFloat32";
            Error::argument(format!("allfuse does not reduce {name}, only {types}"))
        })
    }

    fn describe(self) -> Result<(&'static str, usize, Option<DType>)> {
        let unknown = || Error::argument(format!("{} is no ncclDataType_t", self.0));
        DATA_TYPES.get(self.0 as usize).copied().ok_or_else(unknown)
    }
}

impl RedOp {
    pub(super) fn op(self) -> Result<Op> {
        match self.0 {
            0 => Ok(Op::Sum),
            1 => {
                let ops = "ncclSum, ncclAvg, ncclMax and ncclMin";
                Err(Error::argument(format!("allfuse has no ncclProd, only {ops}")))
            }
            2 => Ok(Op::Max),
            3 => Ok(Op::Min),
            4 => Ok(Op::Mean),
            other => Err(Error::argument(format!("{other} is no ncclRedOp_t"))),
        }
    }
}
