//! What must come of a scenario.

use std::time::Duration;

use super::scenario::{BAD_INDEX, FREEZE, Mishap, Scenario, Teams};
use super::team::TIMEOUT;
use crate::{CallInfo, Fault};

impl Scenario {
    /// Panics unless it ends as it must. Returns the faults that the ranks report.
    pub(super) fn run(&self, teams: &mut Teams) -> Vec<Fault> {
        let team = teams.get(self.make);
        let (mut simulation, staged) = self.stage(team);
        let elapsed = simulation.run();
        let longest = self.longest_wait() + Duration::from_secs(1);
        assert!(elapsed < longest, "waits ran to their deadline: it took {elapsed:?}");

        let expected: Vec<_> = self.jobs.iter().map(|job| job.fusion.solve()).collect();
        let mut faults = Vec::new();
        for rank in (0..self.make.ranks).filter(|&rank| !simulation.gpus[rank].is_dead()) {
            let fault = team.fault(rank, &simulation.memory);
            let is_doomed = self.is_certain() && staged[rank].len() > self.fateful_call;
            let must_fail = is_doomed || matches!(self.mishap, Mishap::BadIndex(_));
            let is_fitting = fault.as_ref().map_or(!must_fail, |fault| self.explains(fault));
            assert!(is_fitting, "rank {rank} reports {fault:?}");
            for (call, tensors) in staged[rank].iter().enumerate() {
                let outputs = tensors.outputs(&self.job(rank, call).fusion, &simulation.memory);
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

    /// However many calls are queued, only one waits for its deadline.
    fn longest_wait(&self) -> Duration {
        use Mishap::*;
        match self.mishap {
            Absence | Death { .. } | TwoStreams | Intrusion | Crowding => TIMEOUT,
            Freeze { .. } => FREEZE,
            _ => Duration::ZERO,
        }
    }

    /// Whether no row of the fateful call can succeed in any schedule.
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
            (BadIndex(_), Fault::ExpertIndex { rank, call, index, .. }) => {
                (*rank, *index) == (self.victim, BAD_INDEX)
                    && self.is_call(*rank, self.fateful_call, call)
            }
            (TwoStreams | Intrusion, Fault::Mismatch { .. } | Fault::Overlap { .. }) => true,
            (TwoStreams | Intrusion | Crowding | Freeze { .. }, Fault::Timeout { .. }) => true,
            _ => false,
        }
    }

    fn is_call(&self, rank: usize, call: usize, info: &CallInfo) -> bool {
        let (job, number) = (self.job(rank, call), self.number(rank, call) % (1 << 31));
        (info.number, info.shape, info.pattern, info.plan)
            == (number, job.shape(), job.pattern(), job.plan)
    }
}
