//! `allfuse bench`: times calls over a grid of shapes.

mod report;
mod timing;
mod workload;

use std::time::Duration;

use allfuse::{Backend, Call, Config, Plan, Release, Shape, Strategy};
use allfuse_reference::{Format, Fusion, Problem};
use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use fastrand::Rng;

use self::report::{Report, Row};
use self::timing::{Method, Rig};
use self::workload::{Coverage, Workload};
use crate::options::{self, DeviceChoice, STRATEGIES, one_of, up_to};
use crate::patterns::{Numbers, Pattern, allow};
use crate::staged::dtype;
use crate::team::Team;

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
    /// Rank counts
    #[arg(long, value_delimiter = ',', default_value = "2,4,8")]
    #[arg(value_parser = options::world_size())]
    ranks: Vec<usize>,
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
    /// Before each call, run a kernel that writes its input, as in a layer. Times include it
    #[arg(long)]
    producer: bool,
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
        let cells = self.ranks.len() * shapes.len() * self.pattern.len();
        let mut report = Report::new(&self, cells);
        report.remark(self.device)?;
        if self.on_cpu() {
            report.remark("These are an emulator's times, which say nothing about a GPU.")?;
        }
        let widest = shapes.iter().map(|shape| shape.hidden).max().unwrap_or(Shape::MAX_HIDDEN);
        let config = Config::new(dtype(self.dtype)).max_hidden(widest);
        let examples = self.pattern.iter().map(|&pattern| self.fusion(pattern, 1, 0, widest, 0));
        let config = examples.fold(config, |config, example| allow(config, &example));
        let config = if self.on_cpu() { config } else { config.timeout(GPU_TIMEOUT) };
        for &ranks in &self.ranks {
            let team = Team::connect(self.device, ranks, &config)?;
            shapes.iter().try_for_each(|&shape| team.check_rows(shape))?;
            report.remark(&team)?;
            let rig = Rig::new(&team)?;
            for &shape in &shapes {
                for &pattern in &self.pattern {
                    self.time_cell(&rig, shape, pattern, &mut report)
                        .with_context(|| format!("{ranks} ranks, {shape}"))?;
                    report.cell_done();
                }
            }
        }
        report.finish()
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
        let mut shapes = Vec::new();
        for &hidden in self.hidden.as_deref().unwrap_or(defaults[0]) {
            for &tokens in self.tokens.as_deref().unwrap_or(defaults[1]) {
                let shape = Shape::new(tokens, hidden, dtype(self.dtype));
                let bytes = rows_per_token * tokens * hidden * self.dtype.bytes();
                ensure!(bytes <= MAX_TENSOR_BYTES, "{shape} is over bench's 1 GiB a tensor");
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
        report: &mut Report,
    ) -> Result<()> {
        let ranks = rig.team.communicator().world_size();
        let rows = shape.tokens.min(Workload::DISTINCT_ROWS);
        let fusions = [0, 1].map(|seed| self.fusion(pattern, ranks, rows, shape.hidden, seed));
        let mut workload = Workload::new(rig, fusions, shape.tokens, self.producer)?;
        let method = if self.on_cpu() { Method::EMULATED } else { Method::on_gpu(shape.tokens) };

        for &pdl in &self.pdl {
            let call = pdl.apply(workload.call());
            let automatic = rig.team.communicator().plan(&call)?;
            let mut best = f64::INFINITY;
            for (plan, chosen) in self.plans(rig.team, call)? {
                let (coverage, give_up) = match chosen {
                    true => (Coverage::Whole, f64::INFINITY),
                    false => (Coverage::Tail, HOPELESS * best),
                };
                let configure = |call| pdl.apply(call).plan(plan);
                let graphs = workload.capture(method.calls, configure, coverage);
                let time = graphs.and_then(|graphs| rig.time(&graphs, method, give_up));
                let time = time.with_context(|| plan.to_string())?;
                let row = Row { ranks, shape, pattern, pdl, plan, auto: plan == automatic, time };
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
    fn plans(&self, team: &Team, call: Call) -> Result<Vec<(Plan, bool)>> {
        let mut plans: Vec<(Plan, bool)> = Vec::new();
        let mut add = |plan, chosen| {
            if plans.iter().all(|(known, _)| *known != plan) {
                plans.push((plan, chosen));
            }
        };
        for &strategy in &self.strategy {
            add(team.communicator().plan(&call.strategy(strategy))?, true);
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
