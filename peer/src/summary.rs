//! Geometric means and worst cells, in Markdown.

use std::fmt::{self, Display, Formatter};

use clap::ValueEnum;

use crate::collectives::Collectives;
use crate::forms::Forms;
use crate::grid::{Cell, Pattern, Setting, Side};
use crate::late::Late;
use crate::link::Link;
use crate::markdown::Table;
use crate::ratios::{Ratios, WORST};
use crate::targets::Targets;
use crate::times::Times;

pub struct Summary<'a>(pub &'a Times);

impl Summary<'_> {
    /// The sets of cells that get a row, with their names.
    fn parts(&self) -> Vec<(String, Vec<Cell>)> {
        let mut parts = Vec::new();
        for &pattern in Pattern::value_variants() {
            for (size, is_decode) in [("decode", true), ("whole grid", false)] {
                for (setting, title) in Setting::REPEATED {
                    let mut cells = Vec::from_iter(self.0.cells_of(pattern, setting));
                    if is_decode {
                        cells.retain(Cell::is_decode);
                    }
                    if cells.iter().any(|cell| cell.is_decode() == is_decode) {
                        parts.push((format!("{pattern}, {size}, {}", title), cells));
                    }
                }
            }
        }
        parts
    }

    /// A table of one ratio, for the parts that have it. `more` makes the last columns.
    fn table(
        &self,
        ratio: impl Fn(Cell) -> Option<f64>,
        more_headings: &[&str],
        more: impl Fn(&[Cell], &Ratios) -> Vec<String>,
    ) -> Table {
        let mut table = Table::new([&["Calls", "Cells", "Geometric mean"], more_headings].concat());
        for (name, cells) in self.parts() {
            let ratios = Ratios::of(&cells, &ratio);
            let count = match ratios.count() {
                0 => continue,
                count if count == cells.len() => count.to_string(),
                count => format!("{count} of {}", cells.len()),
            };
            table.add([vec![name, count, ratios.mean()], more(&cells, &ratios)].concat());
        }
        table
    }

    fn with_least(&self, ratio: impl Fn(Cell) -> Option<f64>) -> Table {
        self.table(ratio, &[WORST], |_, ratios| vec![ratios.least()])
    }

    fn with_most(&self, ratio: impl Fn(Cell) -> Option<f64>) -> Table {
        self.table(ratio, &[WORST], |_, ratios| vec![ratios.most()])
    }

    /// The last columns have the geometric mean against each peer.
    fn against_peers(&self) -> Table {
        let times = self.0;
        let headings = Vec::from_iter([WORST].into_iter().chain(times.peers().map(Side::title)));
        let columns = |cells: &[Cell], leads: &Ratios| {
            let against = |peer: Side| match peer.covers(cells[0].pattern) {
                true => Ratios::of(cells, |cell| times.ratio(cell, peer, Side::Allfuse)).mean(),
                false => String::new(),
            };
            [leads.least()].into_iter().chain(times.peers().map(against)).collect()
        };
        self.table(|cell| times.lead(cell, Side::Allfuse), &headings, columns)
    }
}

impl Display for Summary<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let times = self.0;
        // The others have a table with their target.
        let over_fused = |cell: Cell| {
            let is_listed = cell.pattern.is_form() && !cell.pattern.is_model_form();
            times.over(cell, Pattern::Fused).filter(|_| is_listed)
        };
        self.against_peers().section(f, "The best peer's time over allfuse's, untuned")?;
        self.with_least(|cell| times.lead(cell, Side::Tuned))
            .section(f, "The best peer's time over allfuse's, tuned")?;
        self.with_most(|cell| times.ratio(cell, Side::Allfuse, Side::Tuned))
            .section(f, "allfuse's untuned time over its tuned time")?;
        self.with_most(over_fused).section(f, "A form's time over allfuse's own fused call")?;
        self.with_least(|cell| times.ratio(cell, Side::Baseline, Side::Allfuse))
            .section(f, "The baseline's time over allfuse's, both untuned")?;
        self.with_most(|cell| times.ratio(cell, Side::Sm80, Side::Sm90))
            .section(f, "The sm_80 code's time over the sm_90 code's, untuned and with PDL off")?;
        self.with_most(|cell| times.ratio(cell, Side::Host, Side::HostTuned))
            .section(f, "Through host memory: allfuse's untuned time over its tuned time")?;
        write!(f, "{}{}{}{}", Targets(times), Link(times), Collectives(times), Forms(times))?;
        write!(f, "{}", Late(times))?;
        let gpu = times.gpu();
        writeln!(f, "All ranks shared one GPU ({gpu}), so these figures do not predict NVLink's.")
    }
}
