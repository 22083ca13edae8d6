//! Every cell's times, the floors and the failures, in Markdown.

use clap::ValueEnum;
use itertools::iproduct;

use crate::grid::{Cell, Pattern, Setting, Side};
use crate::markdown::{Entry, blank_unless, micros, ratio, table};
use crate::row::Row;
use crate::times::Times;
use crate::{collectives, host};

/// The least lead that is not a loss, since a difference under 5% is a tie.
const TIE: f64 = 0.95;

pub fn tables(times: &Times) -> String {
    let mut text = String::new();
    for (&pattern, (setting, title)) in iproduct!(Pattern::value_variants(), Setting::REPEATED) {
        let rows = times.cells_of(pattern, setting).into_iter().map(|cell| cell_row(times, cell));
        text += &table(&format!("{pattern}, {title}: µs a call"), rows);
    }
    for (floor, title) in [
        (Side::FlagFloor, "A kernel that only exchanges a flag: µs"),
        (Side::MemoryFloor, "A kernel that only reads two tensors and writes two: µs"),
    ] {
        text += &table(title, times.cells.iter().filter_map(|&cell| floor_row(times, cell, floor)));
    }
    text + &table("Variants that failed", times.failures.iter().map(failure_row))
}

/// Each side's time in one cell, then the ratios that the run's sides allow.
fn cell_row(times: &Times, cell: Cell) -> Vec<Entry> {
    let (pattern, mut row) = (cell.pattern, cell.sizes());
    for &side in times.sides.iter().filter(|side| side.covers(pattern)) {
        row.push((side.title(), blank_unless(side.is_due_in(cell), micros(times.get(cell, side)))));
    }
    if pattern.is_form() && !times.cells_of(Pattern::Fused, cell.setting).is_empty() {
        let fused = times.get(Cell { pattern: Pattern::Fused, ..cell }, Side::Allfuse);
        row.push(("allfuse, fused", micros(fused)));
    }
    if times.peers().any(|peer| peer.covers(pattern)) {
        row.push(("Best peer over allfuse", mark_loss(times.lead(cell, Side::Allfuse))));
    }
    for (heading, rival) in
        [("Over the bare exchange", Side::Flagged), ("Over llama.cpp", Side::Llama)]
    {
        if times.has([Side::Host, rival]) && rival.covers(pattern) {
            row.push((heading, host::over_rival(times, cell, rival)));
        }
    }
    if pattern.is_collective() {
        row.push(("Rival over allfuse", mark_loss(collectives::lead(times, cell))));
    }
    if times.has([Side::Sm80, Side::Sm90]) {
        row.push(("sm_80 over sm_90", ratio(times.ratio(cell, Side::Sm80, Side::Sm90))));
    }
    row
}

fn mark_loss(lead: Option<f64>) -> String {
    match lead {
        Some(lead) if lead < TIE => format!("**{lead:.2}, loses**"),
        _ => ratio(lead),
    }
}

/// `None` if the floor was not timed in this cell.
fn floor_row(times: &Times, cell: Cell, floor: Side) -> Option<Vec<Entry>> {
    let measured = vec![
        ("Floor", micros(Some(times.get(cell, floor)?))),
        ("allfuse", micros(times.get(cell, Side::Allfuse))),
        ("Over the floor", ratio(times.ratio(cell, Side::Allfuse, floor))),
    ];
    Some([vec![("Setting", cell.setting.to_string())], cell.sizes(), measured].concat())
}

fn failure_row(row: &Row) -> Vec<Entry> {
    let texts = [row.side.to_string(), row.variant.clone(), row.pdl.clone(), row.status.clone()];
    let entries = ["Side", "Variant", "PDL", "Status"].into_iter().zip(texts);
    entries.chain(row.cell().entries()).collect()
}
