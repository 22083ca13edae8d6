//! From NCCL's collectives to allfuse's calls.

use allfuse::{Call, DType, DeviceAddress, Op, Shape};

use crate::error::{Error, Result};

/// A collective as NCCL counts it.
#[derive(Clone, Copy)]
pub(crate) enum Collective {
    AllReduce(Reduction),
    Reduce(Reduction, usize),
    /// The count is that of one rank's share.
    ReduceScatter(Reduction),
    AllGather {
        bytes: usize,
    },
    Broadcast {
        bytes: usize,
        root: usize,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct Reduction {
    pub count: usize,
    pub dtype: DType,
    pub op: Op,
}

/// NCCL's `sendbuff` and `recvbuff`.
#[derive(Clone, Copy)]
pub(crate) struct Buffers {
    pub input: DeviceAddress,
    pub output: DeviceAddress,
}

impl Collective {
    /// The call for it, which takes any address of an element.
    pub(crate) fn call(self, world_size: usize, Buffers { input, output }: Buffers) -> Call {
        match self {
            Self::AllReduce(Reduction { count, dtype, op }) => {
                Call::flat_all_reduce(count, dtype, op, input, output)
            }
            Self::Reduce(Reduction { count, dtype, op }, root) => {
                Call::reduce(count, dtype, op, root, input, output)
            }
            Self::ReduceScatter(Reduction { count, dtype, op }) => {
                Call::reduce_scatter(Shape::new(world_size, count, dtype), op, input, output)
            }
            Self::AllGather { bytes } => Call::all_gather(bytes, input, output),
            Self::Broadcast { bytes, root } => Call::broadcast(bytes, root, input, output),
        }
    }

    pub(crate) fn is_empty(self) -> bool {
        match self {
            Self::AllReduce(it) | Self::Reduce(it, _) | Self::ReduceScatter(it) => it.count == 0,
            Self::AllGather { bytes } | Self::Broadcast { bytes, .. } => bytes == 0,
        }
    }
}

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
pub(crate) struct DataType(u32);

/// `ncclRedOp_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct RedOp(u32);

impl DataType {
    pub(crate) fn bytes(self, count: usize) -> Result<usize> {
        let (name, size, _) = self.describe()?;
        let too_many = || Error::argument(format!("{count} elements of {name} exceed any memory"));
        count.checked_mul(size).ok_or_else(too_many)
    }

    fn describe(self) -> Result<(&'static str, usize, Option<DType>)> {
        let unknown = || Error::argument(format!("{} is no ncclDataType_t", self.0));
        DATA_TYPES.get(self.0 as usize).copied().ok_or_else(unknown)
    }
}

impl Reduction {
    pub(crate) fn new(count: usize, datatype: DataType, RedOp(op): RedOp) -> Result<Self> {
        let (name, _, dtype) = datatype.describe()?;
        let dtype = dtype.ok_or_else(|| {
            let types = "ncclFloat16, ncclBfloat16 and ncclFloat32";
            Error::argument(format!("allfuse does not reduce {name}, only {types}"))
        })?;
        let op = match op {
            0 => Op::Sum,
            2 => Op::Max,
            3 => Op::Min,
            4 => Op::Mean,
            1 => {
                let ops = "ncclSum, ncclAvg, ncclMax and ncclMin";
                return Err(Error::argument(format!("allfuse has no ncclProd, only {ops}")));
            }
            _ => return Err(Error::argument(format!("{op} is no ncclRedOp_t"))),
        };
        Ok(Self { count, dtype, op })
    }
}
