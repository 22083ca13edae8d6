//! Times a call's plans on all ranks at once.
//!
//! Every result rests on exchanged numbers, the clock too, so all ranks decide alike. Those
//! exchanges also keep each rank's allocating, loading and freeing apart from the others' kernels,
//! which would otherwise wait for one another on a shared GPU.

use std::time::{Duration, Instant};

use super::cells::Cell;
use super::options::Cache;
use super::search::{self, Measure, REPLAYS};
use super::tensors::Tensors;
use crate::harness::{Flush, Gate, MOST_COPIED_CALLS, can_time, replay_ungated};
use crate::plan::{Table, Timed};
use crate::setup::Group;
use crate::{Backend, Call, Communicator, Error, Graph, Plan, Result, Stream, TuneOptions};

/// A graph has about this many bytes of calls, within these bounds.
const GRAPH_BYTES: usize = 64 << 20;
const GRAPH_CALLS: (usize, usize) = (4, 32);
/// Fewer with flushes, each of which takes as long as ten short calls.
const COLD_GRAPH_CALLS: (usize, usize) = (4, 16);
const EMULATED_GRAPH_CALLS: usize = 2;

/// Times as many of the cells' candidates as fit in the budget, which counts from `start`.
pub(crate) fn measure(
    communicator: &Communicator,
    stream: &Stream,
    group: &mut Group,
    cells: &[Cell],
    options: &TuneOptions,
    start: Instant,
) -> Result<Table> {
    let device = communicator.device();
    let places = group.identities(&*device.0.sharing())?;
    let set_up = || {
        let flush = || Flush::among(device, &places[group.rank()], &places);
        let flush = (options.cache == Cache::Cold).then(flush).transpose()?;
        let tensors = Tensors::new(stream, cells, flush.as_ref().map_or(0, Flush::bytes))?;
        Ok((Gate::new(device)?, flush, tensors))
    };
    let parts = set_up();
    let table = group.confirm("allocating tensors to tune on", parts).and_then(|parts| {
        let ((gate, flush, tensors), elapsed) = (parts, Duration::ZERO);
        Timer { communicator, stream, group, gate, flush, tensors, start, elapsed }
            .fill_table(cells, options.budget)
    });
    if let Ok(_) | Err(Error::Setup { .. }) = table {
        group.confirm("freeing the tensors that it tuned on", Ok(()))?;
    }
    table
}

struct Timer<'a, 'b> {
    communicator: &'a Communicator,
    stream: &'a Stream,
    group: &'a mut Group<'b>,
    gate: Gate,
    /// Comes before each call, for a cold cache.
    flush: Option<Flush>,
    tensors: Tensors,
    start: Instant,
    /// The most that any rank's clock had advanced at the last exchange.
    elapsed: Duration,
}

impl Timer<'_, '_> {
    fn fill_table(&mut self, cells: &[Cell], budget: Duration) -> Result<Table> {
        let mut table = Table::new();
        for (done, cell) in cells.iter().enumerate() {
            let Some(left) = budget.checked_sub(self.elapsed) else {
                tracing::warn!(untuned = cells.len() - done, "the budget for tuning ran out");
                break;
            };
            table.insert(cell.bucket, self.rank_plans(cell, left / (cells.len() - done) as u32)?);
        }
        Ok(table)
    }

    fn rank_plans(&mut self, cell: &Cell, budget: Duration) -> Result<Vec<Timed>> {
        let calls = self.tensors.calls(self.communicator, cell);
        let (mut plans, length) =
            (self.communicator.candidates(&calls[0])?, self.graph_length(cell));
        let bytes = cell.shape.tokens * cell.shape.row_bytes();
        plans.retain(|&plan| can_time(self.communicator, plan, bytes));
        let flushes_ns = if self.flush.is_some() { self.time_flushes(length)? } else { 0 };
        let mut timer = CellTimer { timer: self, calls, length, flushes_ns };
        let ranking = search::rank(&mut timer, plans, budget)?;
        Ok(ranking.into_iter().map(|(plan, ns)| Timed::new(plan, ns)).collect())
    }

    fn graph_length(&self, Cell { shape, .. }: &Cell) -> usize {
        let (fewest, most) = if self.flush.is_some() { COLD_GRAPH_CALLS } else { GRAPH_CALLS };
        match self.communicator.device().backend() {
            Backend::Cpu => EMULATED_GRAPH_CALLS,
            _ => (GRAPH_BYTES / (shape.tokens * shape.row_bytes())).clamp(fewest, most),
        }
    }

    /// The quickest replay, since too much taken off would exaggerate the plans' differences.
    fn time_flushes(&mut self, length: usize) -> Result<u64> {
        let graph = self.capture(length, |_| Ok(()))?;
        Ok(self.time(&graph, Self::replay)?.into_iter().fold(u64::MAX, u64::min))
    }

    fn capture(&mut self, length: usize, launch: impl Fn(usize) -> Result<()>) -> Result<Graph> {
        let step = |index| {
            if let Some(flush) = &self.flush {
                // SAFETY: that many bytes lie there, and dropping them waits for the stream.
                unsafe { flush.launch(self.tensors.last(flush.bytes()), self.stream.raw()) }?;
            }
            launch(index)
        };
        let graph = self.stream.capture(|| (0..length).try_for_each(step));
        self.group.confirm("capturing calls to time", graph)
    }

    /// The slowest rank's nanoseconds in each replay.
    fn time(&mut self, graph: &Graph, replay: Replay<Self>) -> Result<[u64; REPLAYS]> {
        let mine = replay(self, graph).map(|times| (times, self.start.elapsed()));
        let all = self.group.exchange("timing calls", mine)?;
        self.elapsed = all.iter().map(|&(_, now)| now).fold(self.elapsed, Duration::max);
        Ok(std::array::from_fn(|at| all.iter().map(|(times, _)| times[at]).fold(0, u64::max)))
    }

    /// The gate keeps the host's pace out of the times. The first replay is not timed: it warms up,
    /// and waits for the rank that opens its gate last.
    fn replay(&self, graph: &Graph) -> Result<[u64; REPLAYS]> {
        self.gate.hold(self.stream)?;
        // SAFETY: the graph uses only the tensors, and dropping them waits for the stream.
        let queue = |_| unsafe { graph.launch(self.stream) }.and_then(|()| self.stream.record());
        let ends: Result<Vec<_>> = (0..=REPLAYS).map(queue).collect();
        self.gate.open();
        self.stream.synchronize()?;
        self.communicator.status()?;
        let (ends, mut times) = (ends?, [0; REPLAYS]);
        for (time, pair) in times.iter_mut().zip(ends.windows(2)) {
            *time = pair[1].since(&pair[0])?.as_nanos() as u64;
        }
        Ok(times)
    }

    fn replay_copies(&self, graph: &Graph) -> Result<[u64; REPLAYS]> {
        let mut times = [0; REPLAYS];
        for time in &mut times {
            // SAFETY: the graph uses only the tensors, and dropping them waits for the stream.
            *time = unsafe { replay_ungated(self.stream, graph) }?.as_nanos() as u64;
            self.communicator.status()?;
        }
        Ok(times)
    }
}

/// A way to get this rank's nanoseconds in each replay of a graph.
type Replay<T> = fn(&T, &Graph) -> Result<[u64; REPLAYS]>;

struct CellTimer<'t, 'a, 'b> {
    timer: &'t mut Timer<'a, 'b>,
    /// A graph alternates between them.
    calls: [Call; 2],
    length: usize,
    /// What a graph takes without its calls.
    flushes_ns: u64,
}

impl CellTimer<'_, '_, '_> {
    fn length_for(&self, plan: Plan) -> usize {
        if plan.uses_copy_engines() { MOST_COPIED_CALLS } else { self.length }
    }
}

impl Measure for CellTimer<'_, '_, '_> {
    type Plan = Plan;
    type Graph = (Plan, Graph);

    fn same_path(a: Plan, b: Plan) -> bool {
        a.variant.path() == b.variant.path()
    }

    fn capture(&mut self, plan: Plan) -> Result<Self::Graph> {
        let Timer { communicator, stream, .. } = *self.timer;
        let calls = self.calls.map(|call| call.plan(plan));
        // SAFETY: the tensors cover the calls, and dropping them waits for the stream.
        let launch = |index: usize| unsafe { communicator.launch(&calls[index % 2], stream.raw()) };
        Ok((plan, self.timer.capture(self.length_for(plan), launch)?))
    }

    fn time(&mut self, (plan, graph): &Self::Graph) -> Result<[u64; REPLAYS]> {
        let (length, flush_ns) =
            (self.length_for(*plan) as u64, self.flushes_ns / self.length as u64);
        let added = |ns: u64| (ns / length).saturating_sub(flush_ns).max(1);
        let replay = if plan.uses_copy_engines() { Timer::replay_copies } else { Timer::replay };
        Ok(self.timer.time(graph, replay)?.map(added))
    }

    fn elapsed(&self) -> Duration {
        self.timer.elapsed
    }
}
