//! `allfuse accept`: every path on every transport, and a report of it.

mod machine;
mod report;
mod trial;
mod workload;

use std::path::PathBuf;
use std::time::Instant;

use allfuse::{Backend, Bootstrap, Broadcast, Config, HandleKind, TransportKind};
use allfuse_reference::Format;
use anyhow::Result;
use clap::ValueEnum;

use self::machine::Machine;
use self::report::{Findings, Report, Trial};
use self::trial::Method;
use crate::console::say;
use crate::destination::Destination;
use crate::job::Job;
use crate::mpi;
use crate::options::{self, DeviceChoice, Generation, Timeout, TransportChoice, one_of};
use crate::processes::Processes;
use crate::task::dtype;
use crate::team::Team;

/// Prove this machine: check and time every path on every transport, and write a report.
///
/// Exits with 0 only if every path was right on every transport that could be set up. Under
/// `mpirun`, each process is one rank and rank 0 writes the report.
#[derive(clap::Args)]
pub struct Args {
    /// The report to write, in JSON
    #[arg(long, value_name = "FILE", default_value = "allfuse-report.json")]
    out: PathBuf,
    /// The number of ranks [default: one for each GPU, and at least 2; under `mpirun`, the job's]
    #[arg(long, value_name = "N", value_parser = options::world_size())]
    ranks: Option<usize>,
    /// Also fail if one of these is unavailable
    #[arg(long, value_enum, value_delimiter = ',')]
    require: Vec<Feature>,
    /// The element type
    #[arg(long, default_value = "bf16", value_parser = one_of(&Format::ALL))]
    dtype: Format,
    #[command(flatten)]
    deadline: Timeout,
    /// Try only this kind of transport. `auto` tries both
    #[arg(long, value_enum, default_value_t)]
    transport: TransportChoice,
    #[command(flatten)]
    generation: Generation,
    /// Where the kernels run
    #[arg(long, value_enum, default_value_t)]
    device: DeviceChoice,
}

/// A feature that a machine may lack and still pass, unless `--require` names it.
#[derive(Clone, Copy, ValueEnum)]
enum Feature {
    /// Needs an NVSwitch
    Multicast,
    /// Fabric handles. Needs an IMEX channel
    Fabric,
    /// Peer access. Without it ranks go through host memory
    Peer,
}

#[derive(Clone, Copy, PartialEq)]
enum Ranks {
    Threads,
    Processes,
}

/// One setting to try: a transport, and whether it joins threads or processes.
#[derive(Clone, Copy)]
struct Route {
    ranks: Ranks,
    kind: TransportKind,
    handles: HandleKind,
    broadcast: Broadcast,
}

impl Route {
    fn all(ranks: Ranks) -> impl Iterator<Item = Self> {
        let direct = (ranks == Ranks::Threads).then_some(HandleKind::InProcess);
        let local = direct.into_iter().chain([HandleKind::Descriptor]);
        let route = move |kind, handles, broadcast| Self { ranks, kind, handles, broadcast };
        let peer = local.clone().chain([HandleKind::Fabric]).flat_map(move |handles| {
            [Broadcast::Unicast, Broadcast::Multicast]
                .map(|broadcast| route(TransportKind::Peer, handles, broadcast))
        });
        peer.chain(
            local.map(move |handles| route(TransportKind::Host, handles, Broadcast::Unicast)),
        )
    }

    fn has(self, feature: Feature) -> bool {
        match feature {
            Feature::Multicast => self.broadcast == Broadcast::Multicast,
            Feature::Fabric => self.handles == HandleKind::Fabric,
            Feature::Peer => self.kind == TransportKind::Peer,
        }
    }
}

impl Args {
    pub fn run(self) -> Result<()> {
        if mpi::is_launched() {
            return mpi::run(self.ranks, |bootstrap, local_rank| {
                self.as_one_rank(bootstrap, local_rank)
            });
        }
        let (out, start) = (Destination::new(&self.out, &[])?, Instant::now());
        // SAFETY: no thread has been started and no device opened.
        unsafe { self.device.choose_apart(self.deadline.timeout) }?;
        say(self.device)?;
        let machine = self.apart(1, |_, _| Ok(Machine::survey(self.device.backend())))?;
        let ranks = self.ranks.unwrap_or(machine.gpus.clamp(2, Config::MAX_WORLD_SIZE));
        say(format_args!("ranks: {ranks}"))?;
        let mut trials = Vec::new();
        for route in
            [Ranks::Threads, Ranks::Processes].into_iter().flat_map(|ranks| self.routes(ranks))
        {
            let take_turns = route.ranks == Ranks::Processes && ranks > machine.gpus;
            let method = self.method(take_turns);
            let findings = match route.ranks {
                Ranks::Threads => self.apart(1, |_, _| {
                    let team = Team::connect(self.device, ranks, &self.config(route));
                    Ok(method.exercise(team, &mut Job::alone()))
                }),
                Ranks::Processes => self.apart(ranks, |bootstrap, rank| {
                    Ok(self.exercise_one_rank(route, method, bootstrap, rank))
                }),
            };
            let trial = Trial::new(route, findings.unwrap_or_else(Findings::failed));
            say(&trial)?;
            trials.push(trial);
        }
        self.conclude(Report::new(self.dtype, ranks, machine, trials, &self.require, start), &out)
    }

    fn routes(&self, ranks: Ranks) -> impl Iterator<Item = Route> {
        Route::all(ranks)
            .filter(|route| self.transport.kind().is_none_or(|kind| kind == route.kind))
    }

    /// Does `work` in new processes, and returns the first's result. The parent never starts the
    /// driver, so that it can fork, and so that a transport which ruins a context ruins no other.
    fn apart<T: serde::Serialize + serde::de::DeserializeOwned>(
        &self,
        count: usize,
        work: impl Fn(&mut dyn Bootstrap, usize) -> Result<T>,
    ) -> Result<T> {
        // SAFETY: outside mpirun, this process starts no thread and opens no device.
        let processes = unsafe { Processes::start(count, work) }?;
        Ok(processes.wait(self.deadline.timeout)?.swap_remove(0))
    }

    fn as_one_rank(&self, bootstrap: &mut dyn Bootstrap, local_rank: usize) -> Result<()> {
        let (ranks, speaks, start) =
            (bootstrap.world_size(), bootstrap.rank() == 0, Instant::now());
        let out = speaks.then(|| Destination::new(&self.out, &[])).transpose()?;
        speaks.then(|| say(format_args!("{}\nranks: {ranks}", self.device))).transpose()?;
        let mut trials = Vec::new();
        for route in self.routes(Ranks::Processes) {
            let findings = self.exercise_one_rank(route, self.method(false), bootstrap, local_rank);
            let trial = Trial::new(route, findings);
            speaks.then(|| say(&trial)).transpose()?;
            trials.push(trial);
        }
        let Some(out) = out else { return Ok(()) };
        let machine = Machine::survey(self.device.backend());
        self.conclude(Report::new(self.dtype, ranks, machine, trials, &self.require, start), &out)
    }

    fn exercise_one_rank(
        &self,
        route: Route,
        method: Method,
        bootstrap: &mut dyn Bootstrap,
        local_rank: usize,
    ) -> Findings {
        let team = Team::join(self.device, local_rank, &self.config(route), bootstrap);
        method.exercise(team, &mut Job::of(bootstrap, self.deadline.timeout))
    }

    /// Processes that take turns on a GPU need milliseconds a call, so their graphs are short.
    fn method(&self, take_turns: bool) -> Method {
        match self.device.backend() {
            Backend::Cpu => Method::emulated(self.dtype),
            _ if take_turns => Method::on_gpu(self.dtype, 2),
            _ => Method::on_gpu(self.dtype, 64),
        }
    }

    fn config(&self, route: Route) -> Config {
        let config = self.method(false).allow(Config::new(dtype(self.dtype)));
        let config = self.generation.apply(config).transport(route.kind);
        config.handles(route.handles).broadcast(route.broadcast).timeout(self.deadline.timeout)
    }

    fn conclude(&self, report: Report, out: &Destination) -> Result<()> {
        out.write(format!("{}\n", serde_json::to_string_pretty(&report)?).as_bytes())?;
        say(format_args!("wrote {}", self.out.display()))?;
        say(report.verdict()?)
    }
}
