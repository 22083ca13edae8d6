//! A reduction of which each rank gets its share of the rows, with a norm or without.

use allfuse_kernels::abi::needs::Adder;
use allfuse_kernels::abi::stages::Stages;
use allfuse_kernels::collective::Family;

use super::{Collective, Definition, Flow, Op, Part};
use crate::call::{Builder, Operand};
use crate::shape::Extent;
use crate::{Call, DeviceAddress, RmsNorm, Shape};

pub(super) const DEFINITION: Definition = Definition {
    flow: Flow::Scattered,
    moves_bytes: false,
    has_root: false,
    without_norm: Some(Stages::NONE),
    with_norm: Some(Family::Norm.stages()),
    part: |operand| match operand {
        Operand::Output | Operand::ResidualIn | Operand::ResidualOut => Part::Share,
        _ => Part::Whole,
    },
    is_run_by: |listing, stages| {
        let family = listing.family;
        let suits_stages =
            if stages.is_empty() { family.is_flat() } else { family == Family::Norm };
        let needs = listing.path.needs;
        suits_stages && needs.adder == Adder::RowOwner && !needs.has_second_hop
    },
};

impl Call {
    /// Combines every rank's `input`, and writes this rank's share of the rows to `share`, which may
    /// be those rows of `input`. Rows have any length, and a flat count is rows of one element.
    pub fn reduce_scatter(
        shape: Shape,
        op: Op,
        input: DeviceAddress,
        share: DeviceAddress,
    ) -> Self {
        Self::plain(Collective::ReduceScatter, Extent::Elements(shape), input, share)
            .with(|recipe| recipe.op = op)
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), but `share` gets this rank's columns of every row. The
    /// number of ranks must divide `shape.hidden`, and `share` may not overlap `input`.
    pub fn reduce_scatter_columns(
        shape: Shape,
        op: Op,
        input: DeviceAddress,
        share: DeviceAddress,
    ) -> Self {
        Self::reduce_scatter(shape, op, input, share).with(|recipe| recipe.is_along_columns = true)
    }

    /// As [`fused`](Self::fused), but only for this rank's share of the rows. The residuals and
    /// `normed` hold just those, and have the same bits. It takes no experts and no quantiser.
    pub fn reduce_scatter_norm(shape: Shape, input: DeviceAddress, norm: RmsNorm) -> Self {
        Self::normed(Collective::ReduceScatter, shape, input, norm)
    }
}
