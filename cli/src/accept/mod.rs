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
use itertools::iproduct;

use self::machine::Machine;
use self::report::{Findings, Report, Trial};
use self::trial::Method;
use crate::console::say;
use crate::destination::Destination;
use crate::device::DeviceChoice;
use crate::job::Job;
use crate::mpi;
use crate::options::{self, Generation, Timeout, TransportChoice, one_of};
use crate::processes::Processes;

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

#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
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
        use {Broadcast::*, HandleKind::*, TransportKind::*};
        let peer = iproduct!([Peer], [InProcess, Descriptor, Fabric], [Unicast, Multicast]);
        let host = iproduct!([Host], [InProcess, Descriptor], [Unicast]);
        peer.chain(host)
            .map(move |(kind, handles, broadcast)| Self { ranks, kind, handles, broadcast })
            .filter(move |route| route.handles != InProcess || ranks == Ranks::Threads)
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
        let (start, timeout) = (Instant::now(), self.deadline.timeout);
        if mpi::is_launched() {
            return mpi::run(self.ranks, timeout, |job| self.as_one_rank(job, start));
        }
        let out = Destination::new(&self.out, &[])?;
        // SAFETY: no thread has been started and no device opened.
        unsafe { self.device.choose_apart(timeout) }?;
        say(self.device)?;
        let machine = self.apart(1, |_, _| Ok(Machine::survey(self.device.backend())))?;
        let ranks = self.ranks.unwrap_or(machine.gpus.clamp(2, Config::MAX_WORLD_SIZE));
        say(format_args!("ranks: {ranks}"))?;
        let mut trials = Vec::new();
        for route in self.routes(Ranks::Threads).chain(self.routes(Ranks::Processes)) {
            let findings = match route.ranks {
                Ranks::Threads => {
                    self.apart(1, |_, _| Ok(self.exercise(route, false, &mut Job::alone(ranks))))
                }
                Ranks::Processes => self.apart(ranks, |own, rank| {
                    Ok(self.exercise(route, ranks > machine.gpus, &mut Job::of(own, rank, timeout)))
                }),
            };
            let trial = Trial::new(route, findings.unwrap_or_else(Findings::failed));
            say(&trial)?;
            trials.push(trial);
        }
        Report::new(self.dtype, ranks, machine, trials, &self.require, start).save(&out, &self.out)
    }

    fn routes(&self, ranks: Ranks) -> impl Iterator<Item = Route> {
        let demanded = self.transport.kind();
        Route::all(ranks).filter(move |route| demanded.is_none_or(|kind| kind == route.kind))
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

    fn as_one_rank(&self, job: &mut Job, start: Instant) -> Result<()> {
        let out = job.speaks().then(|| Destination::new(&self.out, &[])).transpose()?;
        let (ranks, mut trials) = (job.world_size, Vec::new());
        job.say(format_args!("{}\nranks: {ranks}", self.device))?;
        for route in self.routes(Ranks::Processes) {
            let trial = Trial::new(route, self.exercise(route, false, job));
            job.say(&trial)?;
            trials.push(trial);
        }
        let Some(out) = out else { return Ok(()) };
        let machine = Machine::survey(self.device.backend());
        Report::new(self.dtype, ranks, machine, trials, &self.require, start).save(&out, &self.out)
    }

    /// Sets up a route and runs every path on it. Processes that `take_turns` on a GPU need
    /// milliseconds a call, so their graphs are short.
    fn exercise(&self, route: Route, take_turns: bool, job: &mut Job) -> Findings {
        let method = match self.device.backend() {
            Backend::Cpu => Method::emulated(self.dtype),
            _ => Method::on_gpu(self.dtype, if take_turns { 2 } else { 64 }),
        };
        let config = self.generation.apply(method.config()).timeout(self.deadline.timeout);
        let config = config.transport(route.kind).handles(route.handles).broadcast(route.broadcast);
        method.exercise(job.connect(self.device, &config), job)
    }
}
