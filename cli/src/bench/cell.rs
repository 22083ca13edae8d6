//! The cells of the grid: which collective takes which of the patterns.

use std::fmt::{self, Display};

use allfuse::fixture::{Flow, Operand, Part, Stages};
use allfuse::{Collective, DType, Shape};
use allfuse_reference::collectives::share;
use allfuse_reference::messages::Exchange;
use anyhow::{Result, ensure};
use clap::error::ErrorKind;
use fastrand::Rng;
use itertools::iproduct;

use super::flags::Args;
use super::timing::Method;
use crate::task::{Kind, Name, Pattern, Task};

#[derive(Clone, Copy)]
pub struct Cell {
    pub ranks: usize,
    pub kind: Kind,
    /// The shape of the gathered or unscattered tensor.
    pub shape: Shape,
    pub pattern: Pattern,
    /// The elements by which the input and the output miss an aligned address.
    pub offset: usize,
    /// Whether every plan is timed, and not only the planner's.
    pub has_all_plans: bool,
    /// The number of calls in a graph on a GPU. They share the fixed cost of its replay.
    pub calls: usize,
}

impl Cell {
    /// Whether the call works on rows of whole packs, which `Config::max_hidden` bounds.
    pub fn has_rows(self) -> bool {
        self.kind.is_all_reduce() || self.pattern != Pattern::Plain
    }

    /// Whether each rank has only its share of the columns.
    pub fn is_split(self) -> bool {
        matches!(self.kind.flow(), Flow::Gathered | Flow::Summarized)
            || self.kind.collective.exchange() == Some(Exchange::Gather)
    }

    /// Whether the tensor is cut into shares with no regard to its rows, as NCCL cuts it.
    pub fn has_flat_shares(self) -> bool {
        let exchange = self.kind.collective.exchange();
        let has_shares = self.kind.flow() == Flow::Scattered
            || matches!(exchange, Some(Exchange::AllToAll | Exchange::Scatter));
        self.pattern == Pattern::Plain && has_shares && !self.kind.scatters_columns()
    }

    /// Bus bandwidth over algorithm bandwidth, as in nccl-tests.
    pub fn bus_factor(self) -> f64 {
        let from_peers = (self.ranks - 1) as f64 / self.ranks as f64;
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

/// The flags that time this cell alone.
impl Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ranks, kind, pattern, shape: Shape { tokens, hidden, .. }, offset, .. } = *self;
        write!(f, "--ranks {ranks} --collective {kind} --pattern {pattern}")?;
        write!(f, " --hidden {hidden} --tokens {tokens}")?;
        if offset > 0 { write!(f, " --offset {offset}") } else { Ok(()) }
    }
}

impl Args {
    pub(super) fn grid(&self, world_sizes: &[usize]) -> Result<Vec<Cell>> {
        let (offset, has_all_plans) = (self.offset.unwrap_or(0), self.all_plans);
        let cell = |(&ranks, shape, (kind, pattern)): (_, Shape, _)| {
            let calls = Method::calls_for(shape.tokens);
            self.checked(Cell { ranks, kind, shape, pattern, offset, has_all_plans, calls })
        };
        iproduct!(world_sizes, self.shapes(), self.calls()?).map(cell).collect()
    }

    /// Pairs the collectives with the patterns, and refuses one that is in no pair.
    pub(super) fn calls(&self) -> Result<Vec<(Kind, Pattern)>> {
        let mut calls = Vec::new();
        for &collective in &self.collective {
            let kind = self.options.kind(collective);
            ensure!(self.suits_type(kind), "{collective} takes no --dtype {}", self.dtype);
            collective.check_strategies(&self.strategy)?;
            let own = self.calls_of(collective);
            let at_offset = if self.offset.is_some() { " at an --offset" } else { "" };
            ensure!(
                !own.is_empty(),
                "--collective {kind} is timed with none of --pattern{at_offset}"
            );
            calls.extend(own);
        }
        let is_default = |pattern: &Pattern| matches!(pattern, Pattern::Fused | Pattern::Plain);
        for pattern in self.pattern.iter().filter(|pattern| !is_default(pattern)) {
            let is_timed = calls.iter().any(|(_, timed)| timed == pattern);
            let collective =
                if *pattern == Pattern::NormGate { "split-norm" } else { "all-reduce" };
            ensure!(
                is_timed,
                "--pattern {pattern} is timed only with {collective} and --op sum, in f16, bf16 or f32, and with no --offset"
            );
        }
        Ok(calls)
    }

    fn suits_type(&self, kind: Kind) -> bool {
        DType::ALL.contains(&self.dtype) || kind.takes_any_type()
    }

    /// A collective with each of `--pattern` that it can be timed with.
    pub(super) fn calls_of(&self, collective: Name) -> Vec<(Kind, Pattern)> {
        let kind = self.options.kind(collective);
        // A norm needs aligned rows, and would be a launch of its own in a group.
        let takes_norm =
            DType::ALL.contains(&self.dtype) && self.group.size.is_none() && self.offset.is_none();
        let is_timed = |&pattern: &Pattern| {
            let may_have_norm = takes_norm || pattern == Pattern::Plain;
            self.suits_type(kind) && may_have_norm && is_timed_with(kind, pattern)
        };
        self.pattern.iter().copied().filter(is_timed).map(|pattern| (kind, pattern)).collect()
    }

    /// Makes an all-reduce flat where it must be, and refuses a cell that cannot be timed.
    pub(super) fn checked(&self, mut cell: Cell) -> Result<Cell> {
        self.check_size(cell.shape)?;
        let (hidden, most) = (cell.shape.hidden, Shape::MAX_HIDDEN);
        if cell.pattern == Pattern::Plain {
            cell.kind = cell.kind.flat_if_needed(self.dtype, hidden);
        }
        if cell.offset > 0 && cell.kind.is_all_reduce() {
            cell.kind.collective = Collective::FlatAllReduce.into();
        }
        if cell.has_rows() && hidden > most {
            let message = format!("--hidden has {hidden}, but a norm takes at most {most}\n");
            clap::Error::raw(ErrorKind::ValueValidation, message).exit();
        }
        let (source, collective) = (self.source, cell.kind.collective);
        self.demands.check_wire(&[collective])?;
        self.bands.check(&[collective], &self.strategy)?;
        self.group.check(&[collective], &self.strategy)?;
        ensure!(!self.tune || collective.exchange().is_none(), "{collective} takes no --tune");
        self.demands.check_registered(source.registered)?;
        if !cell.kind.is_all_reduce() {
            ensure!(!source.producer, "--producer is for all-reduce, not {collective}");
            ensure!(!source.registered, "--registered is for all-reduce, not {collective}");
        }
        Ok(cell)
    }

    /// The first `rows` of a cell on random values, and the tokens that its whole call has.
    pub(super) fn task(&self, cell: Cell, rows: usize, seed: u64) -> Result<(Task, usize)> {
        let Cell { ranks, kind, pattern, shape: Shape { tokens, hidden, .. }, .. } = cell;
        let is_split = cell.is_split();
        ensure!(
            hidden % ranks == 0 || !is_split || kind.picks_column(),
            "{} gives each rank as many columns, but {ranks} ranks do not divide --hidden {hidden}",
            kind.collective
        );
        // In flat shares each element is a token.
        let (tokens_per_row, columns) =
            if cell.has_flat_shares() { (hidden, 1) } else { (1, hidden) };
        let unit = if kind.moves_bytes() { self.dtype.bytes() } else { 1 };
        let width =
            |rank| unit * if is_split { share(columns, ranks, rank).len() } else { columns };
        let (widths, rng) = ((0..ranks).map(width).collect(), &mut Rng::with_seed(seed));
        let mut task = Task::random_of(kind, self.dtype, rows * tokens_per_row, widths, rng);
        if kind.moves_bytes() {
            // The task's own bytes are full of sentinels, which real tensors seldom hold and which take longer.
            task.inputs.iter_mut().for_each(|input| rng.fill(input));
        }
        (task.has_int8_wire, task.bands) = (self.demands.has_int8_wire(), self.bands.count);
        task.offset = cell.offset * self.dtype.bytes();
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
        Pattern::NormGate => kind.takes(Stages::NORM | Stages::NORM_GATE),
        _ => has_norm && kind.is_all_reduce(),
    }
}
