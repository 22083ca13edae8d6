//! The speed targets of a call through host memory: its rivals' times, and the rate of the link.

use itertools::Itertools;

use crate::grid::{Cell, Side};
use crate::markdown::{self, Entry, blank_unless, micros, ratio};
use crate::ratios::Ratios;
use crate::times::Times;

/// Longer calls are compared with the link's rate, and not with a rival.
const MOST_TOKENS: usize = 256;
const ELEMENT_BYTES: usize = 2;
/// The sides that measure the link. In each, every rank copies one tensor.
const COPIES: [Side; 3] = [Side::LinkWrite, Side::LinkRead, Side::LinkBoth];

struct Target {
    rival: Side,
    ranks: usize,
    least_tokens: usize,
    /// The highest ratio of allfuse's untuned time over the rival's that meets the target.
    limit: f64,
}

const TARGETS: [Target; 3] = [
    Target { rival: Side::Flagged, ranks: 2, least_tokens: 1, limit: 1.25 },
    Target { rival: Side::Flagged, ranks: 4, least_tokens: 64, limit: 0.8 },
    // The target is "no slower", and a difference under 5% is a tie.
    Target { rival: Side::Llama, ranks: 2, least_tokens: 1, limit: 1.05 },
];
const TARGET_NAMES: [&str; TARGETS.len()] =
    ["Bare exchange, 2 ranks", "Bare exchange, 4 ranks, from 64 tokens", "llama.cpp"];

impl Target {
    fn applies_to(&self, cell: Cell) -> bool {
        self.rival.is_due_in(cell)
            && cell.ranks == self.ranks
            && (self.least_tokens..=MOST_TOKENS).contains(&cell.tokens)
    }

    /// `None` if the run has none of the target's cells, or lacks one of its two sides.
    fn row(&self, times: &Times, name: &str) -> Option<Vec<Entry>> {
        let cells = times.cells_where(|&cell| self.applies_to(cell));
        let over_rival = |cell| times.ratio(cell, Side::Host, self.rival);
        let ratios = Ratios::of(&cells, over_rival);
        let met = ratios.values().filter(|&over| over <= self.limit).count();
        (times.has([Side::Host, self.rival]) && !cells.is_empty()).then_some(vec![
            ("Against", name.into()),
            ("At most", ratio(Some(self.limit))),
            ("Cells that meet it", format!("{met} of {}", cells.len())),
            ratios.mean(),
            ratios.most(),
            ("Each cell", cells.iter().map(|&cell| ratio(over_rival(cell))).join(" / ")),
        ])
    }
}

pub fn rivals_table(times: &Times) -> String {
    let title = "Through host memory: allfuse's untuned time over its rival's, up to 256 tokens";
    let rows = TARGETS.iter().zip(TARGET_NAMES).map(|(target, name)| target.row(times, name));
    markdown::table(title, rows.flatten())
}

pub fn wires_table(times: &Times) -> String {
    let pairs = [
        ("Raw over default", Side::HostRaw, Side::Host),
        ("llama.cpp over default", Side::Llama, Side::Host),
        ("Raw over INT8", Side::HostRaw, Side::HostInt8),
        ("llama.cpp over INT8", Side::Llama, Side::HostInt8),
    ];
    let cells =
        times.cells_where(|&cell| times.has([Side::HostRaw]) && Side::HostRaw.is_due_in(cell));
    let rows = cells.into_iter().map(|cell| {
        let entry = |(heading, slower, faster): (_, Side, _)| {
            (
                heading,
                blank_unless(slower.is_due_in(cell), ratio(times.ratio(cell, slower, faster))),
            )
        };
        [cell.entries(), pairs.map(entry).into()].concat()
    });
    markdown::table("Through host memory: what each wire gains", rows)
}

/// allfuse's time over a rival's, marked if it misses a target. Empty where the rival is not timed.
pub fn over_rival(times: &Times, cell: Cell, rival: Side) -> String {
    let target = TARGETS.iter().find(|target| target.rival == rival && target.applies_to(cell));
    match (times.ratio(cell, Side::Host, rival), target) {
        (Some(over), Some(target)) if over > target.limit => format!("**{over:.2}, misses**"),
        (None, _) if !rival.is_due_in(cell) => String::new(),
        (over, _) => ratio(over),
    }
}

pub fn link_table(times: &Times) -> String {
    let is_copied =
        |&cell: &Cell| COPIES.iter().any(|&copy| times.has([copy]) && copy.is_due_in(cell));
    let rows = times.cells_where(is_copied).into_iter().map(|cell| {
        let bytes = (cell.ranks * cell.tokens * cell.hidden * ELEMENT_BYTES) as f64;
        let rates = COPIES.map(|copy| ratio(times.get(cell, copy).map(|us| bytes / us / 1e3)));
        let (least, ours) = (least_link_time(times, cell), times.get(cell, Side::Host));
        let mut row = cell.sizes();
        row.extend(["To the host, GB/s", "From it", "Both ways"].into_iter().zip(rates));
        row.extend([("Two stages' bytes, µs", micros(least)), ("allfuse", micros(ours))]);
        row.push(("Over the link", ratio(ours.zip(least).map(|(ours, least)| ours / least))));
        row
    });
    markdown::table("Through host memory: the rate of the one link that all ranks share", rows)
}

/// The microseconds that the link needs for the bytes of two stages, in which a rank writes one
/// tensor and reads all but its own share twice. Either direction may be the limit, or both.
fn least_link_time(times: &Times, cell: Cell) -> Option<f64> {
    let [write, read, both] = COPIES.map(|copy| times.get(cell, copy));
    let reads = 2.0 - 2.0 / cell.ranks as f64;
    Some(write?.max(read? * reads).max(both? * (1.0 + reads)))
}
