//! `allfuse bench`: times calls over a grid of shapes, or over a sweep of random ones.

mod cell;
mod cliffs;
mod flags;
mod report;
mod sweep;
mod timing;
mod workload;

use std::time::Duration;

use allfuse::harness::can_time;
use allfuse::{Call, Config, Plan, Shape, Strategy, TuneOptions, Tuning};
use allfuse_reference::Format;
use anyhow::{Context, Result};
use itertools::Itertools;

use self::cell::Cell;
use self::cliffs::Times;
pub use self::flags::Args;
use self::flags::Pdl;
use self::report::{Report, Row, in_words};
use self::timing::{Method, Rig};
use self::workload::{Coverage, DISTINCT_ROWS, Workload};
use crate::job::Job;
use crate::task::{LEAST_HIDDEN, Name, Staged, dtype, format_of};
use crate::team::Team;
use crate::{mpi, tune};

/// No call on a GPU takes nearly this long, so a rank that waits longer has lost its peers.
const GPU_TIMEOUT: Duration = Duration::from_secs(10);
/// With `--all-plans`, a plan this many times slower than the best so far gets only its warm-ups.
const HOPELESS: f64 = 2.0;

impl Args {
    pub fn run(self) -> Result<()> {
        mpi::refuse("bench")?;
        self.check_numbers()?;
        self.options.check(&self.collective)?;
        let tuning = self.tuning.as_deref().map(tune::read).transpose()?;
        let world_sizes = &self.name_tuning(self.world_sizes(tuning.as_ref()))?;
        world_sizes.iter().try_for_each(|&ranks| self.options.check_root(ranks))?;
        let (cells, comparisons) = match self.sweep {
            Some(draws) => self.draw(draws, world_sizes)?,
            None => (self.grid(world_sizes)?, Vec::new()),
        };
        let mut report = Report::new(&self, cells.len());
        report.remark(self.demands.device)?;
        if self.on_cpu() {
            report.remark("These are an emulator's times, which say nothing about a GPU.")?;
        }
        let mut times = Vec::new();
        for cells in cells.chunk_by(|a, b| a.ranks == b.ranks) {
            times.extend(self.time_world(cells, tuning.as_ref(), &mut report)?);
        }
        let summary = cliffs::summary(&comparisons, &cells, &times);
        summary.into_iter().try_for_each(|line| report.remark(line))?;
        report.finish()
    }

    /// Connects a team, and times cells that all have its number of ranks.
    fn time_world(
        &self,
        cells: &[Cell],
        tuning: Option<&Tuning>,
        report: &mut Report,
    ) -> Result<Vec<Times>> {
        let ((config, options), mut job) = (self.settings(cells), Job::alone(cells[0].ranks));
        let mut team = self.name_tuning(job.connect(self.demands.device, &config))?;
        let untuned = cells.iter().map(|&cell| self.plan_of(&team, cell));
        let untuned = untuned.collect::<Result<Vec<_>>>()?;
        report.remark(&team)?;
        if let Some(tuning) = tuning {
            let loaded = job.collectively(&mut team, |rank, own| rank.load_tuning(tuning, own));
            self.name_tuning(loaded)?;
        } else if self.tune {
            report.remark(tune::measure(&mut job, &mut team, &options)?.1)?;
        }
        let rig = Rig::new(&team, self.cache)?;
        let time = |(&cell, untuned)| {
            let times = self.time_cell(&rig, cell, untuned, report);
            report.cell_done();
            times.with_context(|| cell.to_string())
        };
        cells.iter().zip(untuned).map(time).collect()
    }

    /// Names the tuning's file, if there is one, in the error of a step that follows it.
    fn name_tuning<T>(&self, step: Result<T>) -> Result<T> {
        let Some(path) = &self.tuning else { return step };
        step.with_context(|| format!("cannot follow {}", path.display()))
    }

    fn settings(&self, cells: &[Cell]) -> (Config, TuneOptions) {
        let shapes = || cells.iter().map(|cell| cell.shape);
        let widest = shapes().map(|shape| shape.hidden).fold(0, usize::max);
        // Registered memory holds two inputs, each rounded up to pages.
        let registered = 2 * shapes().map(bytes).fold(0, usize::max) / 128 * 129 + 1024;
        let rows = cells.iter().filter(|cell| cell.has_rows()).map(|cell| cell.shape.hidden);
        let format = format_of(self.dtype).unwrap_or(Format::F32);
        let config = Config::new(dtype(format))
            .max_hidden(rows.max().unwrap_or(LEAST_HIDDEN))
            .registered_bytes(if self.source.registered { registered } else { 0 });
        let config = if self.on_cpu() { config } else { config.timeout(GPU_TIMEOUT) };
        let may_be_copied = self.all_plans || self.tune || self.tuning.is_some();
        let config = if may_be_copied { config.copy_engines() } else { self.bands.apply(config) };
        let options = TuneOptions::new(widest, 1).tokens(shapes().map(|shape| shape.tokens));
        let options = shapes().map(|shape| shape.hidden).fold(options, TuneOptions::hidden);
        let names = || cells.iter().map(|cell| cell.kind.collective);
        let config = names().fold(self.group.apply(config), |config, name| name.allow(config));
        let settings = (self.demands.apply(config), options.vocabulary(widest).cache(self.cache));
        let collectives = names().filter_map(Name::collective).collect_vec();
        tune::with_calls(settings, format, &collectives, &self.pattern, &self.demands)
    }

    /// The automatic plan of a cell, before its tensors exist. Messages and groups have none.
    fn plan_of(&self, team: &Team, cell: Cell) -> Result<Option<Plan>> {
        let (rank, (task, tokens)) = (&team.ranks[0], self.task(cell, 1, 0)?);
        let mut example = Staged::new(rank, &task)?;
        example.recipe = task.recipe(0, tokens, task.experts.first());
        if self.source.registered {
            // SAFETY: the example is dropped before the communicator.
            *example.input() =
                unsafe { rank.communicator.allocate(&rank.stream, bytes(cell.shape)) }?;
        }
        Ok(example.plan(team, &example.call())?.filter(|_| self.group.size.is_none()))
    }

    fn time_cell(
        &self,
        rig: &Rig,
        cell: Cell,
        untuned: Option<Plan>,
        report: &mut Report,
    ) -> Result<Times> {
        let (communicator, rows) = (rig.team.communicator(), cell.shape.tokens.min(DISTINCT_ROWS));
        let [first, second] = [0, 1].map(|seed| self.task(cell, rows, seed));
        let ((first, tokens), (second, _)) = (first?, second?);
        let mut workload = Workload::new(rig, &[first, second], tokens, self.source, self.group)?;
        let method = if self.on_cpu() { Method::EMULATED } else { Method::on_gpu(cell.calls) };
        let is_in_bands = self.bands.count.is_some();
        let method = rig.discount_flushes(method)?;

        let pdls = match (communicator.has_pdl(), cell.kind.collective) {
            (false, _) => &[Pdl::Off],
            (true, Name::Messages(_)) => &[Pdl::Late],
            (true, Name::Collective(_)) => &self.pdl[..],
        };
        let mut times = Times::default();
        for &pdl in pdls {
            let call = pdl.apply(workload.call());
            let (automatic, plans) = match untuned.filter(|_| !is_in_bands) {
                None => (untuned, vec![(untuned, true)]),
                Some(untuned) => {
                    (Some(communicator.plan(&call)?), self.plans(rig.team, cell, call, untuned)?)
                }
            };
            let mut best = f64::INFINITY;
            for (plan, chosen) in plans {
                let (coverage, give_up) = match chosen {
                    true => (Coverage::Whole, f64::INFINITY),
                    false => (Coverage::Tail, HOPELESS * best),
                };
                let forced = plan.filter(|_| !is_in_bands);
                let configure = |call: Call| pdl.apply(forced.into_iter().fold(call, Call::plan));
                let is_copied = is_in_bands || plan.is_some_and(|plan| plan.uses_copy_engines());
                let method = if is_copied { method.for_copies() } else { method };
                let graphs = workload.capture(method.calls, configure, coverage);
                let time = graphs.and_then(|mut graphs| rig.time(&mut graphs, method, give_up));
                let time = time.with_context(|| in_words(plan))?;
                let (auto, untuned) = (plan == automatic, plan == untuned);
                let row = Row { communicator, cell, pdl, plan, auto, untuned, time };
                match workload.verify(coverage) {
                    Ok(()) => {
                        best = best.min(time.micros);
                        times.add(time.micros, auto);
                        report.add(&row)?;
                    }
                    Err(error) => report.add_wrong(&row, &error),
                }
            }
        }
        Ok(times)
    }

    /// The plans to time, each with whether the planner chose it. The chosen plans come first.
    fn plans(
        &self,
        team: &Team,
        cell: Cell,
        call: Call,
        untuned: Plan,
    ) -> Result<Vec<(Option<Plan>, bool)>> {
        let choose = |&strategy| team.communicator().plan(&call.strategy(strategy));
        let mut chosen: Vec<_> = self.strategy.iter().map(choose).try_collect()?;
        chosen.extend(self.untuned.then_some(untuned));
        let mut others =
            if cell.has_all_plans { team.communicator().plans(&call)? } else { Vec::new() };
        let is_asked = |strategy| self.strategy.contains(&strategy);
        others.retain(|plan| is_asked(Strategy::Auto) || is_asked(plan.strategy()));
        others.retain(|&plan| can_time(team.communicator(), plan, bytes(cell.shape)));
        let plans = chosen.iter().chain(&others).unique();
        Ok(plans.map(|plan| (Some(*plan), chosen.contains(plan))).collect())
    }
}

fn bytes(shape: Shape) -> usize {
    shape.tokens * shape.hidden * shape.dtype.bytes()
}
