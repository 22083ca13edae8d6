//! Each side's best time in each cell.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use crate::grid::{Cell, Pattern, Setting, Side};
use crate::row::Row;

#[derive(Default)]
pub struct Times {
    /// The cells that were asked for or tried, with or without a time.
    pub cells: BTreeSet<Cell>,
    pub sides: BTreeSet<Side>,
    /// The rows of variants that failed. One that was only too slow to finish timing is not here.
    pub failures: Vec<Row>,
    best: BTreeMap<(Cell, Side), f64>,
    gpus: BTreeSet<String>,
}

impl Times {
    pub fn add(&mut self, row: Row) {
        self.cells.insert(row.cell());
        self.sides.insert(row.side);
        self.gpus.insert(row.gpu.clone());
        if row.status == "ok" && row.us > 0.0 && row.us.is_finite() {
            let best = self.best.entry((row.cell(), row.side)).or_insert(row.us);
            *best = best.min(row.us);
        } else if !matches!(&*row.status, "ok" | "slower") {
            self.failures.push(row);
        }
    }

    /// The microseconds of the side's fastest right variant.
    pub fn get(&self, cell: Cell, side: Side) -> Option<f64> {
        self.best.get(&(cell, side)).copied()
    }

    /// One side's time over another's.
    pub fn ratio(&self, cell: Cell, above: Side, below: Side) -> Option<f64> {
        Some(self.get(cell, above)? / self.get(cell, below)?)
    }

    /// allfuse's untuned time in this cell over its time for `pattern` at the same sizes.
    pub fn over(&self, cell: Cell, pattern: Pattern) -> Option<f64> {
        Some(self.get(cell, Side::Allfuse)? / self.get(Cell { pattern, ..cell }, Side::Allfuse)?)
    }

    /// The best peer's time over ours, so above 1 allfuse is faster. `None` if a peer's time is
    /// missing, since that peer might have been the best.
    pub fn lead(&self, cell: Cell, ours: Side) -> Option<f64> {
        let rivals = self.peers().filter(|peer| peer.covers(cell.pattern));
        let ratios = rivals.map(|peer| self.ratio(cell, peer, ours)).collect::<Option<Vec<_>>>()?;
        ratios.into_iter().min_by(f64::total_cmp)
    }

    /// Whether all these sides were asked for or tried.
    pub fn has(&self, sides: impl IntoIterator<Item = Side>) -> bool {
        sides.into_iter().all(|side| self.sides.contains(&side))
    }

    pub fn peers(&self) -> impl Iterator<Item = Side> {
        Side::PEERS.into_iter().filter(|peer| self.sides.contains(peer))
    }

    pub fn cells_where(&self, is_wanted: impl Fn(&Cell) -> bool) -> Vec<Cell> {
        self.cells.iter().copied().filter(is_wanted).collect()
    }

    pub fn cells_of(&self, pattern: Pattern, setting: Setting) -> Vec<Cell> {
        self.cells_where(|cell| (cell.pattern, cell.setting) == (pattern, setting))
    }

    /// How many times should be there, and are not.
    pub fn missing(&self) -> usize {
        let pairs = self.cells.iter().cartesian_product(&self.sides);
        pairs
            .filter(|&(&cell, &side)| side.is_due_in(cell) && self.get(cell, side).is_none())
            .count()
    }

    pub fn gpu(&self) -> String {
        self.gpus.iter().join(" and ")
    }
}
