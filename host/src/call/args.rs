//! A call's tensors and sizes, as its kernel takes them.

use allfuse_kernels::abi::args::NormArgs;
use allfuse_kernels::abi::numbers::NumberArgs;
use allfuse_kernels::abi::spans::SpanArgs;
use allfuse_kernels::abi::stages::{MoreStageArgs, StageArgs, Stages, StreamArgs};

use super::factor::number_args;
use super::{Call, Operand};
use crate::collective::Part;
use crate::plan::Work;
use crate::shape::{Extent, RankInfo};
use crate::{DeviceAddress, Plan};

impl Call {
    /// Where the sum goes, or with a norm the residual, and then the operands of the stages.
    pub(crate) fn operand_args(
        &self,
        rank: RankInfo,
    ) -> (DeviceAddress, (NormArgs, StageArgs, MoreStageArgs, StreamArgs)) {
        let recipe = self.recipe();
        // The kernel finds a share of rows within the whole tensor that it would be part of.
        let is_of_rows = matches!(recipe.extent, Extent::Rows(_));
        let at = |operand: Operand| match self.address(operand) {
            share
                if share != 0
                    && is_of_rows
                    && (recipe.definition().part)(operand) == Part::Share =>
            {
                share.wrapping_sub(recipe.layout(operand, rank).map_or(0, |layout| layout.offset))
            }
            address => address,
        };
        let has_norm = recipe.stages.contains(Stages::NORM);
        (at(if has_norm { Operand::ResidualOut } else { Operand::Output }), self.stage_args(at))
    }

    pub(crate) fn number_args(&self) -> NumberArgs {
        number_args(self.recipe().extent.shape().dtype, self.recipe().factor)
    }

    pub(crate) fn span_args(
        &self,
        world_size: usize,
        work: Work,
        plan: Plan,
        header: [u32; 2],
    ) -> SpanArgs {
        let (recipe, kernel) = (self.recipe(), plan.variant.kernel());
        if !kernel.has_spans {
            return SpanArgs::default();
        }
        let segments = recipe.segments(world_size);
        SpanArgs {
            header,
            segment_bytes: segments.bytes as u64,
            total_bytes: (recipe.extent.shape().tokens * recipe.extent.row_bytes()) as u64,
            row_stride: recipe.pitch(Operand::Input).1,
            indices: self.address(Operand::Columns),
            segment_packs: segments.packs_each().max(1) as u32,
            share_rows: work.shares(plan).rows,
            root: recipe.root as u32,
            sources: if recipe.definition().has_root { 1 } else { world_size as u32 },
            first_column: recipe.first_column as u32,
            operation: recipe.op.operation(),
            bands: work.bands(plan),
        }
    }
}
