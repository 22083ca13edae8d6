//! `allfuse bench`: times calls over a grid of shapes.

mod report;
mod timing;
mod workload;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use allfuse::{Backend, Call, Communicator, Config, Plan, Release, Shape, Strategy, TuneOptions};
use allfuse_reference::{Format, Fusion, Problem};
use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use fastrand::Rng;

use self::report::{Report, Row};
use self::timing::{Method, Rig};
use self::workload::{Coverage, Source, Workload};
use crate::options::{self, DeviceChoice, STRATEGIES, one_of, up_to};
use crate::patterns::{Numbers, Pattern};
use crate::staged::{Staged, dtype};
use crate::team::{Rank, Team};
use crate::tune;

/// Each rank holds up to nine tensors, and the host a few more for each.
const MAX_TENSOR_BYTES: usize = 1 << 30;
const MAX_TOP_K: usize = 1024;
/// No call on a GPU takes nearly this long, so a rank that waits longer has lost its peers.
const GPU_TIMEOUT: Duration = Duration::from_secs(10);
/// With `--all-plans`, a plan this many times slower than the best so far gets only its warm-ups.
const HOPELESS: f64 = 2.0;

/// Time calls over a grid of shapes, and check their results.
///
/// Each rank replays a graph of calls on two alternating inputs, and a gate releases all ranks
/// together. A time is the median over the replays of the slowest rank's time per call.
#[derive(clap::Args)]
pub struct Args {
    /// Rank counts [default: 2,4,8; with --tuning, the file's]
    #[arg(long, value_delimiter = ',', value_parser = options::world_size())]
    ranks: Option<Vec<usize>>,
    /// Hidden sizes [default: 4096,7168,8192; on the CPU 512]
    #[arg(long, value_delimiter = ',', value_parser = up_to(Shape::MAX_HIDDEN))]
    hidden: Option<Vec<usize>>,
    /// Token counts, up to 1 GiB a tensor [default: 1,4,16,64,256,2048; on the CPU 1,4]
    #[arg(long, value_delimiter = ',', value_parser = up_to(Shape::MAX_TOKENS))]
    tokens: Option<Vec<usize>>,
    /// The element type
    #[arg(long, default_value = "bf16", value_parser = one_of(&Format::ALL))]
    dtype: Format,
    /// What a call computes. With a quantiser it writes no `normed`
    #[arg(long, value_enum, value_delimiter = ',', default_value = "fused,plain")]
    pattern: Vec<Pattern>,
    /// The number of elements that share a scale in fp8-group and fp8-group-packed
    #[arg(long, value_name = "G", default_value_t = Numbers::DEFAULT.group_size)]
    #[arg(value_parser = up_to(Shape::MAX_HIDDEN))]
    group_size: usize,
    /// The experts' rows that make up a token in moe-finalize and moe-reduction
    #[arg(long, value_name = "K", default_value_t = Numbers::DEFAULT.top_k)]
    #[arg(value_parser = up_to(MAX_TOP_K))]
    top_k: usize,
    /// How the ranks exchange their data
    #[arg(long, value_delimiter = ',', default_value = "auto", value_parser = one_of(STRATEGIES))]
    strategy: Vec<Strategy>,
    /// Programmatic dependent launch
    #[arg(long, value_enum, value_delimiter = ',', default_value = "off,late,early")]
    pdl: Vec<Pdl>,
    #[command(flatten)]
    source: Source,
    /// First tune each communicator for the grid, and say how long that took
    #[arg(long, group = "tuned")]
    tune: bool,
    /// Use the plans in this file from `allfuse tune`
    #[arg(long, value_name = "FILE", group = "tuned")]
    tuning: Option<PathBuf>,
    /// Also time the plan that would be chosen without tuning
    #[arg(long, requires = "tuned")]
    untuned: bool,
    /// Time every launch shape of the strategies, not only the planner's choice
    #[arg(long)]
    all_plans: bool,
    /// Print CSV, and everything else on standard error
    #[arg(long)]
    csv: bool,
    /// Where the kernels run
    #[arg(long, value_enum, default_value_t)]
    device: DeviceChoice,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Pdl {
    /// Each kernel starts after the one before it
    Off,
    /// The next kernel may start when a call has written its outputs
    Late,
    /// The next kernel may start as soon as a call does
    Early,
}

impl Pdl {
    fn apply(self, call: Call) -> Call {
        let release = if self == Self::Early { Release::Early } else { Release::Late };
        call.pdl(self != Self::Off).release(release)
    }
}

impl Args {
    pub fn run(self) -> Result<()> {
        let shapes = self.shapes()?;
        let tuning = self.tuning.as_deref().map(tune::read).transpose()?;
        let default_ranks = tuning.as_ref().map_or(vec![2, 4, 8], |file| vec![file.world_size()]);
        let world_sizes = self.ranks.as_ref().unwrap_or(&default_ranks);
        let cells: Vec<_> = shapes
            .iter()
            .flat_map(|&shape| self.pattern.iter().map(move |&p| (shape, p)))
            .collect();
        let mut report = Report::new(&self, world_sizes.len() * cells.len());
        report.remark(self.device)?;
        if self.on_cpu() {
            report.remark("These are an emulator's times, which say nothing about a GPU.")?;
        }
        let (config, options) = self.settings(&shapes);
        for &ranks in world_sizes {
            let mut team = Team::connect(self.device, ranks, &config)?;
            shapes.iter().try_for_each(|&shape| team.check_shape(shape))?;
            report.remark(&team)?;
            let untuned = cells.iter().map(|&(shape, pattern)| self.plan_of(&team, shape, pattern));
            let untuned = untuned.collect::<Result<Vec<_>>>()?;
            if let Some(tuning) = &tuning {
                team.collectively(|ranks| Communicator::load_tuning_all(ranks, tuning))?;
            } else if self.tune {
                let start = Instant::now();
                let tuning = team.collectively(|ranks| Communicator::tune_all(ranks, &options))?;
                report.remark(tune::summary(&tuning, start))?;
            }
            let rig = Rig::new(&team)?;
            for (&(shape, pattern), untuned) in cells.iter().zip(untuned) {
                self.time_cell(&rig, shape, pattern, untuned, &mut report)
                    .with_context(|| format!("{ranks} ranks, {shape}"))?;
                report.cell_done();
            }
        }
        report.finish()
    }

    fn settings(&self, shapes: &[Shape]) -> (Config, TuneOptions) {
        let most = |size: fn(Shape) -> usize| shapes.iter().copied().map(size).fold(0, usize::max);
        let widest = most(|shape| shape.hidden);
        // Two inputs, and a little for rounding each to pages.
        let registered =
            if self.source.registered { 2 * most(bytes) / 128 * 129 + 1024 } else { 0 };
        let config = Config::new(dtype(self.dtype)).max_hidden(widest).registered_bytes(registered);
        let config = if self.on_cpu() { config } else { config.timeout(GPU_TIMEOUT) };
        let options = TuneOptions::new(widest, 1).tokens(shapes.iter().map(|shape| shape.tokens));
        let options = shapes.iter().map(|shape| shape.hidden).fold(options, TuneOptions::hidden);
        tune::with_patterns(config, options, self.dtype, &self.pattern)
    }

    /// The automatic plan of a cell, before its tensors exist.
    fn plan_of(&self, team: &Team, shape: Shape, pattern: Pattern) -> Result<Plan> {
        let Rank { communicator, stream, .. } = &team.ranks[0];
        let mut example =
            Staged::new(&team.ranks[0], &self.fusion(pattern, 1, 1, shape.hidden, 0))?;
        example.shape = shape;
        if self.source.registered {
            // SAFETY: it is dropped before the communicator.
            example.input = unsafe { communicator.allocate(stream, bytes(shape)) }?;
        }
        Ok(communicator.plan(&example.call())?)
    }

    fn on_cpu(&self) -> bool {
        self.device.backend() == Backend::Cpu
    }

    fn shapes(&self) -> Result<Vec<Shape>> {
        let defaults: [&[usize]; 2] = match self.on_cpu() {
            true => [&[512], &[1, 4]],
            false => [&[4096, 7168, 8192], &[1, 4, 16, 64, 256, 2048]],
        };
        let has_experts = self.pattern.iter().any(|pattern| pattern.has_experts());
        let rows_per_token = if has_experts { self.top_k } else { 1 };
        let Source { registered, .. } = self.source;
        ensure!(!(registered && has_experts), "experts' rows gain nothing from --registered");
        let (most, limit) = match registered {
            true => (MAX_TENSOR_BYTES / 2, "512 MiB a registered"),
            false => (MAX_TENSOR_BYTES, "1 GiB a"),
        };
        let mut shapes = Vec::new();
        for &hidden in self.hidden.as_deref().unwrap_or(defaults[0]) {
            for &tokens in self.tokens.as_deref().unwrap_or(defaults[1]) {
                let shape = Shape::new(tokens, hidden, dtype(self.dtype));
                ensure!(
                    rows_per_token * bytes(shape) <= most,
                    "{shape} is over bench's {limit} tensor"
                );
                shapes.push(shape);
            }
        }
        Ok(shapes)
    }

    fn fusion(
        &self,
        pattern: Pattern,
        ranks: usize,
        rows: usize,
        hidden: usize,
        seed: u64,
    ) -> Fusion {
        let numbers =
            Numbers { group_size: self.group_size, top_k: self.top_k, ..Numbers::DEFAULT };
        let mut fusion = Problem::random(self.dtype, ranks, rows, hidden, seed).into();
        pattern.apply(&mut fusion, numbers, &mut Rng::with_seed(!seed));
        fusion
    }

    fn time_cell(
        &self,
        rig: &Rig,
        shape: Shape,
        pattern: Pattern,
        untuned: Plan,
        report: &mut Report,
    ) -> Result<()> {
        let communicator = rig.team.communicator();
        let ranks = communicator.world_size();
        let rows = shape.tokens.min(Workload::DISTINCT_ROWS);
        let fusions = [0, 1].map(|seed| self.fusion(pattern, ranks, rows, shape.hidden, seed));
        let mut workload = Workload::new(rig, fusions, shape, self.source)?;
        let method = if self.on_cpu() { Method::EMULATED } else { Method::on_gpu(shape.tokens) };

        for &pdl in &self.pdl {
            let call = pdl.apply(workload.call());
            let automatic = communicator.plan(&call)?;
            let mut best = f64::INFINITY;
            for (plan, chosen) in self.plans(rig.team, call, untuned)? {
                let (coverage, give_up) = match chosen {
                    true => (Coverage::Whole, f64::INFINITY),
                    false => (Coverage::Tail, HOPELESS * best),
                };
                let configure = |call| pdl.apply(call).plan(plan);
                let graphs = workload.capture(method.calls, configure, coverage);
                let time = graphs.and_then(|graphs| rig.time(&graphs, method, give_up));
                let time = time.with_context(|| plan.to_string())?;
                let (auto, untuned) = (plan == automatic, plan == untuned);
                let row = Row { communicator, shape, pattern, pdl, plan, auto, untuned, time };
                match workload.verify(coverage) {
                    Ok(()) => {
                        best = best.min(time.micros);
                        report.add(&row)?;
                    }
                    Err(error) => report.add_wrong(&row, &error),
                }
            }
        }
        Ok(())
    }

    /// The plans to time, each with whether the planner chose it. Those come first.
    fn plans(&self, team: &Team, call: Call, untuned: Plan) -> Result<Vec<(Plan, bool)>> {
        let mut plans: Vec<(Plan, bool)> = Vec::new();
        let mut add = |plan, chosen| {
            if plans.iter().all(|(known, _)| *known != plan) {
                plans.push((plan, chosen));
            }
        };
        for &strategy in &self.strategy {
            add(team.communicator().plan(&call.strategy(strategy))?, true);
        }
        if self.untuned {
            add(untuned, true);
        }
        if self.all_plans {
            for plan in team.communicator().plans(&call)? {
                if self.strategy.iter().any(|&s| s == Strategy::Auto || s == plan.strategy()) {
                    add(plan, false);
                }
            }
        }
        Ok(plans)
    }
}

fn bytes(shape: Shape) -> usize {
    shape.tokens * shape.hidden * shape.dtype.bytes()
}
