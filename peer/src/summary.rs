//! Geometric means and worst cells, in Markdown.

use clap::ValueEnum;
use itertools::iproduct;

use crate::grid::{Cell, Pattern, Setting, Side};
use crate::markdown::{self, Entry, blank_unless};
use crate::ratios::Ratios;
use crate::times::Times;
use crate::{block, collectives, forms, host, late};

pub fn tables(times: &Times) -> String {
    use Side::*;
    let least = |_: &[Cell], ratios: &Ratios| vec![ratios.least()];
    let most = |_: &[Cell], ratios: &Ratios| vec![ratios.most()];
    let each_peer = |cells: &[Cell], leads: &Ratios| {
        let means = times.peers().map(|peer| {
            let (_, mean) = Ratios::of(cells, |cell| times.ratio(cell, peer, Allfuse)).mean();
            (peer.title(), blank_unless(peer.covers(cells[0].pattern), mean))
        });
        [leads.least()].into_iter().chain(means).collect()
    };
    let lead = |ours| move |cell| times.lead(cell, ours);
    let over = |above, below| move |cell| times.ratio(cell, above, below);
    // The forms that models ask for are left out here, because `forms::table` lists them.
    let over_fused = |cell: Cell| {
        let is_listed = cell.pattern.is_form() && !cell.pattern.is_model_form();
        times.over(cell, Pattern::Fused).filter(|_| is_listed)
    };
    let baseline_title = "The baseline's time over allfuse's, both untuned";
    let sm80_title = "The sm_80 code's time over the sm_90 code's, untuned and with PDL off";
    let host_title = "Through host memory: allfuse's untuned time over its tuned time";
    let gpu = times.gpu();
    [
        table(times, "The best peer's time over allfuse's, untuned", lead(Allfuse), each_peer),
        table(times, "The best peer's time over allfuse's, tuned", lead(Tuned), least),
        table(times, "allfuse's untuned time over its tuned time", over(Allfuse, Tuned), most),
        table(times, "A form's time over allfuse's own fused call", over_fused, most),
        table(times, baseline_title, over(Baseline, Allfuse), least),
        table(times, sm80_title, over(Sm80, Sm90), most),
        table(times, host_title, over(Host, HostTuned), most),
        host::rivals_table(times),
        host::wires_table(times),
        host::link_table(times),
        block::table(times),
        collectives::table(times),
        forms::table(times),
        late::tables(times),
        format!("All ranks shared one GPU ({gpu}), so these figures do not predict NVLink's.\n"),
    ]
    .concat()
}

/// The geometric mean of `ratio` for each pattern and setting, at decode sizes and over the whole
/// grid. `last_entries` makes the rest of a row.
fn table(
    times: &Times,
    title: &str,
    ratio: impl Fn(Cell) -> Option<f64>,
    last_entries: impl Fn(&[Cell], &Ratios) -> Vec<Entry>,
) -> String {
    let sizes = [("decode", true), ("whole grid", false)];
    let groups = iproduct!(Pattern::value_variants(), sizes, Setting::REPEATED);
    let rows = groups.filter_map(|(&pattern, (size, only_decode), (setting, setting_title))| {
        let mut cells = times.cells_of(pattern, setting);
        cells.retain(|cell| cell.is_decode() || !only_decode);
        let ratios = Ratios::of(&cells, &ratio);
        let count = match ratios.values().len() {
            0 => return None,
            // The row for the whole grid would repeat the one for decode sizes.
            _ if !only_decode && cells.iter().all(Cell::is_decode) => return None,
            count if count == cells.len() => count.to_string(),
            count => format!("{count} of {}", cells.len()),
        };
        let name = format!("{pattern}, {size}, {setting_title}");
        let first_entries = vec![("Calls", name), ("Cells", count), ratios.mean()];
        Some([first_entries, last_entries(&cells, &ratios)].concat())
    });
    markdown::table(title, rows)
}
