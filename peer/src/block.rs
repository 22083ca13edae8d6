//! A prefill's block: what its call adds to its GEMMs, in turn and in bands.

use itertools::iproduct;

use crate::grid::{Cell, Pattern, Setting, Side};
use crate::markdown::{self, micros, ratio};
use crate::times::Times;
use allfuse_peer::svg::{MARGIN, WIDTH, bar, open, text};

const NAMES: [&str; 3] = ["GEMMs alone", "Call after the GEMMs", "Call in two bands"];

/// A side's time in each of [`Setting::BLOCKS`], at a cell's sizes.
fn blocks(times: &Times, cell: Cell, side: Side) -> [Option<f64>; 3] {
    Setting::BLOCKS.map(|setting| times.get(Cell { setting, ..cell }, side))
}

pub fn table(times: &Times) -> String {
    let cells = times.cells_of(Pattern::Fused, Setting::BlockInBands);
    let cases =
        iproduct!([Side::Host, Side::Allfuse], cells).filter(|&(side, _)| times.has([side]));
    let rows = cases.map(|(side, cell)| {
        let all @ [gemms, in_turn, in_bands] = blocks(times, cell, side);
        let over =
            |above: Option<f64>, below: Option<f64>| ratio(above.zip(below).map(|(a, b)| a / b));
        let ratios = vec![
            ("In turn over GEMMs", over(in_turn, gemms)),
            ("In bands over GEMMs", over(in_bands, gemms)),
            ("In bands over in turn", over(in_bands, in_turn)),
        ];
        let times = NAMES.into_iter().zip(all.map(micros)).collect();
        [vec![("Side", side.title().into())], cell.sizes(), times, ratios].concat()
    });
    markdown::table("A prefill's block: µs, eager or in a graph, at the best release point", rows)
}

/// The times through host memory as a group of bars for each cell, in units of its GEMMs' time. `None`
/// unless all are there.
pub fn svg(times: &Times) -> Option<String> {
    const TOP: f64 = 84.0;
    const PITCH: f64 = 22.0;
    const GROUP_PITCH: f64 = 4.0 * PITCH - 8.0;
    const LEFT: f64 = 270.0;
    let cells = times.cells_of(Pattern::Fused, Setting::BlockInBands);
    let of_cell = |&cell| blocks(times, cell, Side::Host).into_iter().collect::<Option<Vec<_>>>();
    let groups = cells.iter().map(of_cell).collect::<Option<Vec<_>>>()?;
    let longest = groups.iter().flat_map(|us| us.iter().map(|one| one / us[0])).reduce(f64::max)?;
    let unit = (WIDTH - MARGIN - LEFT - 110.0) / longest;

    let title = format!("Prefill through host memory, all ranks on one GPU ({})", times.gpu());
    let subtitle = "The MLP of an 8B Llama and its all-reduce + residual + RMSNorm, in bf16. Shorter is better.";
    let mut svg = open(TOP + GROUP_PITCH * groups.len() as f64, &title, subtitle);
    for (index, (cell, group)) in cells.iter().zip(&groups).enumerate() {
        let top = TOP + GROUP_PITCH * index as f64;
        svg +=
            &text(MARGIN, top + PITCH + 5.0, "start", "strong", &format!("{} tokens", cell.tokens));
        svg += &text(MARGIN, top + PITCH + 21.0, "start", "", &format!("{} ranks", cell.ranks));
        for (series, (name, us)) in NAMES.into_iter().zip(group).enumerate() {
            let (y, share) = (top + PITCH * series as f64, us / group[0]);
            svg += &text(LEFT - 8.0, y + 13.0, "end", "", name);
            svg += &bar(LEFT, y, unit * share, PITCH - 4.0, series);
            let label = format!("{share:.2}×, {us:.0} µs");
            svg += &text(LEFT + unit * share + 8.0, y + 13.0, "start", "strong", &label);
        }
    }
    Some(svg + "</svg>\n")
}
