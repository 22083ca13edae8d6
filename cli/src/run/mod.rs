//! `allfuse run`: replays tensors dumped from a serving stack.

mod dump;
mod experts;
mod input;
mod names;
mod output;
mod quant;
mod roles;
mod rows;
mod source;
mod streams;
mod verdict;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use allfuse::fixture::Stages;
use allfuse::{Config, Op, Strategy};
use anyhow::{Result, bail, ensure};

use self::input::Dumped;
use self::roles::Role;
use self::verdict::Verdict;
use crate::console::say;
use crate::destination::Destination;
use crate::job::Job;
use crate::mpi;
use crate::options::{Demands, STRATEGIES, Timeout, one_of};
use crate::task::{
    self, BandsFlag, Kind, LEAST_HIDDEN, Name, Task, Written, check_flag, dtype, run_once,
};
use crate::team::Team;

/// Replay tensors dumped from a serving stack, and print the error against a float64 reference.
#[derive(clap::Args)]
pub struct Args {
    /// A safetensors file with `input` [ranks, ..., hidden] and optionally `weight` [hidden] and
    /// `residual` [..., hidden], in f16, bf16 or f32. The last two may be f32 in any case, and without them
    /// the input may be f64, FP8 or integers. Other tensors are ignored. Several files are the ranks in order, each with `input` [..., hidden]; the rest comes from the first
    #[arg(value_name = "IN.safetensors", required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    names: roles::Names,
    /// Write every rank's results as [ranks, tokens, hidden]: `residual` and `normed`, or `sum`
    /// if there is no weight. The other collectives have tensors of their own
    #[arg(long, value_name = "OUT.safetensors")]
    out: Option<PathBuf>,
    /// What the ranks do
    #[arg(long, value_name = "NAME", default_value = "all-reduce")]
    #[arg(value_parser = one_of(&Name::all()))]
    collective: Name,
    #[command(flatten)]
    options: task::Flags,
    /// In an argmax, the columns from V on are padding, which is never read
    #[arg(long, value_name = "V")]
    vocabulary: Option<NonZeroUsize>,
    /// How the ranks exchange their data. It never changes the results. With `pull` the input
    /// of an all-reduce lies in registered memory
    #[arg(long, default_value_t, value_parser = one_of(STRATEGIES))]
    strategy: Strategy,
    #[command(flatten)]
    norm: roles::NormFlags,
    #[command(flatten)]
    quant: quant::Flags,
    /// Give each rank a process of its own
    #[arg(long)]
    processes: bool,
    #[command(flatten)]
    deadline: Timeout,
    #[command(flatten)]
    bands: BandsFlag,
    #[command(flatten)]
    demands: Demands,
}

impl Args {
    pub fn run(self) -> Result<()> {
        mpi::refuse("run")?;
        let (dumped, account) = self.read()?;
        self.demands.check_wire(&[dumped.task.kind.collective])?;
        self.bands.check(&[dumped.task.kind.collective], &[self.strategy])?;
        let destination =
            self.out.as_deref().map(|out| Destination::new(out, &self.files)).transpose()?;
        let (description, written) = self.call(&dumped.task)?;
        let verdict = Verdict::of(&dumped.task, &written)?;
        if let Some(destination) = &destination {
            destination.write(&output::encode(&dumped, &written)?)?;
        }
        say(format_args!("{}\n{description}\n{account}", self.demands.device))?;
        verdict.report()?;
        self.out.iter().try_for_each(|out| say(format_args!("wrote {}", out.display())))
    }

    /// Makes the call. Returns lines that describe the ranks and the plan, and every rank's outputs.
    fn call(&self, task: &Task) -> Result<(String, Vec<Written>)> {
        let timeout = self.deadline.timeout;
        let is_registered = self.strategy == Strategy::Pull && task.can_be_registered();
        let config = Config::new(dtype(task.format))
            .max_hidden(if task.has_rows() { task.widest() } else { LEAST_HIDDEN })
            .registered_bytes(if is_registered { task.inputs[0].len().max(1) } else { 0 });
        let config = self.demands.apply(self.bands.apply(task.allow(config))).timeout(timeout);
        let call = |team: &Team| {
            let (plan, written) = run_once(team, task, self.strategy, is_registered)?;
            let plan = plan.map(|plan| format!(", {plan}")).unwrap_or_default();
            Ok((format!("{team}\ncall: {task}{plan}"), written))
        };
        let work = |job: &mut Job| {
            let mut team = job.connect(self.demands.device, &config)?;
            job.despite_pauses(&mut team, call)
        };
        // SAFETY: no thread has been started and no device opened.
        let results = unsafe { Job::run(task.ranks(), self.processes, timeout, work) }?;
        Ok((results[0].0.clone(), results.into_iter().flat_map(|(_, written)| written).collect()))
    }

    /// Reads the files and applies the flags. Also returns lines that say which tensors were read.
    fn read(&self) -> Result<(Dumped, String)> {
        let (collective, path) = (self.collective, self.files[0].display());
        self.options.check(&[collective])?;
        collective.check_strategies(&[self.strategy])?;
        let (kind, quantizer) = (self.options.kind(collective), self.quant.quantizer()?);
        for (flag, is_given, stages) in [
            ("--quant", quantizer.is_some(), Stages::QUANTIZERS),
            ("--experts", self.names.experts, Stages::EXPERTS),
            ("--streams", self.names.streams, Stages::HYPER_CONNECTIONS),
            ("--gate", self.names.given(Role::Gate).is_some(), Stages::NORM_GATE),
        ] {
            check_flag(flag, is_given, &[collective], |kind| kind.takes(stages | Stages::NORM))?;
        }
        check_flag("--vocabulary", self.vocabulary.is_some(), &[collective], Kind::picks_column)?;
        let (mut dumped, account) = input::read(&self.files, &self.names, kind)?;
        let (task, op) = (&mut dumped.task, kind.op.unwrap_or_default());
        self.options.check_root(task.ranks())?;
        (task.quantizer, task.has_int8_wire) = (quantizer, self.demands.has_int8_wire());
        task.bands = self.bands.count;
        if let Some(vocabulary) = self.vocabulary.map(usize::from) {
            let columns: usize = task.widths.iter().sum();
            ensure!(
                vocabulary <= columns,
                "--vocabulary is {vocabulary}, but the ranks have {columns} columns"
            );
            task.limit_columns(vocabulary);
        }
        if let Some(norm) = &mut task.norm {
            ensure!(
                !kind.scatters_columns(),
                "--along columns cannot come before a norm, but {path} has a weight"
            );
            ensure!(op == Op::Sum, "--op {op} cannot come before a norm, but {path} has a weight");
            self.norm.apply(norm)?;
            return Ok((dumped, account));
        }
        let cause = match kind.takes(Stages::NORM) {
            true if self.names.streams => format!("{path} has no `pre`"),
            true => format!("{path} has no `weight`"),
            false => format!("{collective} has none"),
        };
        if let Some(flag) = self.norm.any_given() {
            bail!("{flag} is for the norm, but {cause}");
        }
        ensure!(quantizer.is_none(), "--quant follows the norm, but {cause}");
        let stages = task.stages() - Stages::INT8_WIRE;
        ensure!(
            op == Op::Sum || stages.is_empty(),
            "--op {op} takes no --bias, --experts or --streams"
        );
        ensure!(kind.takes(stages), "{collective} takes --bias only before a norm, but {cause}");
        task.kind = kind.flat_if_needed(task.dtype(), task.widths[0]);
        Ok((dumped, account))
    }
}
