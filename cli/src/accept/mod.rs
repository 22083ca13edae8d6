//! `allfuse accept`: every path on every transport, and a report of it.

mod machine;
mod rates;
mod report;
mod trial;
mod workload;

use std::path::PathBuf;
use std::time::Instant;

use allfuse::{Arch, Backend, Bootstrap, Broadcast, Config, HandleKind, TransportKind};
use allfuse_reference::Format;
use anyhow::Result;
use itertools::iproduct;

use self::machine::Machine;
use self::report::{Feature, Findings, Ranks, Route, Trial};
use self::trial::Method;
use crate::console::say;
use crate::destination::Destination;
use crate::device::DeviceChoice;
use crate::job::Job;
use crate::options::{self, OrAuto, TRANSPORTS, Timeout, auto_or, one_of};
use crate::{mpi, processes};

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
    #[arg(long, default_value = "auto", value_parser = auto_or(TRANSPORTS))]
    transport: OrAuto<TransportKind>,
    /// Use no newer instructions than this GPU has [default: the oldest GPU's]
    #[arg(long, value_parser = one_of(Arch::ALL))]
    arch: Option<Arch>,
    /// Where the kernels run
    #[arg(long, value_enum, default_value_t)]
    device: DeviceChoice,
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
            let findings = match route.ranks_are {
                Ranks::Threads => {
                    self.apart(1, |_, _| Ok(self.exercise(route, false, &mut Job::alone(ranks))))
                }
                Ranks::Processes => self.apart(ranks, |own, rank| {
                    Ok(self.exercise(route, ranks > machine.gpus, &mut Job::of(own, rank, timeout)))
                }),
            };
            let trial = Trial { route, findings: findings.unwrap_or_else(Findings::failed) };
            say(&trial)?;
            trials.push(trial);
        }
        self.conclude(ranks, machine, trials, start, &out)
    }

    fn routes(&self, ranks: Ranks) -> impl Iterator<Item = Route> {
        use {Broadcast::*, HandleKind::*, TransportKind::*};
        let peer = iproduct!([Peer], [InProcess, Descriptor, Fabric], [Unicast, Multicast]);
        let host = iproduct!([Host], [InProcess, Descriptor], [Unicast]);
        peer.chain(host)
            .map(move |(transport, handles, broadcast)| Route {
                ranks_are: ranks,
                transport,
                handles,
                broadcast,
            })
            .filter(move |route| route.handles != InProcess || ranks == Ranks::Threads)
            .filter(|route| self.transport.is_none_or(|demanded| demanded == route.transport))
    }

    /// Does `work` in new processes, and returns the first's result. The parent never starts the
    /// driver, so that it can fork, and so that a transport which ruins a context ruins no other.
    fn apart<T: serde::Serialize + serde::de::DeserializeOwned>(
        &self,
        count: usize,
        work: impl Fn(&mut dyn Bootstrap, usize) -> Result<T>,
    ) -> Result<T> {
        // SAFETY: outside mpirun, this process starts no thread and opens no device.
        Ok(unsafe { processes::run(count, self.deadline.timeout, false, work) }?.swap_remove(0))
    }

    fn as_one_rank(&self, job: &mut Job, start: Instant) -> Result<()> {
        let out = job.speaks().then(|| Destination::new(&self.out, &[])).transpose()?;
        let (ranks, mut trials) = (job.world_size, Vec::new());
        job.say(format_args!("{}\nranks: {ranks}", self.device))?;
        for route in self.routes(Ranks::Processes) {
            let trial = Trial { route, findings: self.exercise(route, false, job) };
            job.say(&trial)?;
            trials.push(trial);
        }
        let Some(out) = out else { return Ok(()) };
        let machine = Machine::survey(self.device.backend());
        self.conclude(ranks, machine, trials, start, &out)
    }

    /// Sets up a route and runs every path on it. Processes that `take_turns` on a GPU need
    /// milliseconds a call, so their graphs are short.
    fn exercise(&self, route: Route, take_turns: bool, job: &mut Job) -> Findings {
        let method = match self.device.backend() {
            Backend::Cpu => Method::emulated(self.dtype),
            _ => Method::on_gpu(self.dtype, if take_turns { 2 } else { 64 }),
        };
        let config = self
            .arch
            .into_iter()
            .fold(method.config(), Config::arch)
            .timeout(self.deadline.timeout);
        let config =
            config.transport(route.transport).handles(route.handles).broadcast(route.broadcast);
        method.exercise(job.connect(self.device, &config), job)
    }
}
