//! NCCL's element types.

use allfuse::DType::{self, *};

use crate::error::{Error, Result};

/// Each `ncclDataType_t`, by its value.
const DATA_TYPES: [DType; 12] = [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, E4m3, E5m2];

/// `ncclDataType_t`. A client can pass any number, so it is no enum.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct DataType(u32);

impl DataType {
    pub(super) fn bytes(self, count: usize) -> Result<usize> {
        let dtype = self.dtype()?;
        let too_many = || Error::argument(format!("{count} elements of {dtype} exceed any memory"));
        count.checked_mul(dtype.bytes()).ok_or_else(too_many)
    }

    pub(super) fn dtype(self) -> Result<DType> {
        let unknown = || Error::argument(format!("{} is no ncclDataType_t", self.0));
        DATA_TYPES.get(self.0 as usize).copied().ok_or_else(unknown)
    }
}
