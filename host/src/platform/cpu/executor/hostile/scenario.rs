//! What a seed stands for: ranks, a few mixed calls, and perhaps a mishap.

use std::collections::HashMap;
use std::time::Duration;

use allfuse_reference::{Format, Problem};
use fastrand::Rng;

use super::job::{Job, plans};
use super::simulation::Simulation;
use super::team::{MAX_CALLS, Make, TIMEOUT, Team};
use super::temper::any_magnitude;
use super::tensors::{Seat, Tensors};
use crate::plan::Path;

/// The packs of a call times the pairs of ranks, which is what its simulation costs.
const BUDGET: usize = 1200;
pub(super) const BAD_INDEX: i32 = 1000;
pub(super) const FREEZE: Duration = TIMEOUT.saturating_mul(2);

#[derive(Clone, Debug)]
pub(super) enum Mishap {
    None,
    /// The victim makes neither the fateful call nor any later one.
    Absence,
    /// The same, and the next rank's host aborts meanwhile.
    AbortedAbsence {
        after_ns: u64,
    },
    /// The victim's host aborts although all is well.
    Abort {
        after_ns: u64,
    },
    /// The victim stops in the middle of whatever it is doing.
    Death {
        after_stores: u64,
    },
    /// The same, but it goes on once the others have given up on it.
    Freeze {
        after_stores: u64,
    },
    /// The victim makes another call in place of the fateful one.
    Mismatch(Box<Job>),
    /// The victim's calls have other numbers from the fateful one on.
    OutOfStep,
    /// In the victim's fateful call, which is this one, an index names no row of the experts.
    BadIndex(Box<Job>),
    /// Every rank deals its calls to two streams that nothing orders.
    TwoStreams,
    /// The victim alone makes the last call, on a second stream.
    Intrusion,
    /// Every GPU holds fewer blocks than the planner verified, but at least a cluster.
    Crowding,
}

#[derive(Debug)]
pub(super) struct Scenario {
    pub make: Make,
    pub jobs: Vec<Job>,
    pub mishap: Mishap,
    pub victim: usize,
    pub fateful_call: usize,
    /// Often just short of where the header's number or the host's counter wraps.
    first_number: u32,
    seed: u64,
}

/// Teams take long to connect, and no simulation changes one.
#[derive(Default)]
pub(super) struct Teams(HashMap<Make, Team>);

impl Teams {
    pub(super) fn get(&mut self, make: Make) -> &Team {
        self.0.entry(make).or_insert_with(|| Team::connect(make))
    }
}

impl Scenario {
    pub(super) fn new(seed: u64, teams: &mut Teams) -> Self {
        let rng = &mut Rng::with_seed(seed);
        // Beyond 8 ranks a thread polls in batches, and beyond 32 a control lane has two peers.
        let (ranks, sm_count) = match rng.usize(..200) {
            0 => (33, 4),
            1..20 => (rng.choice([1, 5, 8, 9]).unwrap(), 2),
            _ => (rng.choice([2, 2, 3, 3, 4]).unwrap(), rng.choice([1, 2, 2, 4, 8]).unwrap()),
        };
        let make = Make { ranks, multicast: rng.bool(), sm_count };
        let team = teams.get(make);
        let job = |rng: &mut Rng| Job::random(team, (BUDGET / (ranks * ranks)).max(3), rng);
        let mut jobs: Vec<_> = (0..rng.usize(3..=MAX_CALLS)).map(|_| job(rng)).collect();
        let (victim, fateful_call) = (rng.usize(..ranks), rng.usize(..jobs.len()));
        let mishap = match rng.usize(..if ranks > 1 { 24 } else { 1 }) {
            1 => Mishap::Absence,
            2 => Mishap::AbortedAbsence { after_ns: any_magnitude(rng, 1 << 28) },
            3 => Mishap::Abort { after_ns: any_magnitude(rng, 1 << 22) },
            4 => Mishap::Death { after_stores: any_magnitude(rng, 1 << 11) },
            5 | 6 => Mishap::Mismatch(Box::new(job(rng))),
            7 => Mishap::OutOfStep,
            8 | 9 => Mishap::TwoStreams,
            10 => Mishap::Crowding,
            11 => Mishap::Freeze { after_stores: any_magnitude(rng, 1 << 11) },
            12 if jobs[fateful_call].shape().tokens > 0 => {
                jobs[fateful_call] = Job::routed(team, jobs[fateful_call].fusion.clone(), rng);
                let mut bad = jobs[fateful_call].clone();
                let indices = bad.fusion.experts[victim].indices.as_mut().unwrap();
                *rng.choice(indices.iter_mut()).unwrap() = BAD_INDEX;
                Mishap::BadIndex(Box::new(bad))
            }
            13 => Mishap::Intrusion,
            _ => Mishap::None,
        };
        let identity = |job: &Job| (job.shape(), job.pattern(), job.plan, job.registered);
        let mishap = match mishap {
            Mishap::Mismatch(other) if identity(&other) == identity(&jobs[fateful_call]) => {
                Mishap::OutOfStep
            }
            mishap => mishap,
        };
        let first_number = rng.choice([7, 1 << 31, 0u32]).unwrap().wrapping_sub(rng.u32(1..4));
        Self { make, jobs, mishap, victim, fateful_call, first_number, seed: rng.u64(..) }
    }

    /// Tiny calls of two rounds on two streams of one rank: cheap enough to try many times for the
    /// moment at which a block passes its channel on while another is looking at it.
    pub(super) fn race(seed: u64, teams: &mut Teams) -> Self {
        let make = Make { ranks: 1, multicast: false, sm_count: 1 };
        let problem = Problem::random(Format::F32, 1, 2, 4, seed);
        Self::intrusion(make, vec![Job::small(teams.get(make), problem, Path::OneShot); 2], seed)
    }

    /// Rank 0's second stream stops its first, whose registered input rank 1 may still be pulling.
    pub(super) fn withdrawal(seed: u64, teams: &mut Teams) -> Self {
        let make = Make { ranks: 2, multicast: false, sm_count: 1 };
        let team = teams.get(make);
        // A cache line for each rank to add.
        let problem = Problem::random(Format::F32, 2, 1, 36, seed).plain();
        let in_place = seed.is_multiple_of(2);
        let path = if in_place { Path::PullTwoStage } else { Path::PullOneStage };
        let pull = Job { registered: true, in_place, ..Job::small(team, problem.clone(), path) };
        Self::intrusion(make, vec![pull, Job::small(team, problem, Path::OneShot)], seed)
    }

    /// Posted calls on one channel, whose tiles shrink and grow.
    pub(super) fn changing_tiles(seed: u64, teams: &mut Teams) -> Self {
        let make = Make { ranks: 2, multicast: false, sm_count: 1 };
        let (team, rng) = (teams.get(make), &mut Rng::with_seed(seed));
        let job = |_| {
            let hidden = 8 * rng.choice([8, 130]).unwrap();
            let fusion =
                Problem::random(Format::Bf16, 2, rng.usize(1..=2), hidden, rng.u64(..)).into();
            let mut plans = plans(team, &fusion);
            plans.retain(|plan| plan.variant.path().is_posted() && plan.cluster_size() == 1);
            Job::new(fusion, rng.choice(plans).unwrap())
        };
        Self {
            mishap: Mishap::None,
            ..Self::intrusion(make, (0..MAX_CALLS).map(job).collect(), seed)
        }
    }

    fn intrusion(make: Make, jobs: Vec<Job>, seed: u64) -> Self {
        let mishap = Mishap::Intrusion;
        Self { make, jobs, mishap, victim: 0, fateful_call: 0, first_number: 0, seed }
    }

    pub(super) fn stage(&self, team: &Team) -> (Simulation, Vec<Vec<Tensors>>) {
        let mut rng = Rng::with_seed(self.seed);
        let (mut gpus, mut atlas) = team.begin(self.first_number);
        let mut staged = vec![Vec::new(); gpus.len()];
        for call in 0..self.jobs.len() {
            let is_second = call == 1 || call > 1 && rng.bool();
            let intrudes = matches!(self.mishap, Mishap::Intrusion) && call + 1 == self.jobs.len();
            let is_dealt = matches!(self.mishap, Mishap::TwoStreams) && is_second;
            let stream = usize::from(intrudes || is_dealt);
            for (rank, gpu) in gpus.iter_mut().enumerate() {
                match self.mishap {
                    _ if intrudes && rank != self.victim => continue,
                    _ if rank != self.victim || call < self.fateful_call => {}
                    Mishap::Absence | Mishap::AbortedAbsence { .. } => continue,
                    Mishap::OutOfStep => {
                        team.ranks[rank].communicator.set_next_call(self.number(rank, call));
                    }
                    _ => {}
                }
                let (job, seat) = (self.job(rank, call), Seat { rank, stream, call });
                staged[rank].push(Tensors::queue(job, team, seat, gpu, &mut atlas));
            }
        }
        // Room to spare lets more launches overlap.
        gpus.iter_mut().for_each(|gpu| gpu.room *= rng.u32(1..=3));
        match self.mishap {
            Mishap::Death { after_stores } => gpus[self.victim].stores_to_live = after_stores,
            Mishap::Freeze { after_stores } => {
                gpus[self.victim].freeze = Some((after_stores, FREEZE))
            }
            Mishap::Crowding => gpus.iter_mut().for_each(|gpu| {
                gpu.room = gpu.kernels().map(|it| it.shape.cluster_size).max().unwrap();
            }),
            _ => {}
        }
        let mut simulation = Simulation::new(gpus, atlas, rng);
        if let Mishap::Abort { after_ns } | Mishap::AbortedAbsence { after_ns } = self.mishap {
            let rank = self.aborter();
            simulation.abort_at(after_ns, rank, team.ranks[rank].communicator.monitor());
        }
        (simulation, staged)
    }

    pub(super) fn job(&self, rank: usize, call: usize) -> &Job {
        match &self.mishap {
            Mishap::Mismatch(other) | Mishap::BadIndex(other)
                if (rank, call) == (self.victim, self.fateful_call) =>
            {
                other
            }
            _ => &self.jobs[call],
        }
    }

    pub(super) fn number(&self, rank: usize, call: usize) -> u32 {
        let has_skipped = matches!(self.mishap, Mishap::OutOfStep) && rank == self.victim;
        self.first_number.wrapping_add(call as u32 + u32::from(has_skipped))
    }

    pub(super) fn aborter(&self) -> usize {
        let is_absent = matches!(self.mishap, Mishap::AbortedAbsence { .. });
        (self.victim + usize::from(is_absent)) % self.make.ranks
    }
}
