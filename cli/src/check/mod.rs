//! `allfuse check`: varied calls against the reference.

mod case;

use std::hash::{DefaultHasher, Hasher};
use std::time::Instant;

use allfuse::fixture::Stages;
use allfuse::{Backend, Collective, Config, DType};
use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use indicatif::ProgressBar;

use self::case::{Bounds, Case, allow_stages, any_type};
use crate::console::{progress, say};
use crate::job::{Job, same_bits};
use crate::mpi;
use crate::options::{self, Demands, Timeout, one_of};
use crate::task::{self, BandsFlag, GroupFlag, Judge, Kind, Name};
use crate::team::{Rank, Team};

/// How many calls are launched back to back, so that a fast rank can run ahead of a slow one.
const BATCH: usize = 8;
const MAX_HIDDEN: usize = 16_384;
/// The SMs that a row of `MAX_HIDDEN` elements needs.
const SMS_FOR_A_ROW: usize = 8;
/// A hidden size that one SM can hold at any number of ranks.
const HIDDEN_FOR_AN_SM: usize = 128;
/// The most 16-byte packs in a call on a GPU.
const GPU_PACKS: usize = 1 << 17;
/// Registered inputs are rounded up to pages, so even tiny ones need this much.
const LEAST_REGISTERED_BYTES: usize = 64 << 10;
/// The most packs times ranks squared in an emulated call, whose time grows with that product.
const CPU_WORK: usize = 1 << 16;

/// Run varied calls against a reference. Exits with 0 only if every result is right.
#[derive(clap::Args)]
pub struct Args {
    /// The number of ranks. Under `mpirun` each process is one, and this may be left out
    #[arg(long, value_name = "N", value_parser = options::world_size(), required = !mpi::is_launched())]
    ranks: Option<usize>,
    /// Give each rank a process of its own
    #[arg(long)]
    processes: bool,
    /// The number of calls
    #[arg(long, value_name = "K", default_value_t = 100)]
    #[arg(value_parser = options::up_to(usize::MAX))]
    iterations: usize,
    /// Make only calls of this collective [default: a mix of all; with --wire int8 or --bands, all-reduce]
    #[arg(long, value_name = "NAME", value_parser = one_of(&Name::all()))]
    collective: Option<Name>,
    #[command(flatten)]
    options: task::Flags,
    #[command(flatten)]
    deadline: Timeout,
    /// Picks the calls and their values
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    bands: BandsFlag,
    #[command(flatten)]
    group: GroupFlag,
    #[command(flatten)]
    demands: Demands,
}

impl Args {
    pub fn run(self) -> Result<()> {
        self.options.check(&self.collectives())?;
        self.demands.check_wire(&self.collectives())?;
        self.bands.check(&self.collectives(), &[])?;
        self.group.check(&self.collectives(), &[])?;
        let (start, device, timeout) = (Instant::now(), self.demands.device, self.deadline.timeout);
        let passed =
            || format!("ok: all {} calls were right, in {:.1?}", self.iterations, start.elapsed());
        let Some(world_size) = self.ranks.filter(|_| !mpi::is_launched()) else {
            return mpi::run(self.ranks, timeout, |job| {
                ensure!(!self.processes, "--processes is not for mpirun, which starts them itself");
                self.options.check_root(job.world_size)?;
                job.say(device)?;
                self.check(job)?;
                job.say(passed())
            });
        };
        self.options.check_root(world_size)?;
        // SAFETY: no thread has been started and no device opened.
        unsafe { device.choose_apart(timeout) }?;
        say(device)?;
        // SAFETY: this process has still started no thread and opened no device.
        unsafe { Job::run(world_size, self.processes, timeout, |job| self.check(job)) }?;
        say(passed())
    }

    /// The collectives to draw. An all-reduce with another operation than the sum must be flat.
    fn collectives(&self) -> Vec<Name> {
        let needs_rows = self.demands.has_int8_wire() || self.bands.count.is_some();
        match self.collective.or(needs_rows.then_some(Collective::AllReduce.into())) {
            None if self.group.size.is_some() => GroupFlag::collectives(),
            None => Name::all(),
            Some(name)
                if name == Collective::AllReduce && !self.options.kind(name).allows_stages() =>
            {
                vec![Collective::FlatAllReduce.into()]
            }
            Some(name) => vec![name],
        }
    }

    /// In a mix, every third call takes the next of the other collectives. The calls of a group have one
    /// collective and one type, so that the short ones share a launch.
    fn draw(&self, number: usize, bounds: Bounds, rng: &mut Rng) -> Case {
        if let Some(size) = self.group.size {
            let (names, group) = (self.collectives(), number / size);
            let dtype = any_type(&mut Rng::with_seed(self.seed ^ group as u64));
            return Case::of_group(names[group % names.len()], dtype, self.options, bounds, rng);
        }
        let collective = match &self.collectives()[..] {
            [_, others @ ..] if !others.is_empty() && number % 3 == 1 => {
                others[number / 3 % others.len()]
            }
            all => all[0],
        };
        let case = Case::draw(number, collective, self.options, bounds, rng);
        let case = self.bands.count.into_iter().fold(case, Case::in_bands);
        if self.demands.has_int8_wire() { case.over_int8_wire() } else { case }
    }

    fn bounds(&self, ranks: usize) -> Bounds {
        let on_cpu = self.demands.device.backend() == Backend::Cpu;
        let hidden = match self.demands.max_sms {
            Some(sms @ ..SMS_FOR_A_ROW) => HIDDEN_FOR_AN_SM << sms.ilog2(),
            _ => MAX_HIDDEN,
        };
        Bounds { ranks, hidden, packs: if on_cpu { CPU_WORK / ranks.pow(2) } else { GPU_PACKS } }
    }

    fn config(&self, bounds: Bounds) -> Config {
        // Half the calls of a batch are registered, so this is twice what they can need.
        let registered_bytes = BATCH * bounds.packs * 16;
        let config = DType::ALL.iter().copied().fold(Config::new(DType::Bf16), Config::dtype);
        let collectives = self.collectives();
        let has_stages =
            collectives.iter().any(|&collective| Kind::from(collective).takes(Stages::NORM));
        let config =
            if has_stages { allow_stages(config, self.demands.has_int8_wire()) } else { config };
        let config = collectives.into_iter().fold(config, |config, name| name.allow(config));
        self.demands
            .apply(self.group.apply(self.bands.apply(config)))
            .max_hidden(bounds.hidden)
            .registered_bytes(registered_bytes.max(LEAST_REGISTERED_BYTES))
            .timeout(self.deadline.timeout)
    }

    /// Checks the ranks that this process holds. Every process draws the same cases from the seed,
    /// and all must get the same bits.
    fn check(&self, job: &mut Job) -> Result<()> {
        let bounds = self.bounds(job.world_size);
        let mut team = job.connect(self.demands.device, &self.config(bounds))?;
        job.say(&team)?;
        let (mut rng, mut digest) = (Rng::with_seed(self.seed), DefaultHasher::new());
        let bar =
            if job.speaks() { progress(self.iterations as u64) } else { ProgressBar::hidden() };
        let batch = self.group.size.unwrap_or(BATCH);
        for first in (0..self.iterations).step_by(batch) {
            let numbers = (first..self.iterations).take(batch);
            let cases = Vec::from_iter(numbers.map(|number| self.draw(number, bounds, &mut rng)));
            let as_graph = first / batch % 2 == 1;
            let check = |team: &Team| check_batch(team, first, &cases, as_graph, self.group);
            digest.write_u64(job.despite_pauses(&mut team, check)?);
            bar.inc(cases.len() as u64);
        }
        same_bits(&job.gather(&digest.finish())?)
    }
}

/// Launches the cases on every rank, directly or as a graph, then judges all the outputs.
/// Returns a digest of them. The first case is call number `first`.
fn check_batch(
    team: &Team,
    first: usize,
    cases: &[Case],
    as_graph: bool,
    group: GroupFlag,
) -> Result<u64> {
    // SAFETY: the team outlives this function.
    let staged =
        cases.iter().map(|case| unsafe { case.stage(team) }).collect::<Result<Vec<_>>>()?;
    let launch = |index: usize, rank: &Rank| {
        if group.size.is_some() {
            let calls = cases
                .iter()
                .zip(&staged)
                .map(|(case, (own, _))| case.configure(own[index].call(), None));
            // SAFETY: the tensors have their calls' shapes, and dropping them waits for the stream.
            return unsafe {
                rank.communicator.launch_group(&Vec::from_iter(calls), rank.stream.raw())
            };
        }
        cases.iter().zip(&staged).try_for_each(|(case, (staged, plan))| {
            staged[index].launch(rank, |call| case.configure(call, *plan))
        })
    };
    if as_graph {
        let graphs = team.capture(launch)?;
        // SAFETY: the captured calls' tensors outlive this wait for them.
        team.run(|index, rank| unsafe { graphs[index].launch(&rank.stream) })?;
    } else {
        team.run(launch)?;
    }

    let mut digest = DefaultHasher::new();
    for ((number, case), (staged, _)) in (first..).zip(cases).zip(&staged) {
        let mut judge = Judge::new(&case.task)?;
        let launched = if as_graph { ", in a graph" } else { "" };
        let verdict = judge.check_team(team, staged);
        digest.write_u64(verdict.with_context(|| format!("call {number}: {case}{launched}"))?);
    }
    Ok(digest.finish())
}
