//! The flags of `allfuse bench`, and the grid that they ask for.

use std::path::PathBuf;

use allfuse::{Backend, Cache, Call, DType, Release, Shape, Strategy, Tuning};
use anyhow::{Result, ensure};
use clap::ValueEnum;
use clap::builder::ArgPredicate::IsPresent;
use itertools::iproduct;

use super::bytes;
use super::workload::Source;
use crate::options::{self, CACHES, Demands, STRATEGIES, one_of, up_to};
use crate::task::{self, Name, Numbers, Pattern};

/// Bounds memory: each rank holds up to nine tensors of this size, and the host a few more for each.
const MAX_TENSOR_BYTES: usize = 1 << 30;
const MAX_TOP_K: usize = 1024;
const MAX_OFFSET: usize = 4096;
const MAX_DRAWS: usize = 100_000;

/// Time calls over a grid of shapes, and check their results.
///
/// Each rank replays a graph of calls on two alternating inputs, and a gate releases all ranks
/// together. A time is the median over the replays of the slowest rank's time per call.
#[derive(clap::Args)]
pub struct Args {
    /// Rank counts [default: 2,4,8; with --sweep, 2 to 8; with --tuning, the file's]
    #[arg(long, value_delimiter = ',', value_parser = options::world_size())]
    pub(super) ranks: Option<Vec<usize>>,
    /// Hidden sizes [default: 4096,7168,8192; on the CPU 512]
    #[arg(long, value_delimiter = ',', value_parser = up_to(MAX_TENSOR_BYTES))]
    pub(super) hidden: Option<Vec<usize>>,
    /// Token counts, up to 1 GiB a tensor [default: 1,4,16,64,256,2048; on the CPU 1,4]
    #[arg(long, value_delimiter = ',', value_parser = up_to(Shape::MAX_TOKENS))]
    pub(super) tokens: Option<Vec<usize>>,
    /// Start each input and output this many elements past an aligned address. Only plain calls are
    /// then timed
    #[arg(long, value_name = "N", value_parser = up_to(MAX_OFFSET))]
    #[arg(conflicts_with_all = ["in_bands", "producer", "registered"])]
    pub(super) offset: Option<usize>,
    /// In place of the grid, draw N calls at random, time each beside its neighbours, and list the
    /// worst cliffs. It draws from any of --ranks, --hidden, --tokens and --collective that is given
    #[arg(long, value_name = "N", value_parser = up_to(MAX_DRAWS))]
    #[arg(conflicts_with_all = ["in_bands", "in_groups", "producer", "registered", "offset", "strategy", "tune"])]
    pub(super) sweep: Option<usize>,
    /// Chooses the calls of --sweep [default: 0]
    #[arg(long, requires = "sweep")]
    pub(super) seed: Option<u64>,
    /// The element type. A norm and an argmax take only f16, bf16 and f32
    #[arg(long, default_value = "bf16", value_parser = one_of(DType::REDUCIBLE))]
    pub(super) dtype: DType,
    /// The collectives, each with those of the patterns that it has. Tokens x hidden is the
    /// gathered or unscattered size
    #[arg(long, value_name = "NAME", value_delimiter = ',', default_value = "all-reduce")]
    #[arg(value_parser = one_of(&Name::all()))]
    #[arg(default_values_if("sweep", IsPresent, Name::all().iter().map(Name::to_string)))]
    pub(super) collective: Vec<Name>,
    #[command(flatten)]
    pub(super) options: task::Flags,
    /// What a call computes. With a quantiser it writes no `normed`
    #[arg(long, value_enum, value_delimiter = ',', default_value = "fused,plain")]
    pub(super) pattern: Vec<Pattern>,
    /// The number of elements that share a scale in the fp8-group patterns [default: 128]
    #[arg(long, value_name = "G", value_parser = up_to(Shape::MAX_HIDDEN))]
    pub(super) group_size: Option<usize>,
    /// The experts' rows that make up a token in the patterns that have experts [default: 8]
    #[arg(long, value_name = "K", value_parser = up_to(MAX_TOP_K))]
    pub(super) top_k: Option<usize>,
    /// How the ranks exchange their data
    #[arg(long, value_delimiter = ',', default_value = "auto", value_parser = one_of(STRATEGIES))]
    pub(super) strategy: Vec<Strategy>,
    /// Programmatic dependent launch
    #[arg(long, value_enum, value_delimiter = ',', default_value = "off,late,early")]
    #[arg(default_value_if("sweep", IsPresent, "early"))]
    pub(super) pdl: Vec<Pdl>,
    #[command(flatten)]
    pub(super) source: Source,
    /// With `cold` the L2 cache is flushed before each call, as by a layer's GEMMs, and a time is
    /// what the call adds to the flush. --tune follows it
    #[arg(long, default_value = "hot", value_parser = one_of(CACHES))]
    pub(super) cache: Cache,
    /// First tune each communicator for the grid, and say how long that took
    #[arg(long, group = "tuned", conflicts_with_all = ["in_bands", "in_groups"])]
    pub(super) tune: bool,
    /// Use the plans in this file from `allfuse tune`
    #[arg(long, value_name = "FILE", group = "tuned", conflicts_with_all = ["in_bands", "in_groups"])]
    pub(super) tuning: Option<PathBuf>,
    /// Also time the plan that would be chosen without tuning
    #[arg(long, requires = "tuned")]
    pub(super) untuned: bool,
    /// Time every launch shape of the strategies, not only the planner's choice
    #[arg(long, conflicts_with_all = ["in_bands", "in_groups"])]
    pub(super) all_plans: bool,
    #[command(flatten)]
    pub(super) bands: task::BandsFlag,
    #[command(flatten)]
    pub(super) group: task::GroupFlag,
    /// Print CSV, and everything else on standard error
    #[arg(long)]
    pub(super) csv: bool,
    #[command(flatten)]
    pub(super) demands: Demands,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub(super) enum Pdl {
    /// Each kernel starts after the one before it
    Off,
    /// The next kernel may start when a call has written its outputs
    Late,
    /// The next kernel may start as soon as a call does
    Early,
}

impl Pdl {
    pub(super) fn apply(self, call: Call) -> Call {
        let release = if self == Self::Early { Release::Early } else { Release::Late };
        call.pdl(self != Self::Off).release(release)
    }
}

impl Args {
    /// Refuses a number that no pattern would use.
    pub(super) fn check_numbers(&self) -> Result<()> {
        let (groups, experts) = (self.any(Pattern::has_groups), self.any(Pattern::has_experts));
        ensure!(groups || self.group_size.is_none(), "--group-size is for --pattern fp8-group");
        ensure!(experts || self.top_k.is_none(), "--top-k is for the moe patterns");
        Ok(())
    }

    fn any(&self, has: fn(Pattern) -> bool) -> bool {
        self.pattern.iter().copied().any(has)
    }

    pub(super) fn numbers(&self) -> Numbers {
        Numbers {
            group_size: self.group_size.unwrap_or(Numbers::DEFAULT.group_size),
            top_k: self.top_k.unwrap_or(Numbers::DEFAULT.top_k),
            ..Numbers::DEFAULT
        }
    }

    pub(super) fn world_sizes(&self, tuning: Option<&Tuning>) -> Result<Vec<usize>> {
        let Some(tuned) = tuning.map(Tuning::world_size) else {
            let usual = if self.sweep.is_some() { Vec::from_iter(2..=8) } else { vec![2, 4, 8] };
            return Ok(self.ranks.clone().unwrap_or(usual));
        };
        for &ranks in self.ranks.iter().flatten() {
            ensure!(ranks == tuned, "--ranks has {ranks}, but the tuning is for {tuned} ranks");
        }
        Ok(vec![tuned])
    }

    pub(super) fn on_cpu(&self) -> bool {
        self.demands.device.backend() == Backend::Cpu
    }

    pub(super) fn shapes(&self) -> Vec<Shape> {
        let defaults: [&[usize]; 2] = match self.on_cpu() {
            true => [&[512], &[1, 4]],
            false => [&[4096, 7168, 8192], &[1, 4, 16, 64, 256, 2048]],
        };
        let hidden = self.hidden.as_deref().unwrap_or(defaults[0]);
        let tokens = self.tokens.as_deref().unwrap_or(defaults[1]);
        let shape = |(&hidden, &tokens)| Shape::new(tokens, hidden, self.dtype);
        iproduct!(hidden, tokens).map(shape).collect()
    }

    /// Refuses a shape whose tensors would take too much memory.
    pub(super) fn check_size(&self, shape: Shape) -> Result<()> {
        let has_experts = self.any(Pattern::has_experts);
        let rows_per_token =
            if has_experts { self.numbers().top_k } else { self.group.size.unwrap_or(1) };
        let has_streams = self.pattern.contains(&Pattern::HyperConnections);
        let rows_per_token =
            rows_per_token.max(if has_streams { self.numbers().streams } else { 1 });
        let Source { registered, .. } = self.source;
        ensure!(!(registered && has_experts), "experts' rows gain nothing from --registered");
        let (most, limit) = match registered {
            true => (MAX_TENSOR_BYTES / 2, "512 MiB a registered"),
            false => (MAX_TENSOR_BYTES, "1 GiB a"),
        };
        let fits = bytes(shape).saturating_mul(rows_per_token) <= most;
        let times =
            self.group.size.map(|size| format!(", times --group {size},")).unwrap_or_default();
        ensure!(fits, "{shape}{times} is over bench's {limit} tensor");
        Ok(())
    }
}
