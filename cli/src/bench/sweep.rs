//! `--sweep`: calls drawn at random, each with the neighbours that should take about as long.

use allfuse::Shape;
use anyhow::{Result, ensure};
use fastrand::Rng;
use itertools::Itertools;

use super::cell::Cell;
use super::cliffs::{Change, Comparison};
use super::flags::Args;
use super::timing::Method;
use crate::task::{Along, Flags, Kind, Name, Pattern};

/// The hidden sizes of models that are served with tensor parallelism.
const MODEL_WIDTHS: &[usize] =
    &[2048, 2560, 2880, 3072, 4096, 5120, 6144, 7168, 8192, 12288, 16384];
/// Logits are gathered and searched, and never normed.
const VOCABULARIES: &[usize] = &[32_000, 50_304, 128_256, 151_936];
const EMULATED_WIDTHS: &[usize] = &[64, 360, 512];
/// The most tokens of a drawn call, and its most bytes. One of its neighbours has twice as many.
const MOST_TOKENS: usize = 4096;
const MOST_BYTES: usize = 128 << 20;
const MOST_EMULATED_TOKENS: usize = 4;
const PACK_BYTES: usize = 16;

impl Args {
    /// The cells to time, by their number of ranks, and the comparisons to make between them.
    pub(super) fn draw(
        &self,
        draws: usize,
        world_sizes: &[usize],
    ) -> Result<(Vec<Cell>, Vec<Comparison>)> {
        let calls = self.calls_to_draw()?;
        let rng = &mut Rng::with_seed(self.seed.unwrap_or(0));
        let drawn = (0..draws).map(|_| self.draw_cell(&calls, world_sizes, rng));
        let (mut cells, mut comparisons) = (Vec::new(), Vec::new());
        for cell in drawn.sorted_by_key(|cell| cell.ranks) {
            let base = cells.len();
            cells.push(self.checked(cell)?);
            // Messages have no plan.
            if self.all_plans && cell.kind.collective.exchange().is_none() {
                comparisons.push(Comparison { change: Change::Plan, base, changed: base });
            }
            for (change, neighbour) in neighbours(cell) {
                comparisons.push(Comparison { change, base, changed: cells.len() });
                cells.push(self.checked(neighbour)?);
            }
        }
        Ok((cells, comparisons))
    }

    fn calls_to_draw(&self) -> Result<Vec<(Kind, Pattern)>> {
        let is_basic = |pattern: &Pattern| matches!(pattern, Pattern::Fused | Pattern::Plain);
        ensure!(self.pattern.iter().all(is_basic), "--sweep takes only --pattern fused and plain");
        // A plain call's neighbours are flat, and so have no such wire.
        ensure!(
            !self.demands.has_int8_wire() || self.pattern == [Pattern::Fused],
            "--sweep with --wire int8 needs --collective all-reduce --pattern fused"
        );
        // A collective that the user has named is refused where it would otherwise be left out.
        if self.collective != Name::all() {
            return self.calls();
        }
        let calls = self.collective.iter().flat_map(|&name| self.calls_of(name)).collect_vec();
        ensure!(!calls.is_empty(), "--pattern fused takes no --dtype {}", self.dtype);
        Ok(calls)
    }

    /// An aligned call, in which every rank's rows are whole packs.
    fn draw_cell(&self, calls: &[(Kind, Pattern)], world_sizes: &[usize], rng: &mut Rng) -> Cell {
        let (ranks, (mut kind, pattern)) = (pick(world_sizes, rng), pick(calls, rng));
        let along = self.options.along.unwrap_or(pick(&[Along::Ranks, Along::Columns], rng));
        if pattern == Pattern::Plain {
            kind = Flags { along: Some(along), ..self.options }.kind(kind.collective);
        }
        let (shape, has_all_plans) = (Shape::new(1, 1, self.dtype), self.all_plans);
        let mut cell = Cell { ranks, kind, shape, pattern, offset: 0, has_all_plans, calls: 0 };

        let widths = match &self.hidden {
            Some(given) => given.clone(),
            None if self.on_cpu() => EMULATED_WIDTHS.into(),
            None if pattern == Pattern::Plain && cell.is_split() => {
                [MODEL_WIDTHS, VOCABULARIES].concat()
            }
            None => MODEL_WIDTHS.into(),
        };
        cell.shape.hidden = pick(&widths, rng).next_multiple_of(per_pack(cell) * parts(cell));
        let most = if self.on_cpu() { MOST_EMULATED_TOKENS } else { MOST_TOKENS };
        let most = (MOST_BYTES / super::bytes(cell.shape)).clamp(1, most);
        // Each doubling of the tokens is as likely as any other.
        let tokens = ((most + 1) as f64).powf(rng.f64()) as usize;
        cell.shape.tokens = self.tokens.as_deref().map_or(tokens, |given| pick(given, rng));
        // Its neighbours keep this number, or a replay's fixed cost would make cliffs of its own.
        cell.calls = Method::calls_for(cell.shape.tokens);
        cell
    }
}

fn neighbours(cell: Cell) -> Vec<(Change, Cell)> {
    let cell = Cell { has_all_plans: false, ..cell };
    let Shape { tokens, hidden, dtype, .. } = cell.shape;
    let sized = |tokens, hidden| Cell { shape: Shape::new(tokens, hidden, dtype), ..cell };
    let is_plain = cell.pattern == Pattern::Plain;
    let wider = hidden + parts(cell) * if is_plain { 1 } else { per_pack(cell) };
    let mut all = vec![(Change::Tokens, sized(2 * tokens, hidden))];
    all.extend(
        (is_plain || wider <= Shape::MAX_HIDDEN).then(|| (Change::Width, sized(tokens, wider))),
    );
    all.extend(is_plain.then_some((Change::Offset, Cell { offset: 1, ..cell })));
    all
}

/// The number of equal parts that the ranks cut a row, or a tensor of one row, into.
fn parts(cell: Cell) -> usize {
    if cell.is_split() || cell.has_flat_shares() || cell.kind.scatters_columns() {
        cell.ranks
    } else {
        1
    }
}

fn per_pack(cell: Cell) -> usize {
    PACK_BYTES / cell.shape.dtype.bytes()
}

fn pick<T: Copy>(choices: &[T], rng: &mut Rng) -> T {
    choices[rng.usize(..choices.len())]
}
