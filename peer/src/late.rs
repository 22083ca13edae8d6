//! What a late rank may cost: the call itself, the work beside it, and an abort.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use crate::grid::{Cell, SIZES, Setting, Side};
use crate::markdown::{Table, micros};
use crate::times::Times;

const OURS: [Side; 3] = [Side::Allfuse, Side::Host, Side::Baseline];
const MOST_OVER_IN_STEP: f64 = 1.1;
const ALLOWANCE_US: f64 = 5.0;
const MOST_OVER_NCCL: f64 = 1.2;
const MOST_ABORT_US: f64 = 10_000.0;

/// What a setting's time is held against.
#[derive(Clone, Copy, PartialEq)]
enum Target {
    InStep,
    Nccl,
    Abort,
}

impl Target {
    fn of(setting: Setting) -> Option<Self> {
        use Setting::*;
        match setting {
            Layer | Alone | InStep => None,
            Late3Ms | Late30Ms => Some(Self::InStep),
            BesideKernels | BesideUpload | BesideDownload => Some(Self::Nccl),
            Abort => Some(Self::Abort),
        }
    }

    fn heading(self) -> String {
        match self {
            Self::InStep => format!(
                "A call: µs from its late rank's start, at most {MOST_OVER_IN_STEP} times those in \
                 step plus {ALLOWANCE_US}"
            ),
            Self::Nccl => format!(
                "Work beside a call that waits: µs, at most {MOST_OVER_NCCL} times those beside NCCL's"
            ),
            Self::Abort => "An abort: µs until the calls that wait have ended".into(),
        }
    }

    /// The times that stand beside a side's own, under their headings.
    fn references(self, cell: Cell, side: Side) -> Vec<(&'static str, Cell, Side)> {
        let (in_step, nccl) =
            (Cell { setting: Setting::InStep, ..cell }, ("NCCL", cell, Side::Nccl));
        match self {
            Self::InStep => {
                vec![("In step", in_step, side), nccl, ("NCCL in step", in_step, Side::Nccl)]
            }
            Self::Nccl => vec![nccl],
            Self::Abort => Vec::new(),
        }
    }

    /// In microseconds, from the time of the first reference.
    fn most(self, reference: Option<f64>) -> Option<f64> {
        match self {
            Self::InStep => Some(MOST_OVER_IN_STEP * reference? + ALLOWANCE_US),
            Self::Nccl => Some(MOST_OVER_NCCL * reference?),
            Self::Abort => Some(MOST_ABORT_US),
        }
    }

    /// None if none of its cells was asked for.
    fn table(self, times: &Times) -> Option<Table> {
        let cells = times.cells.iter().copied().filter(|cell| Self::of(cell.setting) == Some(self));
        let pairs = cells.flat_map(|cell| OURS.map(|side| (side, cell)));
        let pairs = pairs.filter(|&(side, cell)| times.has([side]) && side.is_due_in(cell));
        let pairs = BTreeSet::from_iter(pairs);
        let &(side, cell) = pairs.first()?;
        let references = Vec::from_iter(self.references(cell, side).iter().map(|it| it.0));
        let (names, judged) = (["Side", "Pattern", "Setting"], ["Time", "At most", "Verdict"]);
        let mut table = Table::new([&names[..], &SIZES, &judged, &references].concat());
        pairs.into_iter().for_each(|(side, cell)| table.add(self.row(times, cell, side)));
        Some(table)
    }

    fn row(self, times: &Times, cell: Cell, side: Side) -> Vec<String> {
        let references = self.references(cell, side).into_iter();
        let references = Vec::from_iter(references.map(|(_, cell, side)| times.get(cell, side)));
        let (time, most) =
            (times.get(cell, side), self.most(references.first().copied().flatten()));
        let names = [side.title().into(), cell.pattern.to_string(), cell.setting.to_string()];
        let judged = [micros(time), micros(most), verdict(time, most).into()];
        let row = [names, cell.sizes(), judged].into_iter().flatten();
        row.chain(references.into_iter().map(micros)).collect()
    }
}

fn verdict(time: Option<f64>, most: Option<f64>) -> &'static str {
    match time.zip(most) {
        Some((time, most)) if time <= most => "met",
        Some(_) => "**missed**",
        None => "times missing",
    }
}

pub struct Late<'a>(pub &'a Times);

impl Display for Late<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        [Target::InStep, Target::Nccl, Target::Abort].into_iter().try_for_each(|target| {
            target.table(self.0).map_or(Ok(()), |table| table.section(f, target.heading()))
        })
    }
}
