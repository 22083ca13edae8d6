//! The all-reduce of rows, plain or fused.

use allfuse_kernels::collective::Family;

use super::{Collective, Definition, Flow, Part};
use crate::shape::Extent;
use crate::{Call, DeviceAddress, Input, RmsNorm, Shape};

pub(super) const DEFINITION: Definition = Definition {
    flow: Flow::Whole,
    moves_bytes: false,
    has_root: false,
    without_norm: Some(Family::Any.stages()),
    with_norm: Some(Family::Any.stages()),
    part: |_| Part::Whole,
    is_run_by: |listing, stages| match listing.family {
        _ if listing.kernel.has_spans => false,
        Family::Plain => stages.is_empty(),
        Family::Staged => !stages.is_empty(),
        _ => true,
    },
};

impl Call {
    /// Writes the sum of every rank's `input` to `sum`.
    pub fn all_reduce(shape: Shape, input: impl Into<Input>, sum: DeviceAddress) -> Self {
        Self::plain(Collective::AllReduce, Extent::Rows(shape), input, sum)
    }

    /// Sums every rank's `input`, then adds the residual and normalises each row as `norm` says.
    pub fn fused(shape: Shape, input: impl Into<Input>, norm: RmsNorm) -> Self {
        Self::normed(Collective::AllReduce, shape, input, norm)
    }
}
