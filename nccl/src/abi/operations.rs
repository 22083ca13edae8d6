//! NCCL's operations: the built-in ones, and sums with a factor that a client makes.

use allfuse::{Call, DType, Factor, Op};

use super::Out;
use super::types::DataType;
use crate::comm::Comm;
use crate::error::{Error, Result};
use crate::handles::Handle;

/// Each built-in `ncclRedOp_t`, by its value. A client's own follow.
const BUILT_IN: [Op; 5] = [Op::Sum, Op::Product, Op::Max, Op::Min, Op::Mean];
const SCALAR_DEVICE: u32 = 0;
const SCALAR_HOST_IMMEDIATE: u32 = 1;

/// `ncclRedOp_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct RedOp(u32);

export! {
    fn ncclRedOpCreatePreMulSum(
        op: Out<RedOp>, scalar: *const u8, datatype: DataType, residence: u32, comm: Handle,
    ) [comm] {
        let (comm, dtype) = (comm.get()?, datatype.dtype()?);
        let factor = match residence {
            _ if scalar.is_null() => return Err(Error::argument("`scalar` is null")),
            SCALAR_DEVICE => Factor::At(scalar.expose_provenance() as u64),
            SCALAR_HOST_IMMEDIATE => {
                let mut bytes = [0; size_of::<u64>()];
                // SAFETY: the caller's promise of one element, which has at most that many bytes.
                unsafe { scalar.copy_to_nonoverlapping(bytes.as_mut_ptr(), dtype.bytes()) };
                Factor::Bits(u64::from_le_bytes(bytes))
            }
            _ => return Err(Error::argument(format!("{residence} is no ncclScalarResidence_t"))),
        };
        let factors = &mut comm.factors.lock();
        let number = factors.last_key_value().map_or(BUILT_IN.len() as u32, |(last, _)| last + 1);
        op.set("op", RedOp(number))?;
        factors.insert(number, (dtype, factor));
        Ok(())
    }

    fn ncclRedOpDestroy(op: RedOp, comm: Handle) [comm] {
        let removed = comm.get()?.factors.lock().remove(&op.0);
        removed.map(drop).ok_or_else(|| op.unknown("that this communicator has made"))
    }
}

impl RedOp {
    /// The reduction that `call` makes of the element type and this operation.
    pub(super) fn reduce(
        self,
        comm: &Comm,
        datatype: DataType,
        call: impl FnOnce(DType, Op) -> Call,
    ) -> Result<Call> {
        let dtype = datatype.dtype()?;
        if let Some(&op) = BUILT_IN.get(self.0 as usize) {
            return Ok(call(dtype, op));
        }
        match comm.factors.lock().get(&self.0) {
            Some(&(own, factor)) if own == dtype => Ok(call(dtype, Op::Sum).factor(factor)),
            Some((own, _)) => {
                Err(Error::argument(format!("the operation was made for {own}, not {dtype}")))
            }
            None => Err(self.unknown("of this communicator")),
        }
    }

    fn unknown(self, whose: &str) -> Error {
        Error::argument(format!("{} is no ncclRedOp_t {whose}", self.0))
    }
}
