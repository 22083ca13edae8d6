//! The all-reduce of any number of elements, with any operation.

use allfuse_kernels::abi::needs::Adder;
use allfuse_kernels::abi::stages::Stages;

use super::{Collective, Definition, Flow, Op, Part};
use crate::call::Builder;
use crate::shape::Extent;
use crate::{Call, DType, DeviceAddress, Shape};

pub(super) const DEFINITION: Definition = Definition {
    flow: Flow::Whole,
    moves_bytes: false,
    has_root: false,
    without_norm: Some(Stages::NONE),
    with_norm: None,
    part: |_| Part::Whole,
    is_run_by: |listing, _| listing.family.is_flat() && listing.path.needs.adder != Adder::RowOwner,
};

impl Call {
    /// Combines `count` elements of every rank's `input`, and writes them to `output`, which may be
    /// `input`. A sum runs on the faster kernels of
    /// [`all_reduce`](Self::all_reduce), with the same bits.
    pub fn flat_all_reduce(
        count: usize,
        dtype: DType,
        op: Op,
        input: DeviceAddress,
        output: DeviceAddress,
    ) -> Self {
        let extent = Extent::Elements(Shape::new(count, 1, dtype));
        Self::plain(Collective::FlatAllReduce, extent, input, output).with(|recipe| recipe.op = op)
    }
}
