//! The tensors of one kind of call, on which each plan is run, timed and judged.

use std::hash::{DefaultHasher, Hasher};

use allfuse::harness::{MOST_COPIED_CALLS, each_on_a_thread};
use allfuse::{Call, Plan};
use anyhow::Result;
use fastrand::Rng;

use crate::task::{Judge, Staged, Task};
use crate::team::{Rank, Team};

/// Two inputs are for direct launches and two for a graph, so that neither hides the other's mistake.
pub const INPUTS: usize = 4;

pub struct Workload<'a> {
    samples: Vec<Sample<'a>>,
    rng: Rng,
}

/// One input, staged on each rank of the team.
struct Sample<'a> {
    staged: Vec<Staged>,
    /// The judge keeps the first right outputs, so no later plan may change a bit of them.
    judge: Judge<'a>,
}

impl<'a> Workload<'a> {
    /// # Safety
    /// The workload must be dropped before the team.
    pub unsafe fn new(team: &Team, tasks: &'a [Task], is_registered: bool) -> Result<Self> {
        let sample = |(task, judge)| {
            // SAFETY: the caller's promise.
            Ok(Sample { staged: unsafe { Staged::on_team(team, task, is_registered) }?, judge })
        };
        let samples = tasks.iter().zip(each_on_a_thread(tasks, Judge::new)?).map(sample);
        Ok(Self { samples: samples.collect::<Result<_>>()?, rng: Rng::with_seed(0) })
    }

    /// One of the calls, to plan with.
    pub fn call(&self) -> Call {
        self.samples[0].staged[0].call()
    }

    /// Launches two calls, which bring the ranks into step, then replays a graph of `calls`.
    /// Returns the microseconds that a replayed call took on the team's slowest rank.
    pub fn run(&mut self, team: &Team, plan: Plan, calls: usize) -> Result<f64> {
        let calls = if plan.uses_copy_engines() { MOST_COPIED_CALLS } else { calls };
        // In a fixed order, what an earlier plan left in the workspace could pass for this one's.
        self.rng.shuffle(&mut self.samples);
        self.samples.iter_mut().flat_map(|sample| &mut sample.staged).try_for_each(Staged::wipe)?;
        let (direct, replayed) = self.samples.split_at(INPUTS / 2);
        let launch = |index: usize, rank: &Rank, samples: &[Sample], count| {
            let mut samples = samples.iter().cycle().take(count);
            samples.try_for_each(|sample| sample.staged[index].launch(rank, |call| call.plan(plan)))
        };
        let graphs = team.capture(|index, rank| launch(index, rank, replayed, calls))?;
        // SAFETY: the captured calls' tensors outlive this wait for them.
        let micros =
            unsafe { team.time(&graphs, |index, rank| launch(index, rank, direct, direct.len())) }?;
        Ok(micros / calls as f64)
    }

    /// Holds the last run's outputs to the reference, and returns a digest of them.
    pub fn judge(&mut self, team: &Team) -> Result<u64> {
        let mut digest = DefaultHasher::new();
        for Sample { staged, judge } in &mut self.samples {
            digest.write_u64(judge.check_team(team, staged)?);
        }
        Ok(digest.finish())
    }
}
