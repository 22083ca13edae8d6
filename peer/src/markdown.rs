//! Markdown tables that also line up on a terminal, and the formats of their entries.

use itertools::chain;

const MISSING: &str = "missing";

/// One entry of a table: its column's heading, and its text.
pub type Entry = (&'static str, String);

/// A titled table, or nothing if there are no rows. All rows must have the same headings.
pub fn table(title: &str, rows: impl IntoIterator<Item = Vec<Entry>>) -> String {
    let rows = Vec::from_iter(rows);
    let Some(first) = rows.first() else { return String::new() };
    let mut lines = vec![String::new(); rows.len() + 2];
    for (column, &(heading, _)) in first.iter().enumerate() {
        let texts = rows.iter().map(|row| row[column].1.as_str());
        let widths = texts.clone().chain([heading]).map(|text| text.chars().count());
        let width = widths.fold(0, usize::max);
        let rule = format!("{:->width$}", ":");
        for (line, text) in lines.iter_mut().zip(chain([heading, &rule], texts)) {
            *line += &format!("| {text:>width$} ");
        }
    }
    format!("### {title}\n\n{}|\n\n", lines.join("|\n"))
}

/// `text`, or an empty entry in a row where the column does not apply.
pub fn blank_unless(applies: bool, text: String) -> String {
    if applies { text } else { String::new() }
}

pub fn ratio(value: Option<f64>) -> String {
    value.map_or(MISSING.into(), |value| format!("{value:.2}"))
}

/// A time in microseconds, with three significant digits or more.
pub fn micros(value: Option<f64>) -> String {
    let decimals = |us| usize::from(us < 100.0) + usize::from(us < 10.0);
    value.map_or(MISSING.into(), |us| format!("{us:.0$}", decimals(us)))
}

/// Says whether a target is met. `None` means that a time needed to decide is missing.
pub fn verdict(is_met: Option<bool>) -> String {
    is_met.map_or("times missing", |is_met| if is_met { "met" } else { "**missed**" }).into()
}
