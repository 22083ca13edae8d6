//! The kernels that are loaded together.

use allfuse_kernels::abi::stages::Stages;
use allfuse_kernels::collective::Listing;

use crate::call::Recipe;
use crate::collective::Flow;
use crate::shape::Extent;
use crate::{Collective, DType, Pattern};

/// The kernels for one collective, element type and pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Module {
    pub collective: Collective,
    pub dtype: DType,
    pub pattern: Pattern,
}

impl Module {
    /// The `dtype` of the modules whose kernels learn the element type from each call.
    const ANY_TYPE: DType = DType::U8;

    /// A reduction's kernels for the types beyond [`DType::ALL`], for products and for factors.
    pub(crate) const fn of_any_type(collective: Collective) -> Self {
        Self { collective, dtype: Self::ANY_TYPE, pattern: Pattern::all_reduce() }
    }

    pub(crate) fn has_any_type(self) -> bool {
        self.dtype == Self::ANY_TYPE
    }

    pub(crate) const fn all_reduce(dtype: DType, pattern: Pattern) -> Self {
        Self { collective: Collective::AllReduce, dtype, pattern: pattern.on(dtype) }
    }

    pub(crate) fn of(recipe: &Recipe) -> Self {
        if recipe.needs_any_type() {
            return Self::of_any_type(recipe.collective);
        }
        Self {
            collective: recipe.collective,
            dtype: recipe.extent.shape().dtype,
            pattern: recipe.pattern(),
        }
    }

    /// The module that a collective has for this type and pattern, if it takes them.
    pub(crate) fn for_collective(self, collective: Collective) -> Option<Self> {
        let (definition, stages) = (collective.definition(), self.pattern.0);
        let dtype = if definition.moves_bytes { Extent::TYPE_OF_BYTES } else { self.dtype };
        definition.allowed(stages)?.contains(stages).then_some(Self { collective, dtype, ..self })
    }

    pub(crate) fn flow(self) -> Flow {
        self.collective.definition().flow
    }

    /// Whether its kernels give a token's row to one cluster. The others see one flat tensor.
    pub(crate) fn has_rows(self) -> bool {
        !self.pattern.0.is_empty() || self.scans_rows()
    }

    /// Whether one block reads all of a row, of any width, and sums it up in one pack.
    pub(crate) fn scans_rows(self) -> bool {
        self.flow() == Flow::Summarized && !self.pattern.0.contains(Stages::NORM)
    }

    pub(super) fn has_int8_wire(self) -> bool {
        self.pattern.0.contains(Stages::INT8_WIRE)
    }

    /// Whether its data has a compressed format.
    fn is_compressible(self) -> bool {
        self.dtype == DType::Bf16
            || self.collective.definition().moves_bytes
            || self.has_int8_wire()
    }

    pub(super) fn has(self, listing: &Listing) -> bool {
        listing.elements.contains(&self.dtype.kind())
            && listing.kernel.has_any_type == self.has_any_type()
            && (!listing.path.needs.compresses || self.is_compressible())
            && listing.kernel.stages.contains(self.pattern.0)
            && (self.collective.definition().is_run_by)(listing, self.pattern.0)
    }
}
