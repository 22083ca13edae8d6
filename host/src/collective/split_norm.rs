//! The RMSNorm of rows whose columns are spread over the ranks.

use allfuse_kernels::collective::Family;

use super::{Collective, Definition, Flow, Part};
use crate::call::Operand;
use crate::{Call, DeviceAddress, RmsNorm, Shape};

pub(super) const DEFINITION: Definition = Definition {
    flow: Flow::Summarized,
    moves_bytes: false,
    has_root: false,
    without_norm: None,
    with_norm: Some(Family::SplitNorm.stages()),
    part: |operand| match operand {
        Operand::ResidualIn | Operand::ResidualOut => Part::Refused,
        _ => Part::Whole,
    },
    is_run_by: |listing, _| listing.family == Family::SplitNorm,
};

impl Call {
    /// Normalises rows whose columns are spread evenly over the ranks. `shape`, the weight and
    /// `normed` are of this rank's columns, and the mean square is of all. Of the norm's options it takes
    /// `eps`, `weight_bias`, `f32_weights` and `round_before_weight`.
    pub fn split_norm(shape: Shape, input: DeviceAddress, norm: RmsNorm) -> Self {
        Self::normed(Collective::SplitNorm, shape, input, norm)
    }
}
