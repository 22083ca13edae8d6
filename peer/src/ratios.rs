//! The geometric mean and the worst case of a ratio over several cells.

use crate::grid::Cell;
use crate::markdown::{Entry, ratio};

/// Each cell with its ratio. A cell that lacks one of the two times is left out.
pub struct Ratios(Vec<(Cell, f64)>);

impl Ratios {
    pub fn of(cells: &[Cell], ratio: impl Fn(Cell) -> Option<f64>) -> Self {
        Self(cells.iter().filter_map(|&cell| Some((cell, ratio(cell)?))).collect())
    }

    pub fn values(&self) -> impl ExactSizeIterator<Item = f64> {
        self.0.iter().map(|&(_, value)| value)
    }

    pub fn mean(&self) -> Entry {
        ("Geometric mean", ratio((!self.0.is_empty()).then(|| geometric_mean(self.values()))))
    }

    /// The worst cell, where a higher ratio is better.
    pub fn least(&self) -> Entry {
        worst(self.0.iter().min_by(|a, b| a.1.total_cmp(&b.1)))
    }

    /// The worst cell, where a lower ratio is better.
    pub fn most(&self) -> Entry {
        worst(self.0.iter().max_by(|a, b| a.1.total_cmp(&b.1)))
    }
}

fn worst(found: Option<&(Cell, f64)>) -> Entry {
    let text = found.map_or(ratio(None), |(Cell { ranks, hidden, tokens, .. }, value)| {
        format!("{value:.2} ({ranks}, {hidden}, {tokens})")
    });
    ("Worst (ranks, hidden, tokens)", text)
}

pub fn geometric_mean(ratios: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = ratios.len() as f64;
    f64::exp(ratios.map(f64::ln).sum::<f64>() / count)
}
