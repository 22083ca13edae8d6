//! The shapes that stand for a tuning's entries.

use std::collections::BTreeSet;

use allfuse_kernels::abi::stages::{MAX_STREAMS, Stages};

use super::TuneOptions;
use crate::call::Recipe;
use crate::collective::Flow;
use crate::plan::{Bucket, Module, Work};
use crate::shape::Extent;
use crate::{
    Collective, Communicator, Error, Op, Pattern, Quantization, Result, Shape, TransportKind,
};

/// Beyond this size the caches no longer matter, so longer inputs have the same best plan.
pub(super) const LARGEST_TENSOR_BYTES: usize = 32 << 20;
/// The rows of a token in MoE finalize.
pub(super) const TOP_K: usize = 8;
const GROUP_SIZE: usize = 128;

/// A bucket, and the shape that stands for it.
#[derive(Clone, Copy)]
pub(crate) struct Cell {
    pub bucket: Bucket,
    /// The shape of the call's largest tensor.
    pub shape: Shape,
}

impl Cell {
    pub(super) fn recipe(&self, ranks: usize) -> Recipe {
        stand_in(self.bucket.module, self.shape, ranks)
    }
}

impl TuneOptions {
    /// What to time, the fewest tokens first.
    pub(crate) fn cells(&self, communicator: &Communicator) -> Result<Vec<Cell>> {
        if self.tokens.first().is_none_or(|&fewest| fewest == 0) || self.budget.is_zero() {
            let reason = "tuning needs a budget and token counts, none of them zero".into();
            return Err(Error::InvalidConfig { reason });
        }
        let config = &communicator.config;
        let configured = BTreeSet::from_iter(config.patterns());
        let patterns = if self.modules.is_empty() { &configured } else { &self.modules };
        let all = config.collectives.iter().copied().chain([Collective::AllReduce]).collect();
        let collectives = if self.collectives.is_empty() { &all } else { &self.collectives };

        let mut cells = Vec::new();
        for &collective in collectives {
            let has_it = |base: &&Module| base.for_collective(collective).is_some();
            let reason = match patterns.iter().find(has_it) {
                _ if !all.contains(&collective) => Some("add it with `Config::collective`"),
                None if !self.collectives.is_empty() => Some("it has none of the named patterns"),
                _ => None,
            };
            if let Some(reason) = reason {
                let reason = format!("cannot tune {collective}: {reason}");
                return Err(Error::InvalidConfig { reason });
            }
            for &base in patterns.iter().filter(has_it) {
                cells.extend(self.module_cells(communicator, collective, base)?);
                if !configured.contains(&base) {
                    let Module { dtype, pattern, .. } = base;
                    return Err(Error::UnsupportedPattern { dtype, pattern });
                }
            }
        }
        // Flat tensors of different shapes can have one size.
        let mut buckets = BTreeSet::new();
        cells.sort_by_key(|&(tokens, _)| tokens);
        cells.retain(|(_, cell)| buckets.insert(cell.bucket));
        Ok(cells.into_iter().map(|(_, cell)| cell).collect())
    }

    /// A collective's cells for the type and pattern of `base`, each after its token count.
    fn module_cells(
        &self,
        communicator: &Communicator,
        collective: Collective,
        base: Module,
    ) -> Result<Vec<(usize, Cell)>> {
        let (Module { dtype, pattern, .. }, ranks) = (base, communicator.world_size());
        let columns = |all: &usize| {
            all.div_ceil(ranks).checked_next_multiple_of(dtype.per_pack()).unwrap_or(usize::MAX)
        };
        let module = Module { collective, ..base };
        let widths = match module.flow() {
            _ if module.scans_rows() => [columns(&self.vocabulary)].into(),
            Flow::Summarized => self.hidden.iter().map(columns).collect(),
            _ => self.hidden.clone(),
        };
        let can_register = collective == Collective::AllReduce
            && pattern.adds_input_as_it_is()
            && communicator.transport().kind == TransportKind::Peer;
        let registered_room = if can_register { communicator.config.registered_bytes } else { 0 };

        let mut cells = Vec::new();
        for hidden in widths {
            let bucket = |&tokens: &usize| {
                let shape = Shape::new(tokens, hidden, dtype);
                Ok((tokens, bucket_of(communicator, module, shape)?))
            };
            let buckets: Vec<_> = self.tokens.iter().rev().map(bucket).collect::<Result<_>>()?;
            for (registered, room) in [(false, usize::MAX), (true, registered_room)] {
                let most =
                    room.min(LARGEST_TENSOR_BYTES / widening(pattern)) / (hidden * dtype.bytes());
                let cell = |&(tokens, bucket): &(usize, Bucket)| {
                    let shape = Shape::new(tokens.min(most), hidden, dtype);
                    (tokens, Cell { bucket: Bucket { registered, ..bucket }, shape })
                };
                // Counts too large to be timed share one cell.
                let mut row: Vec<_> = buckets.iter().map(cell).collect();
                row.dedup_by_key(|(_, cell)| cell.shape);
                cells.extend(row.into_iter().filter(|(_, cell)| cell.shape.tokens > 0));
            }
        }
        Ok(cells)
    }
}

/// Refuses a shape that the collective cannot take.
fn bucket_of(communicator: &Communicator, module: Module, shape: Shape) -> Result<Bucket> {
    let recipe = stand_in(module, shape, communicator.world_size());
    if let Extent::Rows(shape) = recipe.extent {
        communicator.check_shape(shape)?;
        let (hidden, tokens) = (shape.hidden as u32, shape.tokens as u32);
        return Ok(Bucket { module, hidden, registered: false, tokens });
    }
    if shape.hidden == 0 {
        return Err(Error::UnsupportedShape { shape, reason: "a row is empty".into() });
    }
    communicator.check_recipe(&recipe)?;
    communicator.check_pattern(&recipe)?;
    Ok(Work::of(&recipe, communicator.world_size()).bucket())
}

/// The call that is timed for a module. `shape` is that of its largest tensor.
fn stand_in(module: Module, shape: Shape, ranks: usize) -> Recipe {
    use Quantization::*;
    let (stages, count) = (module.pattern.0, shape.tokens.saturating_mul(shape.hidden));
    let input = match module.flow() {
        // One element for each rank fits within the padding of a stand-in tensor.
        Flow::Gathered => Shape::new(1, (count / ranks).max(1), shape.dtype),
        Flow::Scattered if stages.is_empty() => Shape::new(count, 1, shape.dtype),
        _ => shape,
    };
    let mut recipe = Recipe::new(module.collective, stages, input);
    // Most flat sums run on the kernels of the all-reduce of rows, which have entries of their own.
    if module.collective == Collective::FlatAllReduce {
        recipe.op = Op::Max;
    }
    let slots = if stages.contains(Stages::MOE_FINALIZE) { TOP_K } else { 2 };
    (recipe.experts.slots, recipe.experts.rows) = (slots, shape.tokens);
    recipe.streams = MAX_STREAMS;
    let group = 1 << shape.hidden.trailing_zeros().min(GROUP_SIZE.ilog2());
    let quantizers = [
        Fp8Static,
        Fp8PerToken,
        Fp8PerGroup(group),
        Fp8PerGroupPacked(group),
        Nvfp4,
        Mxfp8,
        Mxfp4,
        Int8PerToken,
    ];
    recipe.quantization =
        quantizers.into_iter().find(|quantizer| stages.contains(quantizer.stage()));
    recipe
}

/// How many times the input's bytes a pattern's largest tensor can have.
pub(super) fn widening(pattern: Pattern) -> usize {
    match pattern.0 {
        stages if stages.contains(Stages::HYPER_CONNECTIONS) => MAX_STREAMS,
        stages if stages.intersects(Stages::F32_WEIGHTS | Stages::F32_RESIDUAL) => 2,
        _ => 1,
    }
}
