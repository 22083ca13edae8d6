//! Markdown tables that also line up on a terminal.

use std::fmt::{self, Display, Formatter};

/// The headings, then the rows.
pub struct Table(Vec<Vec<String>>);

impl Table {
    pub fn new(headings: impl IntoIterator<Item = String>) -> Self {
        Self(vec![headings.into_iter().collect()])
    }

    pub fn add(&mut self, row: impl IntoIterator<Item = String>) {
        self.0.push(row.into_iter().collect());
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let width =
            |at: usize| self.0.iter().map(|row| row[at].chars().count()).fold(0, usize::max);
        let rule = (0..self.0[0].len()).map(|at| format!("{:->1$}", ":", width(at))).collect();
        for row in [&self.0[0], &rule].into_iter().chain(&self.0[1..]) {
            for (at, text) in row.iter().enumerate() {
                write!(f, "| {text:>0$} ", width(at))?;
            }
            writeln!(f, "|")?;
        }
        Ok(())
    }
}

pub fn number(value: Option<f64>, decimals: usize) -> String {
    value.map_or("missing".into(), |value| format!("{value:.decimals$}"))
}
