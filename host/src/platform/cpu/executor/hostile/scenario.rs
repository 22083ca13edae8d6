//! What a seed stands for: ranks, a few mixed calls, perhaps a mishap, and what must come of it.

use std::collections::HashMap;
use std::time::Duration;

use allfuse_reference::{Format, Problem};
use fastrand::Rng;

use super::job::{Job, Seat, Staged, plans};
use super::simulation::Simulation;
use super::team::{MAX_CALLS, Make, TIMEOUT, Team};
use super::temper::any_magnitude;
use crate::{CallInfo, Fault};

/// The packs of a call times the pairs of ranks, which is what its simulation costs.
const BUDGET: usize = 1200;
const FREEZE: Duration = TIMEOUT.saturating_mul(2);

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
    /// Every rank deals its calls to two streams that nothing orders.
    TwoStreams,
    /// Every GPU holds fewer blocks than the planner verified, but at least a cluster.
    Crowding,
}

#[derive(Debug)]
pub(super) struct Scenario {
    pub make: Make,
    pub jobs: Vec<Job>,
    pub mishap: Mishap,
    victim: usize,
    fateful_call: usize,
    /// Often just short of where the header's number or the host's counter wraps.
    first_number: u32,
    seed: u64,
}

/// Teams take long to connect, and no simulation changes one.
#[derive(Default)]
pub(super) struct Teams(HashMap<Make, Team>);

impl Teams {
    fn get(&mut self, make: Make) -> &Team {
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
        let jobs: Vec<_> = (0..rng.usize(3..=MAX_CALLS)).map(|_| job(rng)).collect();
        let fateful_call = rng.usize(..jobs.len());
        let mishap = match rng.usize(..if ranks > 1 { 22 } else { 1 }) {
            1 => Mishap::Absence,
            2 => Mishap::AbortedAbsence { after_ns: any_magnitude(rng, 1 << 28) },
            3 => Mishap::Abort { after_ns: any_magnitude(rng, 1 << 22) },
            4 => Mishap::Death { after_stores: any_magnitude(rng, 1 << 11) },
            5 | 6 => Mishap::Mismatch(Box::new(job(rng))),
            7 => Mishap::OutOfStep,
            8 | 9 => Mishap::TwoStreams,
            10 => Mishap::Crowding,
            11 => Mishap::Freeze { after_stores: any_magnitude(rng, 1 << 11) },
            _ => Mishap::None,
        };
        let identity =
            |job: &Job| (job.shape(), job.problem.norm.is_some(), job.plan, job.registered);
        let mishap = match mishap {
            Mishap::Mismatch(other) if identity(&other) == identity(&jobs[fateful_call]) => {
                Mishap::OutOfStep
            }
            mishap => mishap,
        };
        let first_number = rng.choice([7, 1 << 31, 0u32]).unwrap().wrapping_sub(rng.u32(1..4));
        let (victim, seed) = (rng.usize(..ranks), rng.u64(..));
        Self { make, jobs, mishap, victim, fateful_call, first_number, seed }
    }

    /// Tiny calls of two rounds on two streams of one rank: cheap enough to try many times for the
    /// moment at which a block passes its channel on while another is looking at it.
    pub(super) fn race(seed: u64, teams: &mut Teams) -> Self {
        let make = Make { ranks: 1, multicast: false, sm_count: 1 };
        let problem = Problem::random(Format::F32, 1, 2, 4, seed);
        let plan = plans(teams.get(make), &problem)[0];
        let (jobs, mishap) = (vec![Job::new(problem, plan); 2], Mishap::TwoStreams);
        Self { make, jobs, mishap, victim: 0, fateful_call: 0, first_number: 0, seed }
    }

    /// Panics unless it ends as it must. Returns the faults that the ranks report.
    pub(super) fn run(&self, teams: &mut Teams) -> Vec<Fault> {
        let team = teams.get(self.make);
        let (mut simulation, staged) = self.stage(team);
        let elapsed = simulation.run();
        // However many calls are queued, only one waits for its deadline.
        let waits = match self.mishap {
            Mishap::Absence | Mishap::Death { .. } | Mishap::TwoStreams | Mishap::Crowding => {
                TIMEOUT
            }
            Mishap::Freeze { .. } => FREEZE,
            _ => Duration::ZERO,
        };
        let longest = waits + Duration::from_secs(1);
        assert!(elapsed < longest, "waits ran to their deadline: it took {elapsed:?}");

        let expected: Vec<_> = self.jobs.iter().map(|job| job.problem.solve()).collect();
        let mut faults = Vec::new();
        for rank in (0..self.make.ranks).filter(|&rank| !simulation.gpus[rank].is_dead()) {
            let fault = team.fault(rank, &simulation.memory);
            let is_doomed = self.is_certain() && staged[rank].len() > self.fateful_call;
            let is_fitting = fault.as_ref().map_or(!is_doomed, |fault| self.explains(fault));
            assert!(is_fitting, "rank {rank} reports {fault:?}");
            for (call, &staged) in staged[rank].iter().enumerate() {
                let outputs = self.job(rank, call).outputs(staged, &simulation.memory);
                let is_before = call < self.fateful_call;
                let verdict = if is_doomed && !is_before {
                    assert!(outputs.are_all_nan(), "rank {rank} returns numbers from call {call}");
                    Ok(())
                } else if fault.is_none() || matches!(self.mishap, Mishap::Absence) {
                    expected[call].check(&outputs)
                } else {
                    expected[call].check_right_or_nan(&outputs)
                };
                verdict.unwrap_or_else(|wrong| panic!("rank {rank}, call {call}: {wrong}"));
            }
            faults.extend(fault);
        }
        faults
    }

    fn stage(&self, team: &Team) -> (Simulation, Vec<Vec<Staged>>) {
        let mut rng = Rng::with_seed(self.seed);
        let (mut gpus, mut atlas) = team.begin(self.first_number);
        let mut staged = vec![Vec::new(); gpus.len()];
        for call in 0..self.jobs.len() {
            let is_second = call == 1 || call > 1 && rng.bool();
            let stream = usize::from(matches!(self.mishap, Mishap::TwoStreams) && is_second);
            for (rank, gpu) in gpus.iter_mut().enumerate() {
                match self.mishap {
                    _ if rank != self.victim || call < self.fateful_call => {}
                    Mishap::Absence | Mishap::AbortedAbsence { .. } => continue,
                    Mishap::OutOfStep => {
                        team.ranks[rank].communicator.set_next_call(self.number(rank, call));
                    }
                    _ => {}
                }
                let seat = Seat { rank, stream, call };
                staged[rank].push(self.job(rank, call).queue(team, seat, gpu, &mut atlas));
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

    /// Whether the fateful call cannot succeed in any schedule.
    fn is_certain(&self) -> bool {
        use Mishap::*;
        matches!(self.mishap, Absence | AbortedAbsence { .. } | Mismatch(_) | OutOfStep)
    }

    fn explains(&self, fault: &Fault) -> bool {
        use Mishap::*;
        match (&self.mishap, fault) {
            (Absence, Fault::Timeout { rank, call, missing }) => {
                *missing == [self.victim] && self.is_call(*rank, self.fateful_call, call)
            }
            // A rank that has finished its last call does not answer the roll call either.
            (Death { .. }, Fault::Timeout { missing, .. }) => missing.contains(&self.victim),
            (Abort { .. } | AbortedAbsence { .. }, Fault::Aborted { rank }) => {
                *rank == self.aborter()
            }
            (Mismatch(_) | OutOfStep, Fault::Mismatch { rank, call, peer, peer_call }) => {
                [*rank, *peer].contains(&self.victim)
                    && self.is_call(*rank, self.fateful_call, call)
                    && self.is_call(*peer, self.fateful_call, peer_call)
            }
            (TwoStreams, Fault::Mismatch { .. } | Fault::Overlap { .. }) => true,
            (TwoStreams | Crowding | Freeze { .. }, Fault::Timeout { .. }) => true,
            _ => false,
        }
    }

    fn is_call(&self, rank: usize, call: usize, info: &CallInfo) -> bool {
        let (job, number) = (self.job(rank, call), self.number(rank, call) % (1 << 31));
        (info.number, info.shape, info.plan) == (number, job.shape(), job.plan)
    }

    fn job(&self, rank: usize, call: usize) -> &Job {
        match &self.mishap {
            Mishap::Mismatch(other) if (rank, call) == (self.victim, self.fateful_call) => other,
            _ => &self.jobs[call],
        }
    }

    fn number(&self, rank: usize, call: usize) -> u32 {
        let has_skipped = matches!(self.mishap, Mishap::OutOfStep) && rank == self.victim;
        self.first_number.wrapping_add(call as u32 + u32::from(has_skipped))
    }

    fn aborter(&self) -> usize {
        let is_absent = matches!(self.mishap, Mishap::AbortedAbsence { .. });
        (self.victim + usize::from(is_absent)) % self.make.ranks
    }
}
