//! The grid, and each side's best time in its cells.

use std::collections::HashMap;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::Deserialize;

/// Where a fused call is held against the memory floor.
pub const PREFILL_TOKENS: usize = 2048;
/// Where its time per token is held against that.
pub const LONG_TOKENS: usize = 20_480;

/// The cells to compare. The defaults are the whole grid.
#[derive(clap::Args)]
pub struct Grid {
    /// Rank counts
    #[arg(long, value_delimiter = ',', default_value = "2,4,8")]
    #[arg(value_parser = PossibleValuesParser::new(["2", "4", "8"]).try_map(|n| n.parse::<usize>()))]
    pub ranks: Vec<usize>,
    /// Hidden sizes
    #[arg(long, value_delimiter = ',', default_value = "4096,7168,8192")]
    pub hidden: Vec<usize>,
    /// Token counts
    #[arg(long, value_delimiter = ',', default_value = "1,4,16,64,256,2048")]
    tokens: Vec<usize>,
    /// Short for --tokens 1,4,16
    #[arg(long, conflicts_with = "tokens")]
    decode: bool,
    /// Patterns, as `allfuse bench` names them
    #[arg(long, value_delimiter = ',', default_value = "fused,plain")]
    #[arg(value_parser = ["fused", "plain", "fp8-static", "fp8-token", "fp8-group", "fp8-group-packed", "moe-finalize"])]
    pub pattern: Vec<String>,
}

impl Grid {
    pub fn tokens(&self) -> &[usize] {
        if self.decode { &[1, 4, 16] } else { &self.tokens }
    }

    pub fn has(&self, pattern: &str) -> bool {
        self.pattern.iter().any(|own| own == pattern)
    }

    pub fn has_prefill(&self) -> bool {
        self.has("fused") && self.tokens().contains(&PREFILL_TOKENS)
    }

    pub fn widest(&self) -> usize {
        self.hidden.iter().copied().fold(0, usize::max)
    }

    pub fn cells(&self) -> impl Iterator<Item = Cell> {
        self.ranks.iter().flat_map(move |&ranks| {
            self.hidden.iter().flat_map(move |&hidden| {
                self.tokens().iter().map(move |&tokens| Cell { ranks, hidden, tokens })
            })
        })
    }
}

/// FlashInfer's pattern that one of ours is timed against. Its scales for groups are always packed.
pub fn their_pattern(ours: &str) -> &str {
    if ours == "fp8-group" { "fp8-group-packed" } else { ours }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Cell {
    pub ranks: usize,
    pub hidden: usize,
    pub tokens: usize,
}

/// A set of variants, of which the fastest counts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Entrant {
    /// Every variant, those without PDL too.
    FlashInfer,
    FlashInferWithoutPdl,
    /// vLLM's kernels, which FlashInfer ships. They need registered inputs.
    Vllm,
    /// The automatic plan with PDL, at either release point.
    Allfuse,
    AllfuseWithoutPdl,
    /// The same with the plan that needs no tuning.
    Untuned,
    Registered,
    RegisteredWithoutPdl,
    /// A kernel that only reads two tensors and writes two.
    MemoryFloor,
    /// A kernel that only exchanges a flag.
    FlagFloor,
}

/// A row of either side's CSV.
#[derive(Deserialize)]
struct Row {
    pattern: String,
    ranks: usize,
    hidden: usize,
    tokens: usize,
    pdl: String,
    us: f64,
    #[serde(default)]
    kernel: String,
    #[serde(default)]
    status: String,
    #[serde(default)]
    auto: bool,
    #[serde(default)]
    untuned: bool,
    #[serde(default)]
    registered: bool,
    device: Option<String>,
    workspace_bytes: Option<usize>,
}

#[derive(Default)]
pub struct Times {
    best: HashMap<(String, Cell, Entrant), f64>,
    /// What a rank held while it ran a cell on ordinary inputs.
    pub workspace_bytes: HashMap<Cell, usize>,
    device: Option<String>,
}

impl Times {
    /// The best time in microseconds.
    pub fn get(&self, pattern: &str, cell: Cell, entrant: Entrant) -> Option<f64> {
        self.best.get(&(pattern.to_owned(), cell, entrant)).copied()
    }

    pub fn add_allfuse(&mut self, csv: &str) -> Result<()> {
        self.add(csv, |row| match (row.auto, row.registered, row.pdl != "off") {
            (true, false, true) if row.untuned => &[Entrant::Allfuse, Entrant::Untuned],
            (true, false, true) => &[Entrant::Allfuse],
            (true, false, false) => &[Entrant::AllfuseWithoutPdl],
            (true, true, true) => &[Entrant::Registered],
            (true, true, false) => &[Entrant::RegisteredWithoutPdl],
            (false, false, true) if row.untuned => &[Entrant::Untuned],
            (false, ..) => &[],
        })
    }

    pub fn add_floors(&mut self, csv: &str) -> Result<()> {
        self.add(csv, |row| match row.kernel.as_str() {
            _ if row.status != "ok" => &[],
            "memory" => &[Entrant::MemoryFloor],
            "ping" => &[Entrant::FlagFloor],
            _ => &[],
        })
    }

    pub fn device(&self) -> &str {
        self.device.as_deref().unwrap_or("an unnamed GPU")
    }

    pub fn add_peer(&mut self, csv: &str) -> Result<()> {
        self.add(csv, |row| match row.pdl.as_str() {
            _ if row.status != "ok" => &[],
            _ if row.kernel.starts_with("vllm") => &[Entrant::Vllm],
            "off" => &[Entrant::FlashInfer, Entrant::FlashInferWithoutPdl],
            _ => &[Entrant::FlashInfer],
        })
    }

    fn add(&mut self, csv: &str, entrants: fn(&Row) -> &'static [Entrant]) -> Result<()> {
        for row in csv::Reader::from_reader(csv.as_bytes()).deserialize() {
            let row: Row = row?;
            let cell = Cell { ranks: row.ranks, hidden: row.hidden, tokens: row.tokens };
            for &entrant in entrants(&row) {
                let best = self.best.entry((row.pattern.clone(), cell, entrant)).or_insert(row.us);
                *best = best.min(row.us);
            }
            self.workspace_bytes
                .extend(row.workspace_bytes.filter(|_| !row.registered).map(|bytes| (cell, bytes)));
            self.device = row.device.or(self.device.take());
        }
        Ok(())
    }
}
