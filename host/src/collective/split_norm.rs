//! The RMSNorm of rows whose columns are spread over the ranks.

use allfuse_kernels::abi::stages::Stages;
use allfuse_kernels::collective::Family;

use super::{Collective, Definition, Flow, Part};
use crate::call::{Builder, Operand};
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
    /// Normalises rows whose columns are spread over the ranks. `shape`, the weight and
    /// `normed` are of this rank's columns, and the mean square is of all. Of the norm's options it takes
    /// `eps`, `weight_bias`, `f32_weights` and `round_before_weight`.
    pub fn split_norm(shape: Shape, input: DeviceAddress, norm: RmsNorm) -> Self {
        Self::normed(Collective::SplitNorm, shape, input, norm)
    }

    /// Lets the ranks of a [`split_norm`](Self::split_norm) differ in width. All give the same `columns`: the
    /// most that any has. A rank may have none.
    pub fn widest(self, columns: usize) -> Self {
        self.with(|recipe| recipe.widest = Some(columns))
    }

    /// Has a [`split_norm`](Self::split_norm) normalise `input * (gate * sigmoid(gate))`, which is not rounded
    /// first, as Mamba 2 does. `gate` has the input's shape and type. It needs
    /// [`Pattern::norm_gate`](crate::Pattern::norm_gate).
    pub fn norm_gate(self, gate: DeviceAddress) -> Self {
        self.with_stage(Stages::NORM_GATE).with_tensor(Operand::NormGate, gate)
    }
}
