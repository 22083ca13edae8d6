//! Checks on a call's addresses, made before anything is launched.

use allfuse_kernels::pack::PACK_BYTES;

use super::{Call, Output};
use crate::{DeviceAddress, Error, Result};

#[derive(Clone, Copy, PartialEq)]
enum Access {
    /// Each element is read by the thread that then writes that element of the outputs.
    ReadOnce,
    /// Read for every row, so no output may replace it.
    ReadThroughout,
    Written,
}

#[derive(Clone, Copy)]
struct Tensor {
    name: &'static str,
    address: DeviceAddress,
    bytes: u64,
    access: Access,
}

impl Call {
    /// Refuses bad numbers, and null, misaligned or overlapping tensors. The shape is supported.
    pub(crate) fn check(&self) -> Result<()> {
        let row_bytes = self.shape.row_bytes() as u64;
        let bytes = row_bytes * self.shape.tokens as u64;
        let rows = |name, address, access| Some(Tensor { name, address, bytes, access });
        let input = rows("input", self.input, Access::ReadOnce);
        let tensors: &[Option<Tensor>] = match self.output {
            Output::Sum(sum) => &[input, rows("sum", sum, Access::Written)],
            Output::Norm(norm) => {
                norm.check_numbers()?;
                let access = Access::ReadThroughout;
                &[
                    input,
                    Some(Tensor { name: "weight", address: norm.weight, bytes: row_bytes, access }),
                    norm.residual_in.and_then(|at| rows("residual_in", at, Access::ReadOnce)),
                    norm.residual_out.and_then(|at| rows("residual_out", at, Access::Written)),
                    rows("normed", norm.normed, Access::Written),
                ]
            }
        };
        // An idle rank has no tensors to point at, and the kernel touches none.
        if bytes == 0 { Ok(()) } else { check_tensors(tensors) }
    }
}

fn check_tensors(tensors: &[Option<Tensor>]) -> Result<()> {
    let tensors = tensors.iter().flatten();
    for (index, tensor) in tensors.clone().enumerate() {
        tensor.check_address()?;
        if let Some(other) = tensors.clone().take(index).find(|other| tensor.conflicts(other)) {
            return Err(Error::Overlap { first: other.name, second: tensor.name });
        }
    }
    Ok(())
}

impl Tensor {
    fn check_address(&self) -> Result<()> {
        let Self { name: tensor, address, .. } = *self;
        if address == 0 {
            Err(Error::NullAddress { tensor })
        } else if !address.is_multiple_of(PACK_BYTES.into()) {
            Err(Error::Misaligned { tensor, address })
        } else {
            Ok(())
        }
    }

    fn conflicts(&self, other: &Self) -> bool {
        let overlaps = self.address < other.address.saturating_add(other.bytes)
            && other.address < self.address.saturating_add(self.bytes);
        match (self.access, other.access) {
            (Access::Written, Access::ReadOnce) | (Access::ReadOnce, Access::Written) => {
                overlaps && self.address != other.address
            }
            (Access::Written, _) | (_, Access::Written) => overlaps,
            _ => false,
        }
    }
}
