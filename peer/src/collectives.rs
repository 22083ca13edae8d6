//! The speed targets of the collectives other than the all-reduce.

use crate::grid::Pattern::{AllGather, Argmax, Broadcast, ReduceScatter, ShardedNorm};
use crate::grid::{Cell, Pattern, Side};
use crate::markdown::{self, Entry, blank_unless, verdict};
use crate::ratios::{Ratios, geometric_mean};
use crate::times::Times;

/// Some of a pattern's cells: their name in the report, and a test for them.
type Subset = (&'static str, fn(&Cell) -> bool);

const DECODE: Subset = ("decode", Cell::is_decode);
const ALL: Subset = ("all cells", |_| true);
const PREFILL: Subset =
    ("from 2048 tokens and 4 ranks", |cell| cell.tokens >= 2048 && cell.ranks >= 4);

pub fn table(times: &Times) -> String {
    let flat = [AllGather, ReduceScatter, Broadcast];
    let rows = itertools::chain!(
        flat.map(|pattern| row(times, pattern, DECODE, 2.5, Some(1.0))),
        flat.map(|pattern| row(times, pattern, ALL, 2.0, Some(1.0))),
        [row(times, ShardedNorm, PREFILL, 1.2, None), row(times, Argmax, ALL, 2.0, None)],
    );
    let title = "NCCL's time on plain buffers over allfuse's, untuned; for the sharded norm, the fused call's";
    markdown::table(title, rows.flatten())
}

/// The rival's time over allfuse's. The rival is NCCL on plain buffers, or for the sharded norm
/// allfuse's own fused call.
pub fn lead(times: &Times, cell: Cell) -> Option<f64> {
    let rival = match cell.pattern {
        ShardedNorm => times.get(Cell { pattern: Pattern::Fused, ..cell }, Side::Allfuse),
        _ => times.get(cell, Side::NcclPlain),
    };
    Some(rival? / times.get(cell, Side::Allfuse)?)
}

/// Judges one target: allfuse's lead must reach `mean` as a geometric mean, and `each` in every
/// cell. `None` if the run has no cell of the subset.
fn row(
    times: &Times,
    pattern: Pattern,
    (name, is_in_subset): Subset,
    mean: f64,
    each: Option<f64>,
) -> Option<Vec<Entry>> {
    let cells = times.cells_where(|cell| cell.pattern == pattern && is_in_subset(cell));
    let leads = Ratios::of(&cells, |cell| lead(times, cell));
    let is_met = geometric_mean(leads.values()) >= mean
        && each.is_none_or(|each| leads.values().all(|lead| lead >= each));
    let each = each.map_or(String::new(), |each| format!(", each {each:.2}"));
    let windows = Ratios::of(&cells, |cell| times.ratio(cell, Side::NcclWindow, Side::Allfuse));
    (!cells.is_empty()).then_some(vec![
        ("Calls", format!("{pattern}, {name}")),
        ("Cells", cells.len().to_string()),
        leads.mean(),
        leads.least(),
        ("Target", format!("{mean:.2}{each}")),
        ("Verdict", verdict((leads.values().len() == cells.len()).then_some(is_met))),
        (
            "Against NCCL on windows",
            blank_unless(Side::NcclWindow.covers(pattern), windows.mean().1),
        ),
    ])
}
