//! A reduction whose result only the root gets.

use allfuse_kernels::abi::needs::{Adder, Buffers, Needs};
use allfuse_kernels::abi::stages::Stages;

use super::{Collective, Definition, Flow, Op, Part};
use crate::call::{Builder, Operand};
use crate::shape::Extent;
use crate::{Call, DType, DeviceAddress, Shape};

pub(super) const DEFINITION: Definition = Definition {
    flow: Flow::Whole,
    moves_bytes: false,
    has_root: true,
    without_norm: Some(Stages::NONE),
    with_norm: None,
    part: |operand| if operand == Operand::Output { Part::OnRoot } else { Part::Whole },
    is_run_by: |listing, _| {
        let Needs { buffers, adder, .. } = listing.path.needs;
        listing.family.is_flat() && (adder == Adder::RowOwner || buffers == Buffers::Ring)
    },
};

impl Call {
    /// As [`flat_all_reduce`](Self::flat_all_reduce), but only `root` writes its `output`. The other
    /// ranks' is ignored.
    pub fn reduce(
        count: usize,
        dtype: DType,
        op: Op,
        root: usize,
        input: DeviceAddress,
        output: DeviceAddress,
    ) -> Self {
        let extent = Extent::Elements(Shape::new(count, 1, dtype));
        Self::plain(Collective::Reduce, extent, input, output)
            .with(|recipe| (recipe.op, recipe.root) = (op, root))
    }
}
