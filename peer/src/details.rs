//! Every cell's times, the floors and the failures, in Markdown.

use std::fmt::{self, Display, Formatter};

use clap::ValueEnum;

use crate::grid::{Cell, Pattern, SIZES, Setting, Side};
use crate::markdown::{Table, micros, ratio};
use crate::times::Times;
use crate::{collectives, targets};

/// A difference under 5% is a tie.
const TIE: f64 = 0.95;

pub struct Details<'a>(pub &'a Times);

type Column<'a> = (&'static str, Box<dyn Fn(Cell) -> String + 'a>);

impl Details<'_> {
    fn cells(&self, pattern: Pattern, setting: Setting) -> Table {
        let times = self.0;
        let mut columns: Vec<Column> = Vec::new();
        for &side in times.sides.iter().filter(|side| side.covers(pattern)) {
            let time = move |cell| match side.is_due_in(cell) {
                true => micros(times.get(cell, side)),
                false => String::new(),
            };
            columns.push((side.title(), Box::new(time)));
        }
        if pattern.is_form() && times.cells_of(Pattern::Fused, setting).next().is_some() {
            let fused = |cell| times.get(Cell { pattern: Pattern::Fused, ..cell }, Side::Allfuse);
            columns.push(("allfuse, fused", Box::new(move |cell| micros(fused(cell)))));
        }
        if times.peers().any(|peer| peer.covers(pattern)) {
            let lead = |cell| judged(times.lead(cell, Side::Allfuse));
            columns.push(("Best peer over allfuse", Box::new(lead)));
        }
        for (heading, rival) in
            [("Over the bare exchange", Side::Flagged), ("Over llama.cpp", Side::Llama)]
        {
            if times.has([Side::Host, rival]) && rival.covers(pattern) {
                columns.push((heading, Box::new(move |cell| targets::judged(times, cell, rival))));
            }
        }
        if pattern.is_collective() {
            let lead = |cell| judged(collectives::lead(times, cell));
            columns.push(("Rival over allfuse", Box::new(lead)));
        }
        if times.has([Side::Sm80, Side::Sm90]) {
            let over = |cell| ratio(times.ratio(cell, Side::Sm80, Side::Sm90));
            columns.push(("sm_80 over sm_90", Box::new(over)));
        }
        let mut table = Table::new(SIZES.into_iter().chain(columns.iter().map(|column| column.0)));
        for cell in times.cells_of(pattern, setting) {
            table.add(cell.sizes().into_iter().chain(columns.iter().map(|(_, text)| text(cell))));
        }
        table
    }

    fn floor(&self, floor: Side) -> Table {
        let headings = [&["Setting"], &SIZES[..], &["Floor", "allfuse", "Over the floor"]];
        let (times, mut table) = (self.0, Table::new(headings.concat()));
        for &cell in times.cells.iter().filter(|&&cell| times.get(cell, floor).is_some()) {
            let both = [floor, Side::Allfuse].map(|side| micros(times.get(cell, side)));
            let over = ratio(times.ratio(cell, Side::Allfuse, floor));
            table.add([&[cell.setting.to_string()], &cell.sizes()[..], &both, &[over]].concat());
        }
        table
    }

    fn failures(&self) -> Table {
        let headings = [&["Side", "Variant", "PDL", "Status", "Pattern", "Setting"], &SIZES[..]];
        let mut table = Table::new(headings.concat());
        for row in &self.0.failures {
            let cell = row.cell();
            let words: [&dyn Display; 6] =
                [&row.side, &row.variant, &row.pdl, &row.status, &cell.pattern, &cell.setting];
            table.add(words.map(ToString::to_string).into_iter().chain(cell.sizes()));
        }
        table
    }
}

fn judged(lead: Option<f64>) -> String {
    match lead {
        Some(lead) if lead < TIE => format!("**{lead:.2}, loses**"),
        _ => ratio(lead),
    }
}

impl Display for Details<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for &pattern in Pattern::value_variants() {
            for (setting, title) in Setting::REPEATED {
                let heading = format!("{pattern}, {title}: µs a call");
                self.cells(pattern, setting).section(f, heading)?;
            }
        }
        self.floor(Side::FlagFloor).section(f, "A kernel that only exchanges a flag: µs")?;
        self.floor(Side::MemoryFloor)
            .section(f, "A kernel that only reads two tensors and writes two: µs")?;
        self.failures().section(f, "Variants that failed")
    }
}
