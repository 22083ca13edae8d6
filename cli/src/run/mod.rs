//! `allfuse run`: replays tensors dumped from a serving stack.

mod all_reduce;
mod collective;
mod dump;
mod experts;
mod input;
mod names;
mod norm;
mod output;
mod quant;
mod rows;
mod source;
mod verdict;

use std::path::PathBuf;

use allfuse::{Bootstrap, Collective, Config, Op, Strategy};
use allfuse_reference::{Fusion, Problem, Tensor};
use anyhow::{Result, bail, ensure};

use self::collective::CollectiveReplay;
use self::input::Dumped;
use self::output::Part;
use self::verdict::Verdict;
use crate::collectives::{self, Written, fits_rows, takes_norm};
use crate::console::say;
use crate::destination::Destination;
use crate::job::Job;
use crate::mpi;
use crate::options::{Demands, DeviceChoice, STRATEGIES, Timeout, one_of};
use crate::processes::Processes;
use crate::team::Team;

/// Replay tensors dumped from a serving stack, and print the error against a float64 reference.
#[derive(clap::Args)]
pub struct Args {
    /// A safetensors file with `input` [ranks, ..., hidden] and optionally `weight` [hidden] and
    /// `residual` [..., hidden], in f16, bf16 or f32. The last two may be f32 in any case. Other
    /// tensors are ignored. Several files are the ranks in order, each with `input` [..., hidden]; the rest comes from the first
    #[arg(value_name = "IN.safetensors", required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    names: names::Names,
    /// Write every rank's results as [ranks, tokens, hidden]: `residual` and `normed`, or `sum`
    /// if there is no weight. The other collectives have tensors of their own
    #[arg(long, value_name = "OUT.safetensors")]
    out: Option<PathBuf>,
    /// What the ranks do
    #[arg(long, value_name = "NAME", default_value = "all-reduce")]
    #[arg(value_parser = one_of(Collective::ALL))]
    collective: Collective,
    #[command(flatten)]
    options: collectives::Flags,
    /// How the ranks exchange their data. It never changes the results. With `pull` the input
    /// of an all-reduce lies in registered memory
    #[arg(long, default_value_t, value_parser = one_of(STRATEGIES))]
    strategy: Strategy,
    #[command(flatten)]
    norm: norm::Flags,
    #[command(flatten)]
    quant: quant::Flags,
    /// Give each rank a process of its own
    #[arg(long)]
    processes: bool,
    #[command(flatten)]
    deadline: Timeout,
    #[command(flatten)]
    demands: Demands,
    /// Where the kernels run
    #[arg(long, value_enum, default_value_t)]
    device: DeviceChoice,
}

/// One call on a dump's tensors.
trait Replay {
    fn ranks(&self) -> usize;
    fn config(&self, strategy: Strategy) -> Config;
    /// Makes the call on the ranks that this process holds. Says how, and returns their outputs.
    fn call(&self, team: &Team, strategy: Strategy) -> Result<(String, Vec<Written>)>;
    /// Holds every rank's outputs to the reference.
    fn judge(&self, written: &[Written]) -> Result<Verdict>;
    /// The tensors of the output file.
    fn parts(&self, written: &[Written]) -> Vec<Part>;
}

impl Args {
    pub fn run(self) -> Result<()> {
        mpi::refuse("run")?;
        let (replay, account) = self.replay()?;
        let destination =
            self.out.as_deref().map(|out| Destination::new(out, &self.files)).transpose()?;
        let config =
            self.demands.apply(replay.config(self.strategy)).timeout(self.deadline.timeout);
        let (how, written) = if self.processes {
            self.execute_in_processes(&*replay, &config)?
        } else {
            let mut team = Team::connect(self.device, replay.ranks(), &config)?;
            Job::alone().despite_pauses(&mut team, |team| replay.call(team, self.strategy))?
        };

        let verdict = replay.judge(&written)?;
        if let Some(destination) = &destination {
            destination.write(&output::encode(&replay.parts(&written))?)?;
        }
        say(format_args!("{}\n{how}\n{account}", self.device))?;
        verdict.report()?;
        self.out.iter().try_for_each(|out| say(format_args!("wrote {}", out.display())))
    }

    /// As [`Replay::call`], with a process for each rank.
    fn execute_in_processes(
        &self,
        replay: &dyn Replay,
        config: &Config,
    ) -> Result<(String, Vec<Written>)> {
        let one_rank = |bootstrap: &mut dyn Bootstrap, rank| {
            let mut team = Team::join(self.device, rank, config, bootstrap)?;
            let mut job = Job::of(bootstrap, self.deadline.timeout);
            job.despite_pauses(&mut team, |team| replay.call(team, self.strategy))
        };
        // SAFETY: no thread has been started and no device opened.
        let ranks = unsafe { Processes::start(replay.ranks(), one_rank) }?;
        say(&ranks)?;
        let ranks = ranks.wait(self.deadline.timeout)?;
        Ok((ranks[0].0.clone(), ranks.into_iter().flat_map(|(_, written)| written).collect()))
    }

    /// The files' tensors with the flags' numbers, and lines that say which tensors those are.
    fn replay(&self) -> Result<(Box<dyn Replay>, String)> {
        let (collective, path) = (self.collective, self.files[0].display());
        self.options.check(&[collective])?;
        let quantizer = self.quant.quantizer()?;
        let takes_all = matches!(collective, Collective::AllReduce | Collective::ShardedNorm);
        for (flag, is_given) in
            [("--quant", quantizer.is_some()), ("--experts", self.names.experts)]
        {
            ensure!(
                takes_all || !is_given,
                "{flag} is for --collective all-reduce or sharded-norm"
            );
        }
        let (mut dumped, account) = input::read(&self.files, &self.names, collective)?;
        self.options.check_root(dumped.inputs.len())?;
        let mut kind = self.options.kind(collective);
        let (op, is_sum) = (kind.op, kind.op == Op::Sum);
        if let Some(norm) = &mut dumped.norm {
            ensure!(is_sum, "--op {op} cannot come before a norm, but {path} has a weight");
            self.norm.apply(norm)?;
        } else {
            let cause = match takes_norm(collective) {
                true => format!("{path} has no `weight`"),
                false => format!("{collective} has none"),
            };
            if let Some(flag) = self.norm.any_given() {
                bail!("{flag} is for the norm, but {cause}");
            }
            ensure!(quantizer.is_none(), "--quant follows the norm, but {cause}");
            if dumped.bias.is_some() || self.names.experts {
                ensure!(is_sum, "--op {op} takes neither --bias nor --experts");
                ensure!(takes_all, "{collective} takes --bias only before a norm, but {cause}");
            }
        }

        let (format, hidden) = (dumped.format(), dumped.widths[0]);
        if collective == Collective::AllReduce {
            if is_sum && fits_rows(format, hidden) {
                let Dumped { inputs, experts, bias, norm, .. } = dumped;
                let inputs = inputs.into_iter().map(|it| Tensor::from_bytes(format, it)).collect();
                let problem = Problem { hidden, inputs, norm };
                return Ok((Box::new(Fusion { problem, experts, bias, quantizer }), account));
            }
            kind.collective = Collective::FlatAllReduce;
        }
        Ok((Box::new(CollectiveReplay::new(kind, dumped, quantizer)), account))
    }
}
