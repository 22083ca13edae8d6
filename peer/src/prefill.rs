//! The fused call beside the floors, and beside itself on ten times the tokens.

use std::fmt::{self, Formatter};

use crate::markdown::{Table, number};
use crate::times::{Cell, Entrant, Grid, LONG_TOKENS, PREFILL_TOKENS, Times};

pub fn report(f: &mut Formatter<'_>, grid: &Grid, times: &Times) -> fmt::Result {
    let (memory, long, flag) = (memory(grid, times), long(grid, times), flag(grid, times));
    writeln!(f, "### fused, {PREFILL_TOKENS} tokens: two reads and two writes a rank\n\n{memory}")?;
    writeln!(f, "### fused, hidden {}: a longer input\n\n{long}", grid.widest())?;
    writeln!(f, "### A kernel that only exchanges a flag\n\n{flag}")
}

fn memory(grid: &Grid, times: &Times) -> Table {
    let headings = ["Ranks", "Hidden", "Floor, µs", "allfuse, µs", "Over the floor"];
    let mut table = Table::new(headings.map(String::from));
    for cell in grid.cells().filter(|cell| cell.tokens == PREFILL_TOKENS) {
        let [floor, ours] =
            [Entrant::MemoryFloor, Entrant::Allfuse].map(|of| times.get("fused", cell, of));
        let ratio = ours.zip(floor).map(|(ours, floor)| ours / floor);
        let sizes = [cell.ranks, cell.hidden].map(|size| size.to_string());
        table.add(sizes.into_iter().chain([number(floor, 1), number(ours, 1), number(ratio, 2)]));
    }
    table
}

fn long(grid: &Grid, times: &Times) -> Table {
    let lengths = [PREFILL_TOKENS, LONG_TOKENS];
    let headings = ["ns a token", "Workspace MiB"]
        .map(|what| lengths.map(|tokens| format!("{what} at {tokens}")));
    let mut table = Table::new(["Ranks".into()].into_iter().chain(headings.concat()));
    for &ranks in &grid.ranks {
        let cells = lengths.map(|tokens| Cell { ranks, hidden: grid.widest(), tokens });
        let per_token = cells.map(|cell| {
            times.get("fused", cell, Entrant::Allfuse).map(|us| us * 1e3 / cell.tokens as f64)
        });
        let workspace = cells.map(|cell| {
            times.workspace_bytes.get(&cell).map(|&bytes| bytes as f64 / f64::from(1 << 20))
        });
        let figures = per_token.into_iter().chain(workspace).map(|figure| number(figure, 1));
        table.add([ranks.to_string()].into_iter().chain(figures));
    }
    table
}

fn flag(grid: &Grid, times: &Times) -> Table {
    let mut table = Table::new(["Ranks", "Floor, µs"].map(String::from));
    for &ranks in &grid.ranks {
        let floor = times.get("all", Cell { ranks, hidden: 0, tokens: 0 }, Entrant::FlagFloor);
        table.add([ranks.to_string(), number(floor, 2)]);
    }
    table
}
