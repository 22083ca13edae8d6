//! The best peer's time over ours in a layer, as an SVG: a panel for each rank count, a bar a cell.

use itertools::Itertools;

use crate::grid::{Cell, Pattern, Setting, Side};
use crate::ratios::geometric_mean;
use crate::times::Times;
use allfuse_peer::svg::{MARGIN, WIDTH, bar, line, open, text};

const HEIGHT: f64 = 398.0;
/// The edges of the area that the panels fill.
const LEFT: f64 = 52.0;
const TOP: f64 = 116.0;
const BOTTOM: f64 = 316.0;
const PANEL_GAP: f64 = 22.0;
/// The fraction of a token count's width that its bars fill.
const FILL: f64 = 0.78;

/// `None` unless the fused cells in a layer form a full grid, and each has a ratio.
pub fn svg(times: &Times) -> Option<String> {
    let cells = times.cells_of(Pattern::Fused, Setting::Layer);
    let axis = |size: fn(&Cell) -> usize| cells.iter().map(size).sorted().dedup().collect_vec();
    let (ranks, hidden) = (axis(|cell| cell.ranks), axis(|cell| cell.hidden));
    let tokens = axis(|cell| cell.tokens);
    if cells.is_empty() || cells.len() != ranks.len() * hidden.len() * tokens.len() {
        return None;
    }
    // The ratios are in the cells' order: by ranks, then hidden size, then tokens.
    let ratios = cells.iter().map(|&cell| times.lead(cell, Side::Allfuse));
    let ratios: Vec<_> = ratios.collect::<Option<_>>()?;
    let top_ratio = ((ratios.iter().copied().fold(1.0, f64::max) + 0.2) * 2.0).ceil() / 2.0;
    let y = |ratio: f64| BOTTOM - (BOTTOM - TOP) * ratio / top_ratio;
    let step = 0.5 * (top_ratio / 3.0).ceil();
    let ticks = (0..=(top_ratio / step) as u32).map(|tick| f64::from(tick) * step);

    let mut svg = heading(times, &ratios);
    for tick in ticks.clone() {
        svg += &text(LEFT - 8.0, y(tick) + 4.0, "end", "", &format!("{tick}×"));
    }
    let panel_pitch = (WIDTH - MARGIN - LEFT + PANEL_GAP) / ranks.len() as f64;
    let width = panel_pitch - PANEL_GAP;
    let pitch = width / tokens.len() as f64;
    let bar_width = pitch * FILL / hidden.len() as f64;
    for (panel, ratios) in ratios.chunks(hidden.len() * tokens.len()).enumerate() {
        let (left, name) = (LEFT + panel_pitch * panel as f64, format!("{} ranks", ranks[panel]));
        svg += &text(left + width / 2.0, TOP - 18.0, "middle", "strong", &name);
        svg.extend(ticks.clone().map(|tick| line(left, left + width, y(tick), "grid")));
        for (column, count) in tokens.iter().enumerate() {
            let middle = left + pitch * (column as f64 + 0.5);
            let group = ratios.iter().copied().skip(column).step_by(tokens.len());
            for (series, ratio) in group.clone().enumerate() {
                let x = middle - pitch * FILL / 2.0 + bar_width * series as f64;
                svg += &bar(x, y(ratio), bar_width - 1.0, BOTTOM - y(ratio), series);
            }
            let (highest, mean) = (group.clone().fold(0.0, f64::max), geometric_mean(group));
            svg += &text(middle, y(highest) - 6.0, "middle", "strong", &format!("{mean:.2}"));
            svg += &text(middle, BOTTOM + 16.0, "middle", "", &count.to_string());
        }
        svg += &text(left + width / 2.0, BOTTOM + 32.0, "middle", "", "tokens");
        svg += &line(left, left + width, y(1.0), "par");
    }
    Some(svg + &legend(times, &hidden) + "</svg>\n")
}

/// The opening tag, the background, the title and the subtitle.
fn heading(times: &Times, ratios: &[f64]) -> String {
    let (mean, count) = (geometric_mean(ratios.iter().copied()), ratios.len());
    let gpu = times.gpu();
    let title = format!("Speed-up over the best peer in a layer, all ranks on one GPU ({gpu})");
    let subtitle = format!(
        "All-reduce + residual + RMSNorm in bf16. The geometric mean of {count} shapes is \
         {mean:.2}×. These figures do not predict times over NVLink."
    );
    open(HEIGHT, &title, &subtitle)
}

fn legend(times: &Times, hidden_sizes: &[usize]) -> String {
    let (mut svg, mut x, y) = (String::new(), LEFT, HEIGHT - 20.0);
    for (series, hidden) in hidden_sizes.iter().enumerate() {
        svg += &bar(x, y - 10.0, 11.0, 11.0, series);
        svg += &text(x + 16.0, y, "start", "", &format!("hidden {hidden}"));
        x += 112.0;
    }
    svg += &line(x, x + 22.0, y - 4.0, "par");
    let peers = times.peers().map(Side::title).join(", ");
    svg += &text(x + 28.0, y, "start", "", &format!("the best of {peers}"));
    svg + &text(WIDTH - MARGIN, y, "end", "", "Labels: the mean of a group")
}
