//! The outputs and faults that a scenario must end with.

use std::time::Duration;

use super::{BAD_INDEX, FREEZE, InjectedFault, Scenario};
use crate::verifier::workload::job::Job;
use crate::verifier::workload::world::{TIMEOUT, World};
use crate::{Arch, CallInfo, Fault, Release};

impl Scenario {
    /// Simulates it, and panics at a wrong outcome. Returns the faults that the ranks report.
    pub(crate) fn run(&self) -> Vec<Fault> {
        let world = &World::lease(self.spec);
        let (mut simulation, staged) = self.stage(world);
        let elapsed = simulation.run();
        let longest = self.longest_wait() + Duration::from_secs(1);
        assert!(elapsed < longest, "waits ran to their deadline: it took {elapsed:?}");
        let is_ahead = self.releases_late() && simulation.has_released_ahead;
        assert!(!is_ahead, "the next kernel may take the SMs of a peer that has not started");

        let mut faults = Vec::new();
        for rank in (0..self.spec.ranks).filter(|&rank| !simulation.gpus[rank].is_dead()) {
            let fault = world.fault(rank, &simulation.memory);
            let must_be_nan = self.always_fails() && staged[rank].len() > self.faulty_call;
            let must_fail = must_be_nan || matches!(self.injected, InjectedFault::BadIndex(_));
            let is_expected = fault.as_ref().map_or(!must_fail, |fault| self.explains(fault));
            assert!(is_expected, "rank {rank} reports {fault:?}");
            for (call, tensors) in staged[rank].iter().enumerate() {
                let (fusion, memory) = (&self.job(rank, call).fusion, &simulation.memory);
                let outputs = match fault.is_some() && self.spec.arch < Arch::Sm90 {
                    true => tensors.outputs_cut_short(fusion, memory),
                    false => tensors.outputs(fusion, memory),
                };
                let expected = || self.jobs[call].kind.solve(&self.jobs[call].fusion, rank);
                let is_before = call < self.faulty_call;
                let verdict = if must_be_nan && !is_before {
                    assert!(outputs.are_all_nan(), "rank {rank} returns numbers from call {call}");
                    Ok(())
                } else if fault.is_none() || matches!(self.injected, InjectedFault::MissingRank) {
                    expected().check(&outputs)
                } else {
                    expected().check_right_or_nan(&outputs)
                };
                verdict.unwrap_or_else(|wrong| panic!("rank {rank}, call {call}: {wrong}"));
            }
            faults.extend(fault);
        }
        faults
    }

    /// Whether nothing fails, and every kernel is a call with the late release.
    fn releases_late(&self) -> bool {
        let is_late =
            |job: &Job| job.release == Release::Late && !job.registered && job.produced.is_none();
        let is_plain = matches!(self.injected, InjectedFault::None) && self.admitted_share == 0.0;
        is_plain && self.jobs.iter().all(is_late)
    }

    /// However many calls are queued, only one waits for its deadline.
    fn longest_wait(&self) -> Duration {
        use InjectedFault::*;
        match self.injected {
            MissingRank | Crash { .. } | TwoStreams | ExtraStream | LowOccupancy => TIMEOUT,
            Freeze { .. } => FREEZE,
            _ => Duration::ZERO,
        }
    }

    /// Whether every row of the faulty call fails, whatever the schedule.
    fn always_fails(&self) -> bool {
        use InjectedFault::*;
        matches!(self.injected, MissingRank | MissingRankAndAbort { .. } | Mismatch(_) | OutOfStep)
    }

    fn explains(&self, fault: &Fault) -> bool {
        use InjectedFault::*;
        match (&self.injected, fault) {
            (MissingRank, Fault::Timeout { rank, call, missing, .. }) => {
                *missing == [self.faulty_rank] && self.is_call(*rank, self.faulty_call, call)
            }
            // The list can be longer: a rank that has finished its last call is silent too.
            (Crash { .. }, Fault::Timeout { missing, .. }) => missing.contains(&self.faulty_rank),
            (Abort { .. } | MissingRankAndAbort { .. }, Fault::Aborted { rank }) => {
                *rank == self.aborter()
            }
            (Mismatch(_) | OutOfStep, Fault::Mismatch { rank, call, peer, peer_call }) => {
                [*rank, *peer].contains(&self.faulty_rank)
                    && self.is_call(*rank, self.faulty_call, call)
                    && self.is_call(*peer, self.faulty_call, peer_call)
            }
            (BadIndex(_), Fault::ExpertIndex { rank, call, index, .. }) => {
                (*rank, *index) == (self.faulty_rank, BAD_INDEX)
                    && self.is_call(*rank, self.faulty_call, call)
            }
            (TwoStreams | ExtraStream, Fault::Mismatch { .. } | Fault::Overlap { .. }) => true,
            (TwoStreams | ExtraStream | LowOccupancy | Freeze { .. }, Fault::Timeout { .. }) => {
                true
            }
            _ => false,
        }
    }

    fn is_call(&self, rank: usize, call: usize, info: &CallInfo) -> bool {
        let expected = self.job(rank, call).info(self.number(rank, call));
        *info == CallInfo { registered_page: info.registered_page, ..expected }
    }
}
