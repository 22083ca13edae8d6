//! The largest element of rows whose columns are spread over the ranks.

use allfuse_kernels::abi::stages::Stages;
use allfuse_kernels::collective::Family;

use super::{Collective, Definition, Flow, Part};
use crate::call::{Builder, Operand};
use crate::shape::Extent;
use crate::{Call, DeviceAddress, Shape};

pub(super) const DEFINITION: Definition = Definition {
    flow: Flow::Summarized,
    moves_bytes: false,
    has_root: false,
    without_norm: Some(Stages::NONE),
    with_norm: None,
    part: |operand| if operand == Operand::Output { Part::OnePerRow } else { Part::Whole },
    is_run_by: |listing, _| listing.family == Family::Argmax,
};

impl Call {
    /// Finds the largest element of rows whose columns are spread over the ranks. This rank has
    /// `shape.hidden` of them, which may be none, from `first_column` on. Padding after them takes
    /// [`strides`](Self::strides), and is never read.
    ///
    /// Every rank gets each row's column as a u32 in `indices`, and its element in `values`. The
    /// lowest column wins a tie, the two zeros tie, and the first NaN beats any number.
    pub fn argmax(
        shape: Shape,
        first_column: usize,
        input: DeviceAddress,
        indices: DeviceAddress,
        values: DeviceAddress,
    ) -> Self {
        Self::plain(Collective::Argmax, Extent::Elements(shape), input, values)
            .with_tensor(Operand::Columns, indices)
            .with(|recipe| recipe.first_column = first_column)
    }
}
