//! Checks on a call's addresses, made before anything is launched.

use allfuse_kernels::abi::stages::Stages;
use arrayvec::ArrayVec;
use strum::EnumCount;

use super::stages::{Access, Operand};
use super::{Call, Factor, Layout};
use crate::collective::Part;
use crate::shape::{Extent, RankInfo};
use crate::{DeviceAddress, Error, Result};

struct Tensor {
    address: DeviceAddress,
    layout: Layout,
}

impl Call {
    /// Refuses bad numbers, and null, misaligned or overlapping tensors. The communicator must support
    /// the recipe.
    pub(crate) fn check(&self, rank: RankInfo) -> Result<()> {
        let (recipe, mut earlier) = (self.recipe(), ArrayVec::<Tensor, { Operand::COUNT }>::new());
        recipe.check_numbers()?;
        if recipe.factor == Some(Factor::At(0)) {
            return Err(Error::NullAddress { tensor: "factor" });
        }
        for (operand, address) in self.parts.tensors() {
            let (layout, shape) = (recipe.layout(operand, rank), recipe.extent.shape());
            // An idle rank has no tensors to point at, and the kernel touches none.
            let Some(layout) = layout.filter(|layout| shape.tokens > 0 && layout.bytes() > 0)
            else {
                continue;
            };
            let tensor = Tensor { address, layout };
            tensor.check_address()?;
            // The kernel gets the address of the whole tensor, and would take 0 for no tensor.
            if address == layout.offset && matches!(recipe.extent, Extent::Rows(_)) {
                let reason =
                    format!("the address of `{}` is its share's offset; move it", layout.name);
                return Err(Error::UnsupportedShape { shape, reason });
            }
            if let Some(other) = earlier.iter().find(|other| tensor.conflicts(other)) {
                return Err(Error::Overlap { first: other.layout.name, second: layout.name });
            }
            earlier.push(tensor);
        }
        Ok(())
    }

    /// Refuses scratch memory that is null, misaligned, or overlaps one of the call's tensors.
    pub(crate) fn check_scratch(
        &self,
        address: DeviceAddress,
        bytes: usize,
        rank: RankInfo,
    ) -> Result<()> {
        let scratch = Tensor { address, layout: Layout::of_scratch(bytes as u64) };
        scratch.check_address()?;
        let tensors = self.parts.tensors().filter_map(|(operand, address)| {
            Some(Tensor { address, layout: self.recipe().layout(operand, rank)? })
        });
        match tensors
            .filter(|other| other.layout.bytes() > 0)
            .find(|other| scratch.conflicts(other))
        {
            Some(other) => {
                Err(Error::Overlap { first: other.layout.name, second: scratch.layout.name })
            }
            None => Ok(()),
        }
    }

    /// Refuses a tensor that the call would ignore on every rank.
    pub(crate) fn check_operands(&self) -> Result<()> {
        let recipe = self.recipe();
        if self.parts.get(Operand::AmaxBound).is_some()
            && !recipe.stages.contains(Stages::FP8_TOKEN)
        {
            return Err(recipe.refusal("`amax_bound` is for FP8 with a scale for each token"));
        }
        let residual = self.parts.get(Operand::ResidualIn).or(self.parts.get(Operand::ResidualOut));
        if residual.is_some() && recipe.has_streams() {
            return Err(recipe.refusal("hyper-connections take no residual beside their streams"));
        }
        let is_refused = |operand| (recipe.definition().part)(operand) == Part::Refused;
        match self.parts.tensors().find(|&(operand, _)| is_refused(operand)) {
            Some((operand, _)) => {
                Err(recipe.refusal(format!("it takes no {}", recipe.name_of(operand))))
            }
            None => Ok(()),
        }
    }
}

impl Tensor {
    fn check_address(&self) -> Result<()> {
        let Self { address, layout: Layout { name: tensor, alignment, .. } } = *self;
        if address == 0 {
            Err(Error::NullAddress { tensor })
        } else if !address.is_multiple_of(alignment) {
            Err(Error::Misaligned { tensor, address, alignment })
        } else {
            Ok(())
        }
    }

    fn conflicts(&self, other: &Self) -> bool {
        use Access::*;
        let whole = |Self { address, layout }: &Self| {
            (address.wrapping_sub(layout.offset), layout.row_bytes, layout.stride)
        };
        match (self.layout.access, other.layout.access) {
            (ReadOnce | Read, ReadOnce | Read) => false,
            (Written, ReadOnce) | (ReadOnce, Written) if whole(self) == whole(other) => false,
            _ if self.address <= other.address => self.reaches(other),
            _ => other.reaches(self),
        }
    }

    /// Whether it may share a byte with a tensor that starts no earlier. It shares none if they have
    /// one stride, and the other's rows fall into its gaps.
    fn reaches(&self, later: &Self) -> bool {
        let (distance, Layout { row_bytes, stride, .. }) =
            (later.address - self.address, self.layout);
        let gap = row_bytes..=stride.saturating_sub(later.layout.row_bytes);
        let interleaves = stride == later.layout.stride && gap.contains(&(distance % stride));
        distance < self.layout.bytes() && !interleaves
    }
}
