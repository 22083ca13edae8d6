//! A test case drawn from a seed: ranks, a few mixed calls, and perhaps an injected fault.

mod oracle;
mod races;

use std::time::Duration;

use fastrand::Rng;

use crate::verifier::simulation::Simulation;
use crate::verifier::simulation::delays::log_uniform;
use crate::verifier::workload::job::Job;
use crate::verifier::workload::tensors::{CallSite, Tensors};
use crate::verifier::workload::world::{MAX_CALLS, TIMEOUT, World, WorldSpec};
use crate::{Arch, TransportKind};

/// Limits a call's packs times the square of the world size, which its run time grows with.
const BUDGET: usize = 1200;
pub(super) const BAD_INDEX: i32 = 1000;
pub(super) const FREEZE: Duration = TIMEOUT.saturating_mul(2);

#[derive(Clone, Debug)]
pub(super) enum InjectedFault {
    None,
    /// The faulty rank makes neither the faulty call nor any later one.
    MissingRank,
    /// The same, and the next rank's host aborts meanwhile.
    MissingRankAndAbort {
        after_ns: u64,
    },
    /// The faulty rank's host aborts although all is well.
    Abort {
        after_ns: u64,
    },
    /// The faulty rank stops in the middle of whatever it is doing.
    Crash {
        after_stores: u64,
    },
    /// The same, but it goes on once the others have given up on it.
    Freeze {
        after_stores: u64,
    },
    /// The faulty rank makes another call in place of the faulty one.
    Mismatch(Box<Job>),
    /// The faulty rank's calls have other numbers from the faulty one on.
    OutOfStep,
    /// In the faulty rank's faulty call, which is this one, an index names no row of the experts.
    BadIndex(Box<Job>),
    /// Every rank spreads its calls over two streams, with no ordering between them.
    TwoStreams,
    /// The faulty rank alone makes the last call, on a second stream.
    ExtraStream,
    /// Every GPU holds fewer blocks than the planner verified, but at least a cluster.
    LowOccupancy,
}

#[derive(Debug)]
pub(super) struct Scenario {
    pub spec: WorldSpec,
    pub jobs: Vec<Job>,
    pub injected: InjectedFault,
    pub faulty_rank: usize,
    pub faulty_call: usize,
    /// Often just short of where the header's number or the host's counter wraps.
    first_number: u32,
    /// Whether all calls have that number, like the replays of a graph of one call.
    is_replayed: bool,
    /// The chance that a rank has a call admitted. Each decides for itself.
    admitted_share: f32,
    seed: u64,
}

impl Scenario {
    pub(super) fn new(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        // Beyond 8 ranks a thread polls in batches, and beyond 32 a control lane has two peers.
        let (ranks, sm_count) = match rng.usize(..200) {
            0 => (33, 4),
            1..20 => (rng.choice([1, 5, 8, 9]).unwrap(), 2),
            _ => (rng.choice([2, 2, 3, 3, 4]).unwrap(), rng.choice([1, 2, 2, 4, 8]).unwrap()),
        };
        let plain = WorldSpec::new(ranks, sm_count);
        // Every world stays connected, so the rarer kinds come in few sizes.
        let rare = WorldSpec::new(ranks.min(9), if ranks <= 3 && sm_count > 2 { 4 } else { 2 });
        let in_host_memory = WorldSpec { transport: TransportKind::Host, ..rare };
        let spec = match rng.usize(..12) {
            0..4 => plain,
            4..8 => WorldSpec { multicast: true, ..plain },
            8 | 9 => WorldSpec { arch: Arch::Sm80, ..rare },
            10 => in_host_memory,
            _ => WorldSpec { arch: Arch::Sm80, ..in_host_memory },
        };
        let (world, ranks) = (&World::lease(spec), spec.ranks);
        let job = |rng: &mut Rng| Job::random(world, (BUDGET / (ranks * ranks)).max(3), rng);
        let mut jobs: Vec<_> = (0..rng.usize(3..=MAX_CALLS)).map(|_| job(rng)).collect();
        let (faulty_rank, faulty_call) = (rng.usize(..ranks), rng.usize(..jobs.len()));
        let injected = match rng.usize(..if ranks > 1 { 24 } else { 1 }) {
            1 => InjectedFault::MissingRank,
            2 => InjectedFault::MissingRankAndAbort { after_ns: log_uniform(rng, 1 << 28) },
            3 => InjectedFault::Abort { after_ns: log_uniform(rng, 1 << 22) },
            4 => InjectedFault::Crash { after_stores: log_uniform(rng, 1 << 11) },
            5 | 6 => InjectedFault::Mismatch(Box::new(job(rng))),
            7 => InjectedFault::OutOfStep,
            8 | 9 => InjectedFault::TwoStreams,
            10 => InjectedFault::LowOccupancy,
            11 => InjectedFault::Freeze { after_stores: log_uniform(rng, 1 << 11) },
            12 if jobs[faulty_call].shape().tokens > 0 => {
                jobs[faulty_call] = Job::routed(world, jobs[faulty_call].fusion.clone(), rng);
                let mut bad = jobs[faulty_call].clone();
                let indices = bad.fusion.experts[faulty_rank].indices.as_mut().unwrap();
                *rng.choice(indices.iter_mut()).unwrap() = BAD_INDEX;
                InjectedFault::BadIndex(Box::new(bad))
            }
            13 => InjectedFault::ExtraStream,
            _ => InjectedFault::None,
        };
        let identity = |job: &Job| (job.info(0), job.registered);
        let injected = match injected {
            InjectedFault::Mismatch(other) if identity(&other) == identity(&jobs[faulty_call]) => {
                InjectedFault::OutOfStep
            }
            injected => injected,
        };
        let first_number = rng.choice([7, 1 << 31, 0u32]).unwrap().wrapping_sub(rng.u32(1..4));
        Self {
            spec,
            jobs,
            injected,
            faulty_rank,
            faulty_call,
            first_number,
            is_replayed: false,
            seed: rng.u64(..),
            admitted_share: rng.choice([0.0, 0.0, 0.0, 0.0, 0.5, 1.0]).unwrap(),
        }
    }

    pub(super) fn stage(&self, world: &World) -> (Simulation, Vec<Vec<Tensors>>) {
        let [mut rng, mut admissions] = [self.seed, !self.seed].map(Rng::with_seed);
        let (mut gpus, mut address_map) = world.begin(self.first_number);
        let mut staged = vec![Vec::new(); gpus.len()];
        for call in 0..self.jobs.len() {
            let is_second = call == 1 || call > 1 && rng.bool();
            let is_extra =
                matches!(self.injected, InjectedFault::ExtraStream) && call + 1 == self.jobs.len();
            let is_spread = matches!(self.injected, InjectedFault::TwoStreams) && is_second;
            let stream = usize::from(is_extra || is_spread);
            for (rank, gpu) in gpus.iter_mut().enumerate() {
                if self.is_replayed {
                    world.ranks[rank].communicator.set_next_call(self.first_number);
                }
                match self.injected {
                    _ if is_extra && rank != self.faulty_rank => continue,
                    _ if rank != self.faulty_rank || call < self.faulty_call => {}
                    InjectedFault::MissingRank | InjectedFault::MissingRankAndAbort { .. } => {
                        continue;
                    }
                    InjectedFault::OutOfStep => {
                        world.ranks[rank].communicator.set_next_call(self.number(rank, call));
                    }
                    _ => {}
                }
                let is_admitted = Some(admissions.f32() < self.admitted_share);
                let (job, site) =
                    (self.job(rank, call), CallSite { rank, stream, call, is_admitted });
                staged[rank].push(Tensors::queue(job, world, site, gpu, &mut address_map));
            }
        }
        // Spare capacity lets more launches overlap.
        gpus.iter_mut().for_each(|gpu| gpu.free_blocks *= rng.u32(1..=3));
        match self.injected {
            InjectedFault::Crash { after_stores } => {
                gpus[self.faulty_rank].stores_until_crash = after_stores
            }
            InjectedFault::Freeze { after_stores } => {
                gpus[self.faulty_rank].freeze = Some((after_stores, FREEZE))
            }
            InjectedFault::LowOccupancy => gpus.iter_mut().for_each(|gpu| {
                gpu.free_blocks = gpu.kernels().map(|it| it.launch.cluster_size).max().unwrap();
            }),
            _ => {}
        }
        let mut simulation = Simulation::new(gpus, address_map, rng);
        if let InjectedFault::Abort { after_ns } | InjectedFault::MissingRankAndAbort { after_ns } =
            self.injected
        {
            let rank = self.aborter();
            let monitor = world.ranks[rank].communicator.monitor();
            simulation.abort_at(after_ns, rank, move || monitor.abort());
        }
        (simulation, staged)
    }

    pub(super) fn job(&self, rank: usize, call: usize) -> &Job {
        match &self.injected {
            InjectedFault::Mismatch(other) | InjectedFault::BadIndex(other)
                if (rank, call) == (self.faulty_rank, self.faulty_call) =>
            {
                other
            }
            _ => &self.jobs[call],
        }
    }

    pub(super) fn number(&self, rank: usize, call: usize) -> u32 {
        let has_skipped =
            matches!(self.injected, InjectedFault::OutOfStep) && rank == self.faulty_rank;
        self.first_number.wrapping_add(call as u32 + u32::from(has_skipped))
    }

    pub(super) fn aborter(&self) -> usize {
        let is_absent = matches!(self.injected, InjectedFault::MissingRankAndAbort { .. });
        (self.faulty_rank + usize::from(is_absent)) % self.spec.ranks
    }
}
