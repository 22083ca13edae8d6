//! NCCL's time over ours, as an SVG: a row for each program and number of ranks, a column for each size.

use allfuse_peer::svg::{MARGIN, WIDTH, bar, open, text};
use itertools::Itertools;

use crate::Row;

const LEFT: f64 = 140.0;
const TOP: f64 = 92.0;
const ROW_HEIGHT: f64 = 19.0;
/// The least ratio of each colour. A cell under the first is left blank, and its number is bold.
const SHADES: [f64; 3] = [0.95, 2.0, 3.0];

pub fn svg(rows: &[Row]) -> String {
    let sizes = rows.iter().map(|row| row.bytes.ilog2()).sorted().dedup().collect_vec();
    let programs =
        rows.chunk_by(|a, b| (&a.program, a.ranks) == (&b.program, b.ranks)).collect_vec();
    let pitch = (WIDTH - MARGIN - LEFT) / sizes.len() as f64;
    let left = |log: u32| LEFT + pitch * sizes.partition_point(|&size| size < log) as f64;
    let mut svg = open(
        TOP + ROW_HEIGHT * programs.len() as f64 + MARGIN,
        "NCCL's time over allfuse's, by nccl-tests in a graph",
        "The worse of in place and out of place. Darker cells are from 2× and 3×, and blank ones under 0.95×.",
    );
    for &log in sizes.iter().step_by(2) {
        let size = format!("{} {}", 1 << (log % 10), ["B", "K", "M", "G"][log as usize / 10]);
        svg += &text(left(log) + pitch / 2.0, TOP - 8.0, "middle", "", &size);
    }
    for (index, cells) in programs.into_iter().enumerate() {
        let (top, name) =
            (TOP + ROW_HEIGHT * index as f64, format!("{}, {}", cells[0].program, cells[0].ranks));
        svg += &text(LEFT - 8.0, top + 14.0, "end", "", &name);
        for cell in cells.chunk_by(|a, b| a.bytes == b.bytes) {
            let ratio = cell.iter().map(|row| row.nccl / row.allfuse).fold(f64::INFINITY, f64::min);
            let (left, shade) =
                (left(cell[0].bytes.ilog2()), SHADES.iter().rposition(|&least| ratio >= least));
            svg.extend(shade.map(|shade| bar(left, top, pitch - 1.0, ROW_HEIGHT - 1.0, shade)));
            let class = shade.map_or("strong", |shade| ["on-light", "on-dark", "on-dark"][shade]);
            svg += &text(left + pitch / 2.0, top + 14.0, "middle", class, &format!("{ratio:.1}"));
        }
    }
    svg + "</svg>\n"
}

#[test]
fn a_cell_shows_the_worse_placement() {
    let row = |bytes, in_place, nccl| Row {
        program: "reduce".into(),
        ranks: 2,
        bytes,
        in_place,
        nccl,
        allfuse: 2.0,
    };
    let svg = svg(&[row(8, false, 7.0), row(8, true, 5.0), row(2048, false, 1.0)]);
    for part in ["\"on-dark\">2.5<", "\"strong\">0.5<", ">reduce, 2<", ">8 B<"] {
        assert!(svg.contains(part), "{part} not in {svg}");
    }
}
