//! The size and alignment of each of a call's tensors on one rank.

use allfuse_kernels::abi::PACK_BYTES;
use allfuse_kernels::abi::stages::{self, Stages};

use super::Recipe;
use super::stages::{Access, Operand, Size, Spec, Type};
use super::strides::STRIDED;
use crate::collective::Part;
use crate::shape::{Extent, RankInfo};
use crate::{Collective, Error, Result, Shape};

/// How one tensor lies in a rank's memory. Sizes are in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Its name in errors.
    pub name: &'static str,
    /// The number of its rows. A tensor that cannot have a stride is one row.
    pub rows: u64,
    /// The size of a row.
    pub row_bytes: u64,
    /// From the start of one row to that of the next.
    pub stride: u64,
    /// Where it starts in the whole tensor, if it is a rank's part of one.
    pub offset: u64,
    pub(super) alignment: u64,
    pub(super) access: Access,
    /// Whether a tensor for more tokens would be longer.
    pub(crate) grows_with_tokens: bool,
}

impl Layout {
    /// The layout of the memory that is lent to a call in two halves.
    pub(super) fn of_scratch(bytes: u64) -> Self {
        Self {
            name: "scratch",
            rows: 1,
            row_bytes: bytes,
            stride: bytes,
            offset: 0,
            alignment: PACK_BYTES.into(),
            access: Access::WrittenApart,
            grows_with_tokens: true,
        }
    }

    /// From the start of the first row to the end of the last.
    pub fn bytes(&self) -> u64 {
        let gaps = self.rows.checked_sub(1).filter(|_| self.row_bytes > 0);
        gaps.map_or(0, |gaps| gaps * self.stride + self.row_bytes)
    }

    /// Whether the call writes the tensor.
    pub fn is_output(&self) -> bool {
        matches!(self.access, Access::Written | Access::WrittenApart)
    }
}

impl Recipe {
    /// The layout of an operand, or `None` if the rank has no use for it. The communicator must
    /// support the recipe.
    pub fn layout(&self, operand: Operand, rank: RankInfo) -> Option<Layout> {
        let (Spec(_, size, _, access), shape) = (operand.spec(), self.extent.shape());
        let (tokens, element) = (shape.tokens, self.element_bytes(operand));
        let flat = |count: usize, alignment: usize, access: Access| Layout {
            name: self.name_of(operand),
            rows: 1,
            row_bytes: (count * element) as u64,
            stride: (count * element) as u64,
            offset: 0,
            alignment: alignment as u64,
            access,
            grows_with_tokens: !matches!(size, Size::OneRow | Size::One),
        };
        let rows = |first: usize, count: usize, access: Access| {
            let is_of_packs = matches!(self.extent, Extent::Rows(_));
            let (row_bytes, stride) = self.pitch(operand);
            let layout = flat(0, if is_of_packs { PACK_BYTES as usize } else { element }, access);
            Layout {
                rows: count as u64,
                row_bytes,
                stride,
                offset: first as u64 * stride,
                ..layout
            }
        };
        Some(match (size, (self.definition().part)(operand)) {
            (_, Part::Refused) => return None,
            (_, Part::OnRoot) if rank.rank != self.root => return None,
            (Size::OneRow, _) => flat(shape.hidden, PACK_BYTES as usize, access),
            (Size::OnePerSlot, _) => flat(self.experts.slots * tokens, element, access),
            (Size::OnePerToken, _) => flat(tokens, element, access),
            (Size::OnePerStream, _) => flat(self.streams * tokens, element, access),
            (Size::OnePerPairOfStreams, _) => flat(self.streams.pow(2) * tokens, element, access),
            (Size::One, _) => flat(1, element, access),
            (Size::Scales, _) => {
                let bytes = self.quantization?.scale_bytes(shape) as u64;
                Layout { row_bytes: bytes, stride: bytes, ..flat(0, element, access) }
            }
            (Size::RowPerToken, _) if operand == Operand::Input && self.has_experts() => Layout {
                grows_with_tokens: !self.stages.contains(Stages::MOE_FINALIZE),
                ..rows(0, self.input_rows(), Access::Read)
            },
            (Size::RowPerToken, Part::Whole | Part::OnRoot) => rows(0, tokens, access),
            (Size::RowPerToken, Part::Share) if self.is_along_columns => {
                let all = rows(0, tokens, Access::WrittenApart);
                let row_bytes = all.row_bytes / rank.world_size as u64;
                Layout { row_bytes, stride: row_bytes, ..all }
            }
            (Size::RowPerToken, Part::Share) => {
                rows(rank.share(tokens).start, rank.share(tokens).len(), access)
            }
            (Size::RowPerToken, Part::BeforeGather) => rows(rank.rank * tokens, tokens, access),
            // Gathered along columns, a rank's rows are not contiguous, so they cannot be its input.
            (Size::RowPerToken, Part::Gathered) => {
                let is_interleaved = tokens > 1 && rank.world_size > 1;
                rows(
                    0,
                    tokens * rank.world_size,
                    if is_interleaved { Access::WrittenApart } else { access },
                )
            }
            (Size::RowPerToken, Part::OnePerRow) => flat(tokens, element, Access::WrittenApart),
        })
    }

    /// The operand as its call's constructor names it.
    pub(super) fn name_of(&self, operand: Operand) -> &'static str {
        match (operand, (self.definition().part)(operand)) {
            (Operand::Input, _) if self.has_experts() => "expert rows",
            (Operand::Output, _) if self.stages.contains(Stages::NORM) => "normed",
            (Operand::Output, _) if self.collective == Collective::AllReduce => "sum",
            (Operand::Output, Part::Share) => "share",
            (Operand::Output, Part::Gathered) => "gathered",
            (Operand::Output, Part::OnePerRow) => "values",
            _ => operand.spec().0,
        }
    }

    /// Whether peers could read the addend where it lies.
    pub(crate) fn has_contiguous_addend(&self) -> bool {
        let (row_bytes, stride) = self.pitch(Operand::Input);
        self.pattern().adds_input_as_it_is() && row_bytes == stride
    }

    pub(super) fn check_strides(&self) -> Result<()> {
        let mut given = STRIDED.into_iter().filter(|&operand| self.strides.of(operand).is_some());
        given.try_for_each(|operand| {
            let (row, stride) = self.pitch(operand);
            let is_of_packs = matches!(self.extent, Extent::Rows(_));
            let rule = match stride {
                _ if stride == row => return Ok(()),
                _ if !is_of_packs && operand != Operand::Input => "left out".into(),
                _ if stride < row => format!("at least a row, which is {row}"),
                _ if stride > u32::MAX.into() => "under 4 GiB".into(),
                _ if is_of_packs && !stride.is_multiple_of(PACK_BYTES.into()) => {
                    "a multiple of 16".into()
                }
                _ => return Ok(()),
            };
            let reason = format!(
                "the stride of `{}` is {stride} bytes; it must be {rule}",
                operand.spec().0
            );
            Err(Error::UnsupportedShape { shape: self.extent.shape(), reason })
        })
    }

    /// The strides must have passed [`Self::check_strides`].
    pub(super) fn stride_args(&self) -> stages::Strides {
        if !self.stages.intersects(Stages::STRIDED | Stages::HYPER_CONNECTIONS) {
            return stages::Strides::default();
        }
        let [input, shared_expert, residual_in, residual_out, output, quantized, gate] =
            STRIDED.map(|operand| self.pitch(operand).1 as u32);
        let sum = if self.stages.intersects(Stages::NORM | Stages::HYPER_CONNECTIONS) {
            residual_out
        } else {
            output
        };
        stages::Strides { input, shared_expert, residual_in, sum, normed: output, quantized, gate }
    }

    /// The size of an operand's rows, and the distance between them.
    pub(super) fn pitch(&self, operand: Operand) -> (u64, u64) {
        // Streams have the strides of the residual, whose place they take.
        let operand = match operand {
            Operand::StreamsIn => Operand::ResidualIn,
            Operand::StreamsOut => Operand::ResidualOut,
            other => other,
        };
        let (shape, element) = (self.extent.shape(), self.element_bytes(operand));
        let is_residual = matches!(operand, Operand::ResidualIn | Operand::ResidualOut);
        let width = match self.quantization.filter(|_| operand == Operand::Quantized) {
            Some(quantization) => quantization.value_bytes(Shape { tokens: 1, ..shape }),
            None if is_residual && self.has_streams() => self.streams * shape.hidden,
            None => shape.hidden,
        };
        let stride = self.strides.of(operand).unwrap_or(width);
        ((width * element) as u64, stride.saturating_mul(element) as u64)
    }

    fn element_bytes(&self, operand: Operand) -> usize {
        match operand.spec().2 {
            Type::F32With(stage) if self.stages.contains(stage) => size_of::<f32>(),
            Type::Element | Type::F32With(_) => self.extent.element_bytes(),
            Type::ExpertWeight => self.experts.weights.bytes(),
            Type::Quantized => 1,
            Type::Word => size_of::<u32>(),
        }
    }
}
