//! A call apart from its tensors, and the limits on it.

use allfuse_kernels::abi::PACK_BYTES;
use allfuse_kernels::abi::stages::{MAX_STREAMS, Stages};
use strum::{EnumCount, VariantArray};

use super::{Factor, Number, Pattern, Quantization, Strides};
use crate::collective::{Definition, Flow};
use crate::shape::Extent;
use crate::{Collective, DType, Error, Op, Result, Shape};

/// Keeps the number of packs within 32 bits, with the last share padded to the others' length.
const MAX_FLAT_BYTES: usize = (1 << 34) - 1;
const MAX_FLAT_PACKS: usize = 1 << 30;
/// The most rows of the experts, and slots of a token: what an i32 can count.
const MAX_EXPERT_ROWS: usize = i32::MAX as usize;

/// What a call does. A collective or a stage ignores the fields that it lacks.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each is named after the argument or the setter that fills it")]
pub struct Recipe {
    pub collective: Collective,
    pub extent: Extent,
    pub op: Op,
    pub factor: Option<Factor>,
    pub root: usize,
    pub first_column: usize,
    pub is_along_columns: bool,
    pub widest: Option<usize>,
    pub streams: usize,
    pub stages: Stages,
    /// `None` stands for a number's default.
    pub numbers: [Option<f32>; Number::COUNT],
    pub experts: Experts,
    pub quantization: Option<Quantization>,
    pub has_power_of_two_scales: bool,
    pub strides: Strides,
}

/// The sizes of a mixture of experts.
#[derive(Clone, Copy, Debug)]
pub struct Experts {
    /// The number of rows that make up a token.
    pub slots: usize,
    /// In MoE finalize, the number of rows that an index can name.
    pub rows: usize,
    /// The type of the slots' weights.
    pub weights: DType,
}

/// The equal parts that a flat input is cut into. Each starts a pack of its own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segments {
    /// The ranks that get some of them. Each has tiles of its own.
    pub shares: usize,
    /// How many each share has.
    pub count: usize,
    pub bytes: usize,
}

impl Segments {
    pub(crate) fn packs_each(self) -> usize {
        self.bytes.div_ceil(PACK_BYTES as usize)
    }

    pub(crate) fn packs_of_share(self) -> usize {
        self.count * self.packs_each()
    }
}

impl Recipe {
    /// A plain all-reduce of nothing, which builders start from.
    pub const EMPTY: Self = Self {
        collective: Collective::AllReduce,
        extent: Extent::Rows(Shape::new(0, 0, DType::F32)),
        op: Op::Sum,
        factor: None,
        root: 0,
        first_column: 0,
        is_along_columns: false,
        widest: None,
        streams: 0,
        stages: Stages::NONE,
        numbers: [None; _],
        experts: Experts { slots: 0, rows: 0, weights: DType::F32 },
        quantization: None,
        has_power_of_two_scales: false,
        strides: Strides::NONE,
    };

    /// The recipe for a collective with these stages, on an input of this shape. Bytes are one row.
    pub fn new(collective: Collective, stages: Stages, shape: Shape) -> Self {
        let extent = if collective == Collective::AllReduce || stages.contains(Stages::NORM) {
            Extent::Rows(shape)
        } else if collective.definition().moves_bytes {
            Extent::Bytes {
                rows: 1,
                row_bytes: shape
                    .tokens
                    .saturating_mul(shape.hidden)
                    .saturating_mul(shape.dtype.bytes()),
            }
        } else if collective.definition().flow == Flow::Whole {
            Extent::Elements(Shape::new(shape.tokens.saturating_mul(shape.hidden), 1, shape.dtype))
        } else {
            Extent::Elements(shape)
        };
        Self { collective, extent, stages, ..Self::EMPTY }
    }

    /// Replaces a number's default.
    pub fn set_number(&mut self, number: Number, value: f32) {
        self.numbers[number as usize] = Some(value);
    }

    /// Adds a quantised output.
    pub fn quantize(&mut self, quantization: Quantization) {
        self.stages |= quantization.stage();
        self.quantization = Some(quantization);
    }

    /// The stages that choose its kernels.
    pub fn pattern(&self) -> Pattern {
        Pattern(self.stages).on(self.extent.shape().dtype)
    }

    /// Adds the stages of `other`, with their numbers and sizes.
    pub(super) fn merge(&mut self, other: &Self) {
        self.stages |= other.stages;
        self.numbers = std::array::from_fn(|index| self.numbers[index].or(other.numbers[index]));
        self.quantization = self.quantization.or(other.quantization);
        self.has_power_of_two_scales |= other.has_power_of_two_scales;
        if other.has_experts() {
            self.experts = other.experts;
        }
        if other.has_streams() {
            self.streams = other.streams;
        }
    }

    pub(crate) fn definition(&self) -> &'static Definition {
        self.collective.definition()
    }

    /// Whether it is a reduction that only the kernels for any type can run.
    pub(crate) fn needs_any_type(&self) -> bool {
        let Extent::Elements(Shape { dtype, .. }) = self.extent else { return false };
        let is_usual =
            DType::ALL.contains(&dtype) && self.op != Op::Product && self.factor.is_none();
        !is_usual && self.definition().is_reduction()
    }

    pub(crate) fn has_experts(&self) -> bool {
        self.stages.intersects(Stages::EXPERTS)
    }

    pub(crate) fn has_streams(&self) -> bool {
        self.stages.contains(Stages::HYPER_CONNECTIONS)
    }

    /// The input's shape as all ranks know it. Where they share out columns, their widths may differ.
    pub(crate) fn common_shape(&self) -> Shape {
        let shape = self.extent.shape();
        match (self.extent, self.definition().flow) {
            (Extent::Elements(_), Flow::Summarized) => Shape { hidden: 0, ..shape },
            _ => Shape { hidden: self.widest.unwrap_or(shape.hidden), ..shape },
        }
    }

    pub(super) fn number(&self, number: Number) -> f32 {
        self.numbers[number as usize].unwrap_or(number.default())
    }

    /// The rows of the input, which are the experts' if it has any.
    pub(super) fn input_rows(&self) -> usize {
        match self.extent.shape().tokens {
            _ if self.stages.contains(Stages::MOE_FINALIZE) => self.experts.rows,
            tokens if self.has_experts() => self.experts.slots.saturating_mul(tokens),
            tokens => tokens,
        }
    }

    /// The recipe must be within its limits.
    pub(crate) fn segments(&self, world_size: usize) -> Segments {
        let (rows, row_bytes) = (self.extent.shape().tokens, self.extent.row_bytes());
        match self.definition().flow {
            Flow::Whole => Segments { shares: 1, count: 1, bytes: rows * row_bytes },
            Flow::Scattered if self.is_along_columns => {
                Segments { shares: world_size, count: rows, bytes: row_bytes / world_size }
            }
            // Empty shares get no tiles, which could be many times those of the input.
            Flow::Scattered => {
                let share = rows.div_ceil(world_size);
                Segments {
                    shares: rows.div_ceil(share.max(1)).max(1),
                    count: 1,
                    bytes: share * row_bytes,
                }
            }
            Flow::Gathered | Flow::Summarized => {
                Segments { shares: 1, count: rows, bytes: row_bytes }
            }
        }
    }

    pub(crate) fn refusal(&self, reason: impl Into<String>) -> Error {
        Error::UnsupportedCall { collective: self.collective, reason: reason.into() }
    }

    /// Refuses a stage that the collective lacks, and sizes beyond its limits.
    pub(crate) fn check_collective(&self, world_size: usize) -> Result<()> {
        let (stages, flow) = (self.pattern().0, self.definition().flow);
        let allowed = self.definition().allowed(stages).unwrap_or(Stages::NONE);
        let Shape { tokens, hidden, .. } = self.extent.shape();
        let bytes =
            tokens.max(1).saturating_mul(hidden.max(1)).saturating_mul(self.extent.element_bytes());
        let padded_packs = |segments: Segments| segments.packs_of_share() * segments.shares;
        let reason = if let Some(stage) = Pattern(stages - allowed).names().next() {
            format!("it takes no {stage}")
        } else if self.factor.is_some() && !(self.needs_any_type() && self.op == Op::Sum) {
            "a factor is for a sum in a flat all-reduce, a reduce or a plain reduce-scatter".into()
        } else if self.root >= world_size {
            format!("the root is {}, but there are {world_size} ranks", self.root)
        } else if self.widest.is_some() && self.collective != Collective::SplitNorm {
            "`widest` is for a split norm".into()
        } else if self.is_along_columns && !hidden.is_multiple_of(world_size) {
            format!("{world_size} ranks cannot have equal shares of {hidden} columns")
        } else if matches!(self.extent, Extent::Rows(_)) {
            return Ok(());
        } else if flow == Flow::Summarized
            && self.first_column.saturating_add(hidden) > u32::MAX as usize
        {
            format!("the columns must lie below {}", u32::MAX)
        } else if flow == Flow::Summarized && tokens > Shape::MAX_TOKENS {
            format!("it takes at most {} tokens", Shape::MAX_TOKENS)
        } else if bytes > MAX_FLAT_BYTES {
            "the input must be smaller than 16 GiB".into()
        } else if (flow == Flow::Gathered || self.is_along_columns)
            && padded_packs(self.segments(world_size)) > MAX_FLAT_PACKS
        {
            "with each rank's part of a row padded to 16 bytes, the input must be at most 16 GiB"
                .into()
        } else {
            return Ok(());
        };
        Err(self.refusal(reason))
    }

    /// Refuses stages that cannot work together, or not on the shape, which must be a supported one.
    pub(crate) fn check_stages(&self) -> Result<()> {
        if let Some(conflict) = self.pattern().conflict() {
            return Err(self.refusal(conflict));
        }
        if self.has_power_of_two_scales && !self.stages.contains(Stages::FP8_GROUP) {
            return Err(
                self.refusal("`power_of_two_scales` is for FP8 with an f32 scale for each group")
            );
        }
        if self.has_experts() {
            self.check_experts()?;
        }
        if self.has_streams() && !(1..=MAX_STREAMS).contains(&self.streams) {
            return Err(self.refusal(format!(
                "a token has {} streams; it must have 1 to {MAX_STREAMS}",
                self.streams
            )));
        }
        self.widest.map_or(Ok(()), |widest| self.check_own_width(widest))?;
        self.quantization.map_or(Ok(()), |quantization| quantization.check(self.extent.shape()))?;
        self.check_strides()
    }

    fn check_own_width(&self, widest: usize) -> Result<()> {
        let shape @ Shape { hidden, dtype, .. } = self.extent.shape();
        if hidden <= widest && hidden.is_multiple_of(dtype.per_pack()) {
            return Ok(());
        }
        let reason = format!(
            "a rank's width must be a multiple of {}, which is 16 bytes, and at most the widest, {widest}",
            dtype.per_pack()
        );
        Err(Error::UnsupportedShape { shape, reason })
    }

    fn check_experts(&self) -> Result<()> {
        let (Experts { slots, weights, .. }, rows, shape) =
            (self.experts, self.input_rows(), self.extent.shape());
        let reason = if weights != DType::F32 && weights != shape.dtype {
            format!("the experts' weights are {weights}, which is neither f32 nor the rows' type")
        } else if rows.max(slots) > MAX_EXPERT_ROWS {
            format!("the experts have {rows} rows, {slots} a token; the most is {MAX_EXPERT_ROWS}")
        } else {
            return Ok(());
        };
        Err(Error::UnsupportedShape { shape, reason })
    }

    pub(super) fn check_numbers(&self) -> Result<()> {
        for &number in Number::VARIANTS {
            let value = self.number(number);
            let expected = match number {
                Number::Eps if !(value.is_finite() && value >= 0.0) => "finite and not negative",
                _ if !value.is_finite() => "finite",
                _ => continue,
            };
            return Err(Error::InvalidNumber { name: number.into(), value, expected });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_of_the_largest_input_have_packs_that_a_kernel_can_count() {
        for world_size in [2, 8, 72] {
            for rows in [1, 2, world_size - 1, world_size + 1, 1 << 20] {
                let shape = Shape::new(rows, MAX_FLAT_BYTES / 4 / rows, DType::F32);
                let recipe = Recipe::new(Collective::ReduceScatter, Stages::NONE, shape);
                recipe.check_collective(world_size).unwrap();
                let segments = recipe.segments(world_size);
                assert!(
                    segments.shares * segments.packs_of_share() < 1 << 31,
                    "{shape}: {segments:?}"
                );
            }
        }
    }
}
