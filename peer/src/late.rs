//! The targets with a late rank: for the call itself, for work beside it, and for an abort.

use itertools::iproduct;

use crate::grid::Setting::{self, *};
use crate::grid::{Cell, Side};
use crate::markdown::{self, Entry, micros, verdict};
use crate::times::Times;

const OURS: [Side; 3] = [Side::Allfuse, Side::Baseline, Side::Host];
const MOST_OVER_IN_STEP: f64 = 1.1;
const ALLOWANCE_US: f64 = 5.0;
const MOST_OVER_NCCL: f64 = 1.2;
const MOST_ABORT_US: f64 = 10_000.0;

pub fn tables(times: &Times) -> String {
    let nccl = |heading, cell| (heading, micros(times.get(cell, Side::Nccl)));
    let title = format!(
        "A call: µs from its late rank's start, at most {MOST_OVER_IN_STEP} times those in step \
         plus {ALLOWANCE_US}"
    );
    let calls = table(times, &title, &[Late3Ms, Late30Ms], |cell, side| {
        let in_step = Cell { setting: InStep, ..cell };
        let own = times.get(in_step, side);
        let more =
            vec![("In step", micros(own)), nccl("NCCL", cell), nccl("NCCL in step", in_step)];
        (own.map(|us| MOST_OVER_IN_STEP * us + ALLOWANCE_US), more)
    });
    let title = format!(
        "Work beside a call that waits: µs, at most {MOST_OVER_NCCL} times those beside NCCL's"
    );
    let work = table(times, &title, &[BesideKernels, BesideUpload, BesideDownload], |cell, _| {
        (times.get(cell, Side::Nccl).map(|us| MOST_OVER_NCCL * us), vec![nccl("NCCL", cell)])
    });
    let title = "An abort: µs until the calls that wait have ended";
    calls + &work + &table(times, title, &[Abort], |_, _| (Some(MOST_ABORT_US), Vec::new()))
}

/// A row for each of allfuse's sides in each cell of these settings. `target` returns the longest
/// time that meets the target, and further entries to show beside it.
fn table(
    times: &Times,
    title: &str,
    settings: &[Setting],
    target: impl Fn(Cell, Side) -> (Option<f64>, Vec<Entry>),
) -> String {
    let cases = iproduct!(OURS, times.cells_where(|cell| settings.contains(&cell.setting)));
    let cases = cases.filter(|&(side, cell)| times.has([side]) && side.is_due_in(cell));
    let rows = cases.map(|(side, cell)| {
        let (time, (limit, more)) = (times.get(cell, side), target(cell, side));
        let verdict = verdict(time.zip(limit).map(|(time, limit)| time <= limit));
        let judged = vec![("Time", micros(time)), ("At most", micros(limit)), ("Verdict", verdict)];
        [vec![("Side", side.title().into())], cell.entries(), judged, more].concat()
    });
    markdown::table(title, rows)
}
