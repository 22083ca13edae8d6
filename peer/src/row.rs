//! The rows of times.csv: one for each variant that was tried.

use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::grid::{Cell, Pattern, Setting, Side};

/// The harness prints these columns, in this order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    setting: Setting,
    pattern: Pattern,
    ranks: usize,
    hidden: usize,
    tokens: usize,
    pub side: Side,
    /// If the side failed before any variant ran: `set-up`, or empty if only this cell failed.
    pub variant: String,
    pub pdl: String,
    pub us: f64,
    /// The slowest replay's microseconds minus the fastest replay's.
    spread: f64,
    pub status: String,
    pub gpu: String,
}

impl Row {
    /// Parses a line that the harness printed.
    pub fn parse(line: &str) -> Result<Self> {
        let fields = csv::StringRecord::from_iter(line.split(','));
        fields.deserialize(None).with_context(|| format!("the harness printed {line:?}"))
    }

    pub fn read_all(path: &Path) -> Result<Vec<Self>> {
        let rows = csv::Reader::from_path(path).and_then(|mut file| file.deserialize().collect());
        rows.with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn cell(&self) -> Cell {
        let Self { pattern, setting, ranks, hidden, tokens, .. } = *self;
        Cell { pattern, setting, ranks, hidden, tokens }
    }

    /// The harness's name for this case.
    pub fn case_key(&self) -> String {
        let Self { setting, pattern, ranks, hidden, tokens, side, variant, pdl, .. } = self;
        format!("{setting},{pattern},{ranks},{hidden},{tokens},{side},{variant},{pdl}")
    }

    /// The harness's name for this variant, in all settings and at all token counts.
    pub fn variant_key(&self) -> String {
        let Self { pattern, hidden, side, variant, pdl, .. } = self;
        format!("{pattern},{hidden},{side},{variant},{pdl}")
    }
}
