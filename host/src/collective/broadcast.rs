//! The root's bytes, on every rank.

use allfuse_kernels::abi::stages::Stages;
use allfuse_kernels::collective::Family;

use super::{Collective, Definition, Flow, Part};
use crate::call::{Builder, Operand};
use crate::shape::Extent;
use crate::{Call, DeviceAddress};

pub(super) const DEFINITION: Definition = Definition {
    flow: Flow::Whole,
    moves_bytes: true,
    has_root: true,
    without_norm: Some(Stages::NONE),
    with_norm: None,
    part: |operand| if operand == Operand::Input { Part::OnRoot } else { Part::Whole },
    is_run_by: |listing, _| listing.family == Family::Moved,
};

impl Call {
    /// Writes the `bytes` of `root` to every rank's `output`, bit for bit. On `root` that may be
    /// `input`. The other ranks' `input` is ignored.
    pub fn broadcast(
        bytes: usize,
        root: usize,
        input: DeviceAddress,
        output: DeviceAddress,
    ) -> Self {
        let extent = Extent::Bytes { rows: 1, row_bytes: bytes };
        Self::plain(Collective::Broadcast, extent, input, output).with(|recipe| recipe.root = root)
    }
}
