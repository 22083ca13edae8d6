//! Which bytes of a call's tensors are a rank's concern, and the limits on those.

use std::ops::Range;

use allfuse_kernels::abi::args::{NormArgs, Tiling};
use allfuse_kernels::abi::bands::Bands;
use allfuse_kernels::abi::kernel::{Fusions, Path};
use allfuse_kernels::abi::spans::SpanArgs;
use allfuse_kernels::hardware::PACK_BYTES;

use super::{Call, Collective, Operand, Output};
use crate::{DeviceAddress, Error, Pattern, Plan, Result, Shape};

/// Keeps the number of packs within 32 bits, with the last share padded to the others' length.
const MAX_FLAT_BYTES: usize = (1 << 34) - 1;
const MAX_FLAT_PACKS: usize = 1 << 30;

/// A rank's place among the ranks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Seat {
    pub rank: usize,
    pub world_size: usize,
}

impl Seat {
    pub(crate) fn share(self, rows: usize) -> Range<usize> {
        let start = |rank: usize| rank.saturating_mul(rows.div_ceil(self.world_size)).min(rows);
        start(self.rank)..start(self.rank + 1)
    }
}

/// The equal parts that a flat input is cut into. Each starts a pack of its own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segments {
    pub count: usize,
    pub bytes: usize,
}

impl Segments {
    pub(crate) fn packs_each(self) -> usize {
        self.bytes.div_ceil(PACK_BYTES as usize)
    }
}

impl Call {
    /// Whether its kernel sees bytes at any address, and not rows of whole packs.
    pub(crate) fn is_flat(&self) -> bool {
        self.collective != Collective::AllReduce && matches!(self.output, Output::Sum(_))
    }

    pub(super) fn element_bytes(&self) -> usize {
        if self.collective.only_moves() { 1 } else { self.shape.dtype.bytes() }
    }

    pub(super) fn row_bytes(&self) -> usize {
        self.shape.hidden * self.element_bytes()
    }

    /// Its limits have been checked.
    pub(crate) fn segments(&self, world_size: usize) -> Segments {
        let (rows, row_bytes) = (self.shape.tokens, self.row_bytes());
        match self.collective {
            // Empty shares get no tiles, which could be many times those of the input.
            Collective::ReduceScatter => {
                let share = rows.div_ceil(world_size);
                Segments { count: rows.div_ceil(share.max(1)).max(1), bytes: share * row_bytes }
            }
            Collective::AllGather | Collective::Argmax => {
                Segments { count: rows, bytes: row_bytes }
            }
            _ => Segments { count: 1, bytes: rows * row_bytes },
        }
    }

    /// The limits of the collective itself, and the options that it lacks.
    pub(crate) fn check_collective(&self, world_size: usize) -> Result<()> {
        let reason = self.lacking_option().map(|option| format!("it takes no {option}"));
        let reason = reason.or_else(|| self.broken_limit(world_size));
        reason.map_or(Ok(()), |reason| {
            Err(Error::UnsupportedCall { collective: self.collective, reason })
        })
    }

    fn lacking_option(&self) -> Option<&'static str> {
        use Collective::*;
        let fusions = match (self.collective, self.norm()) {
            (AllReduce | ShardedNorm, _) => return None,
            (_, Some(norm)) if norm.quantized.is_some() => return Some("quantiser"),
            (ReduceScatter, Some(_)) => Fusions::Norm,
            (_, Some(norm)) if norm.residual_in.or(norm.residual_out).is_some() => {
                return Some("residual");
            }
            (_, Some(_)) => Fusions::SplitNorm,
            (_, None) => Fusions::Flat,
        };
        Pattern(self.pattern().0.without(fusions.stages())).names().next()
    }

    fn broken_limit(&self, world_size: usize) -> Option<String> {
        let Shape { tokens, hidden, .. } = self.shape;
        let bytes =
            tokens.max(1).saturating_mul(hidden.max(1)).saturating_mul(self.element_bytes());
        match self.output {
            _ if self.root >= world_size => {
                Some(format!("the root is {}, but there are {world_size} ranks", self.root))
            }
            Output::Best { first_column, .. }
                if first_column.saturating_add(hidden) > u32::MAX as usize =>
            {
                Some(format!("the columns must lie below {}", u32::MAX))
            }
            Output::Best { .. } if tokens > Shape::MAX_TOKENS => {
                Some(format!("it takes at most {} tokens", Shape::MAX_TOKENS))
            }
            Output::Norm(_) => None,
            _ if self.collective == Collective::AllReduce => None,
            _ if bytes > MAX_FLAT_BYTES => Some("the input must be smaller than 16 GiB".into()),
            _ if self.collective == Collective::AllGather
                && tokens * self.segments(world_size).packs_each() > MAX_FLAT_PACKS =>
            {
                Some("with each row padded to 16 bytes, the input must be at most 16 GiB".into())
            }
            _ => None,
        }
    }

    /// The rows that are a rank's share: all, if the collective has no shares.
    pub(super) fn share(&self, seat: Seat) -> Range<usize> {
        let tokens = self.shape.tokens;
        if self.collective.has_shares() { seat.share(tokens) } else { 0..tokens }
    }

    /// Where the sum goes, and the norm's operands. The kernel finds a share as part of a whole tensor.
    pub(crate) fn output_args(&self, seat: Seat) -> (DeviceAddress, NormArgs) {
        let first_row = self.share(seat).start as u64;
        let whole = |operand, share: DeviceAddress| match (share, first_row) {
            (0, _) | (_, 0) => share,
            _ => share.wrapping_sub(first_row * self.pitch(operand).stride),
        };
        match &self.output {
            &Output::Sum(sum) => (whole(Operand::Output, sum), NormArgs::default()),
            &Output::Best { values, .. } => (values, NormArgs::default()),
            Output::Norm(norm) => {
                let (args, is_gathered) = (norm.args(), self.collective == Collective::ShardedNorm);
                let normed =
                    if is_gathered { args.normed } else { whole(Operand::Output, args.normed) };
                let residual_in = whole(Operand::ResidualIn, args.residual_in);
                let residual_out = whole(Operand::ResidualOut, norm.residual_out.unwrap_or(0));
                (residual_out, NormArgs { residual_in, normed, ..args })
            }
        }
    }

    pub(crate) fn span_args(
        &self,
        world_size: usize,
        tiling: Tiling,
        plan: Plan,
        header: [u32; 2],
    ) -> SpanArgs {
        if self.collective == Collective::AllReduce {
            return SpanArgs::default();
        }
        let segments = self.segments(world_size);
        let shares = match self.collective.has_shares() {
            true if self.is_flat() => segments.count,
            true => world_size,
            false => 1,
        };
        let share_rows = tiling.rows.div_ceil(shares as u32);
        let (first_column, indices) = match self.output {
            Output::Best { first_column, indices, .. } => (first_column as u32, indices),
            _ => (0, 0),
        };
        SpanArgs {
            header,
            segment_bytes: segments.bytes as u64,
            total_bytes: (self.shape.tokens * self.row_bytes()) as u64,
            indices,
            // No tile may have two owners.
            segment_packs: match self.collective.has_shares() && self.is_flat() {
                true => share_rows * tiling.row_packs,
                false => segments.packs_each().max(1) as u32,
            },
            share_rows,
            root: self.root as u32,
            sources: if self.collective.has_root() { 1 } else { world_size as u32 },
            first_column,
            operation: self.op.operation(),
            bands: match plan.variant.path() {
                Path::Gather => Bands::adjacent(tiling, plan.tile_packs()),
                path if path.has_owners() => {
                    Bands::across_shares(tiling, plan.tile_packs(), share_rows)
                }
                _ => Bands::default(),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Op};

    #[test]
    fn the_shares_of_the_largest_input_have_packs_that_a_kernel_can_count() {
        for world_size in [2, 8, 72] {
            for rows in [1, 2, world_size - 1, world_size + 1, 1 << 20] {
                let shape = Shape::new(rows, MAX_FLAT_BYTES / 4 / rows, DType::F32);
                let call = Call::reduce_scatter(shape, Op::Sum, 0, 0);
                call.check_collective(world_size).unwrap();
                let segments = call.segments(world_size);
                assert!(segments.count * segments.packs_each() < 1 << 31, "{shape}: {segments:?}");
            }
        }
    }
}
