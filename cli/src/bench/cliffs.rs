//! Finds the calls of a sweep that take much longer than a neighbour.

use itertools::{Itertools, chain};

use super::cell::Cell;

const MOST_LISTED: usize = 20;

/// What sets a call apart from the one that it is compared with.
#[derive(Clone, Copy, PartialEq, strum::Display)]
pub enum Change {
    #[strum(to_string = "twice the tokens")]
    Tokens,
    #[strum(to_string = "the next width")]
    Width,
    #[strum(to_string = "an offset")]
    Offset,
    /// The same call, with the automatic plan in place of the best.
    #[strum(to_string = "the automatic plan")]
    Plan,
}

impl Change {
    /// The most by which the change should multiply a call's time.
    fn limit(self) -> f64 {
        match self {
            Self::Tokens => 2.2,
            Self::Width | Self::Offset => 1.2,
            Self::Plan => 1.15,
        }
    }
}

/// Two cells, by their indices.
pub struct Comparison {
    pub change: Change,
    pub base: usize,
    pub changed: usize,
}

/// A cell's least microseconds. A wrong result has none.
#[derive(Clone, Copy, Default)]
pub struct Times {
    automatic: Option<f64>,
    best: Option<f64>,
}

impl Times {
    pub fn add(&mut self, micros: f64, is_automatic: bool) {
        let least = |known: Option<f64>| Some(micros.min(known.unwrap_or(micros)));
        self.best = least(self.best);
        if is_automatic {
            self.automatic = least(self.automatic);
        }
    }
}

struct Step {
    change: Change,
    cell: Cell,
    before: f64,
    after: f64,
}

impl Step {
    fn ratio(&self) -> f64 {
        self.after / self.before
    }

    /// Over 1, the step is a cliff.
    fn excess(&self) -> f64 {
        self.ratio() / self.change.limit()
    }
}

/// A line for each kind of change, and then the worst steps. A grid has no comparison, and no line.
pub fn summary(comparisons: &[Comparison], cells: &[Cell], times: &[Times]) -> Vec<String> {
    let step = |&Comparison { change, base, changed }| {
        let before = if change == Change::Plan { times[base].best } else { times[base].automatic };
        Some(Step {
            change,
            cell: cells[changed],
            before: before?,
            after: times[changed].automatic?,
        })
    };
    let steps = comparisons.iter().filter_map(step);
    let steps = steps.sorted_by(|a, b| b.excess().total_cmp(&a.excess())).collect_vec();
    let count = |change: Change| {
        let own = steps.iter().filter(|step| step.change == change).collect_vec();
        let (worst, limit) = (own.first()?.ratio(), change.limit());
        let cliffs = own.iter().filter(|step| step.excess() > 1.0).count();
        Some(format!("{change}: {cliffs} of {} over {limit}x, at worst {worst:.2}x", own.len()))
    };
    let describe = |step: &Step| {
        let Step { change, cell, before, after } = step;
        format!("{:.2}x for {change}, {before:.3} to {after:.3} us: {cell}", step.ratio())
    };
    let changes = [Change::Tokens, Change::Width, Change::Offset, Change::Plan];
    chain(changes.into_iter().filter_map(count), steps.iter().take(MOST_LISTED).map(describe))
        .collect()
}
