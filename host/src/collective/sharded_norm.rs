//! The fused call, where each rank keeps only its share of the residual.

use allfuse_kernels::abi::needs::Adder;
use allfuse_kernels::abi::stages::Stages;
use allfuse_kernels::collective::Family;

use super::{Collective, Definition, Flow, Part};
use crate::call::Operand;
use crate::{Call, Input, RmsNorm, Shape};

pub(super) const DEFINITION: Definition = Definition {
    flow: Flow::Scattered,
    moves_bytes: false,
    has_root: false,
    without_norm: None,
    with_norm: Some(
        Family::Any.stages().difference(Stages::INT8_WIRE.union(Stages::HYPER_CONNECTIONS)),
    ),
    part: |operand| match operand {
        Operand::ResidualIn | Operand::ResidualOut => Part::Share,
        _ => Part::Whole,
    },
    is_run_by: |listing, _| {
        let needs = listing.path.needs;
        needs.shares_residual || (needs.adder == Adder::RowOwner && needs.has_second_hop)
    },
};

impl Call {
    /// As [`fused`](Self::fused), with the same bits, but the residuals hold only this rank's share
    /// of the rows. `normed` and a quantised output have all rows. It takes no INT8 wire and no
    /// hyper-connections.
    pub fn sharded_norm(shape: Shape, input: impl Into<Input>, norm: RmsNorm) -> Self {
        Self::normed(Collective::ShardedNorm, shape, input, norm)
    }
}
