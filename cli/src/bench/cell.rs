//! The cells of the grid: which collective takes which of the patterns.

use allfuse::fixture::{Flow, Operand, Part, Stages};
use allfuse::{DType, Shape};
use allfuse_reference::collectives::share;
use allfuse_reference::messages::Exchange;
use anyhow::{Result, ensure};
use clap::error::ErrorKind;
use fastrand::Rng;
use itertools::iproduct;

use super::flags::Args;
use crate::task::{Kind, Pattern, Task};

#[derive(Clone, Copy)]
pub struct Cell {
    pub kind: Kind,
    /// The shape of the gathered or unscattered tensor.
    pub shape: Shape,
    pub pattern: Pattern,
}

impl Cell {
    /// Whether the call works on rows of whole packs, which `Config::max_hidden` bounds.
    pub fn has_rows(self) -> bool {
        self.kind.is_all_reduce() || self.pattern != Pattern::Plain
    }

    /// Bus bandwidth over algorithm bandwidth, as in nccl-tests.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let from_peers = (ranks - 1) as f64 / ranks as f64;
        match (self.kind.flow(), self.kind.part(Operand::Output)) {
            _ if self.kind.collective.exchange() == Some(Exchange::SendReceive) => 1.0,
            _ if self.kind.collective.exchange().is_some() => from_peers,
            _ if self.kind.root.is_some() => 1.0,
            // The data is scattered, and the sums are gathered again.
            (Flow::Whole | Flow::Scattered, Part::Whole) => 2.0 * from_peers,
            _ => from_peers,
        }
    }
}

impl Args {
    /// Lists the cells, and refuses a flag that none would follow.
    pub(super) fn cells(&self) -> Result<Vec<Cell>> {
        self.options.check(&self.collective)?;
        let mut calls = Vec::new();
        for &collective in &self.collective {
            let (kind, before) = (self.options.kind(collective), calls.len());
            let pairs = self.pattern.iter().map(|&pattern| (kind, pattern));
            let is_usual = DType::ALL.contains(&self.dtype);
            ensure!(
                is_usual || kind.takes_any_type(),
                "{collective} takes no --dtype {}",
                self.dtype
            );
            collective.check_strategies(&self.strategy)?;
            // A call with a norm would be a launch of its own.
            let takes_norm = is_usual && self.group.size.is_none();
            let pairs = pairs.filter(|&(_, pattern)| takes_norm || pattern == Pattern::Plain);
            calls.extend(pairs.filter(|&(kind, pattern)| is_timed_with(kind, pattern)));
            ensure!(calls.len() > before, "--collective {kind} is timed with none of --pattern");
        }
        let is_default = |pattern: &Pattern| matches!(pattern, Pattern::Fused | Pattern::Plain);
        for pattern in self.pattern.iter().filter(|pattern| !is_default(pattern)) {
            let is_timed = calls.iter().any(|(_, timed)| timed == pattern);
            ensure!(
                is_timed,
                "--pattern {pattern} is timed only with all-reduce and --op sum, in f16, bf16 or f32"
            );
        }
        let cell = |(shape, (kind, pattern))| self.checked(Cell { kind, shape, pattern });
        iproduct!(self.shapes()?, calls).map(cell).collect()
    }

    /// Makes an all-reduce flat where it must be, and refuses a cell that cannot be timed.
    fn checked(&self, mut cell: Cell) -> Result<Cell> {
        let (hidden, most) = (cell.shape.hidden, Shape::MAX_HIDDEN);
        if cell.pattern == Pattern::Plain {
            cell.kind = cell.kind.flat_if_needed(self.dtype, hidden);
        }
        if cell.has_rows() && hidden > most {
            let message = format!("--hidden has {hidden}, but a norm takes at most {most}\n");
            clap::Error::raw(ErrorKind::ValueValidation, message).exit();
        }
        let (source, collective) = (self.source, cell.kind.collective);
        self.demands.check_wire(&[collective])?;
        self.bands.check(&[collective], &self.strategy)?;
        self.group.check(&[collective], &self.strategy)?;
        self.demands.check_registered(source.registered)?;
        if !cell.kind.is_all_reduce() {
            ensure!(!source.producer, "--producer is for all-reduce, not {collective}");
            ensure!(!source.registered, "--registered is for all-reduce, not {collective}");
        }
        Ok(cell)
    }

    /// The first `rows` of a cell on random values, and the tokens that its whole call has.
    pub(super) fn task(
        &self,
        cell: Cell,
        ranks: usize,
        rows: usize,
        seed: u64,
    ) -> Result<(Task, usize)> {
        let Cell { kind, pattern, shape: Shape { tokens, hidden, .. } } = cell;
        let exchange = kind.collective.exchange();
        let is_split = matches!(kind.flow(), Flow::Gathered | Flow::Summarized)
            || exchange == Some(Exchange::Gather);
        ensure!(
            hidden % ranks == 0 || !is_split || kind.picks_column(),
            "{} gives each rank as many columns, but {ranks} ranks do not divide --hidden {hidden}",
            kind.collective
        );
        // Without a norm, shares are split flat, as in NCCL, so each element is a token.
        let has_shares = kind.flow() == Flow::Scattered
            || matches!(exchange, Some(Exchange::AllToAll | Exchange::Scatter));
        let is_flat = pattern == Pattern::Plain && has_shares;
        let (tokens_per_row, columns) = if is_flat { (hidden, 1) } else { (1, hidden) };
        let unit = if kind.moves_bytes() { self.dtype.bytes() } else { 1 };
        let width =
            |rank| unit * if is_split { share(columns, ranks, rank).len() } else { columns };
        let (widths, rng) = ((0..ranks).map(width).collect(), &mut Rng::with_seed(seed));
        let mut task = Task::random_of(kind, self.dtype, rows * tokens_per_row, widths, rng);
        (task.has_int8_wire, task.bands) = (self.demands.has_int8_wire(), self.bands.count);
        if pattern != Pattern::Plain {
            task.add_norm(rng);
            task.follow(pattern, self.numbers(), &mut Rng::with_seed(!seed));
        }
        Ok((task, tokens * tokens_per_row))
    }
}

fn is_timed_with(kind: Kind, pattern: Pattern) -> bool {
    let has_norm = kind.takes(Stages::NORM) && kind.allows_stages();
    match pattern {
        Pattern::Plain => kind.takes(Stages::NONE),
        Pattern::Fused => has_norm,
        _ => has_norm && kind.is_all_reduce(),
    }
}
