//! Every rank's bytes, on every rank.

use allfuse_kernels::abi::needs::Buffers;
use allfuse_kernels::abi::stages::Stages;
use allfuse_kernels::collective::Family;

use super::{Collective, Definition, Flow, Part};
use crate::call::Operand;
use crate::shape::Extent;
use crate::{Call, DeviceAddress};

pub(super) const DEFINITION: Definition = Definition {
    flow: Flow::Gathered,
    moves_bytes: true,
    has_root: false,
    without_norm: Some(Stages::NONE),
    with_norm: None,
    part: |operand| if operand == Operand::Output { Part::Gathered } else { Part::BeforeGather },
    // With every rank's ring in use the pipeline outgrows the L2 cache, and flagged buffers are faster.
    is_run_by: |listing, _| {
        listing.family == Family::Moved && listing.path.needs.buffers != Buffers::Ring
    },
};

impl Call {
    /// Writes every rank's `bytes` to `gathered`, in rank order and bit for bit. `input` may be this
    /// rank's part of `gathered`.
    pub fn all_gather(bytes: usize, input: DeviceAddress, gathered: DeviceAddress) -> Self {
        Self::all_gather_columns(1, bytes, input, gathered)
    }

    /// Gathers each of `rows` by itself: a row of `gathered` is that row of every rank, in rank order.
    pub fn all_gather_columns(
        rows: usize,
        row_bytes: usize,
        input: DeviceAddress,
        gathered: DeviceAddress,
    ) -> Self {
        Self::plain(Collective::AllGather, Extent::Bytes { rows, row_bytes }, input, gathered)
    }
}
