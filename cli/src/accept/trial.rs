//! Every path on one transport.

use allfuse::harness::each_on_a_thread;
use allfuse::{Collective, Config, Error, Plan, Shape};
use allfuse_reference::Format;
use anyhow::{Context, Result, anyhow, ensure};
use fastrand::Rng;
use itertools::iproduct;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::rates;
use super::report::{Findings, PathResult, Rates, Verdict};
use super::workload::{INPUTS, Workload};
use crate::job::{Job, same_bits};
use crate::task::{Task, dtype};
use crate::team::Team;

/// The calls that are made on each transport.
#[derive(Clone, Copy)]
pub struct Method {
    format: Format,
    tokens: &'static [usize],
    hidden: usize,
    /// The calls in a timed graph.
    calls: usize,
    /// The tokens of the sum that measures the link's rates.
    long_tokens: usize,
}

impl Method {
    /// On a GPU there is a decode call, and one that has more rows than the GPU has SMs.
    pub fn on_gpu(format: Format, calls: usize) -> Self {
        Self { format, tokens: &[1, 160], hidden: 4096, calls, long_tokens: 1024 }
    }

    /// The emulator gets the narrowest rows that every kernel can spread over a cluster.
    pub fn emulated(format: Format) -> Self {
        Self { format, tokens: &[2], hidden: 129 * format.per_pack(), calls: 2, long_tokens: 2 }
    }

    pub fn config(self) -> Config {
        let longest = self.tokens.iter().copied().fold(0, usize::max);
        // The inputs get twice their size, since each is rounded up to pages.
        let registered = 2 * INPUTS * longest * self.hidden * self.format.bytes();
        Config::new(dtype(self.format))
            .copy_engines()
            .max_hidden(self.hidden)
            .registered_bytes(registered)
    }

    /// Runs every path on the team, or reports why its set-up failed. All processes of the job return
    /// the same findings.
    pub fn exercise(self, team: Result<Team>, job: &mut Job) -> Findings {
        let is_unavailable = team.as_ref().is_err_and(is_unavailable);
        let (mut devices, mut paths) = (Vec::new(), Vec::new());
        let outcome = team.and_then(|mut team| {
            devices = locate(&team, job)?;
            for (&tokens, is_fused, is_registered) in
                iproduct!(self.tokens, [false, true], [false, true])
            {
                let tasks = self.tasks(job.world_size, tokens, is_fused)?;
                self.try_plans(&tasks, is_registered, &mut team, job, &mut paths)
                    .context("not every path was exercised")?;
            }
            all_right(&paths)?;
            let shape = Shape::new(self.long_tokens, self.hidden, dtype(self.format));
            let rates = job.despite_pauses(&mut team, |team| rates::measure(team, shape));
            let rates =
                together(job, rates.as_ref().copied()).context("measuring the link's rates")?;
            Ok(rates.into_iter().reduce(Rates::least))
        });
        let rates = outcome.as_ref().ok().copied().flatten();
        let result = match outcome {
            Ok(_) => Verdict::Ok,
            Err(_) if is_unavailable => Verdict::Unavailable,
            Err(_) => Verdict::Failed,
        };
        Findings {
            result,
            reason: outcome.err().map(|error| format!("{error:#}")),
            devices,
            paths,
            rates,
        }
    }

    /// One kind of call, on each of the inputs.
    fn tasks(self, ranks: usize, tokens: usize, is_fused: bool) -> Result<Vec<Task>> {
        each_on_a_thread(0..INPUTS as u64, |seed| {
            let (kind, rng) = (Collective::AllReduce.into(), &mut Rng::with_seed(seed));
            let mut task = Task::random(kind, self.format, tokens, vec![self.hidden; ranks], rng);
            if is_fused {
                task.add_norm(rng);
            }
            Ok(task)
        })
    }

    /// Adds a result for each kind of plan. Wrong outputs do not stop it, but a fault or a driver's error does.
    fn try_plans(
        self,
        tasks: &[Task],
        is_registered: bool,
        team: &mut Team,
        job: &mut Job,
        paths: &mut Vec<PathResult>,
    ) -> Result<()> {
        let pattern = if tasks[0].norm.is_some() { "fused" } else { "plain" };
        let call =
            format!("{pattern}, {}{}", tasks[0], if is_registered { ", registered" } else { "" });
        // SAFETY: the team outlives this function.
        let workload = unsafe { Workload::new(team, tasks, is_registered) };
        together(job, workload.as_ref().map(drop)).with_context(|| call.clone())?;
        let mut workload = workload?;
        let plans = one_of_each_kind(team, &workload)?;
        ensure!(!plans.is_empty(), "{call} has no plan");
        for plan in plans {
            let ran = job.despite_pauses(team, |team| workload.run(team, plan, self.calls));
            let micros = together(job, ran.as_ref().copied());
            let micros = micros.with_context(|| format!("{call}, {plan}"))?;
            let digests = together(job, workload.judge(team).as_ref().copied());
            let wrong = digests.and_then(|digests| same_bits(&digests)).err();
            paths.push(PathResult {
                call: call.clone(),
                plan: plan.to_string(),
                result: if wrong.is_some() { Verdict::Failed } else { Verdict::Ok },
                reason: wrong.map(|error| format!("{error:#}")),
                us: micros.into_iter().fold(0.0, f64::max),
            });
        }
        Ok(())
    }
}

/// False for a transport that was set up and then failed its self-test: that one exists, and is wrong.
fn is_unavailable(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Unavailable { reason, .. }) if !reason.contains("self-test"))
}

/// Each rank's device and host.
fn locate(team: &Team, job: &mut Job) -> Result<Vec<String>> {
    let names = rustix::system::uname();
    let host = names.nodename().to_string_lossy();
    let mine = team.ranks.iter().map(|rank| format!("{}, on {host}", rank.communicator.device()));
    Ok(job.gather(&mine.collect::<Vec<_>>())?.concat())
}

/// Gathers every process's value. If some failed, all return the first of their errors.
fn together<T: Serialize + DeserializeOwned>(
    job: &mut Job,
    mine: Result<T, &anyhow::Error>,
) -> Result<Vec<T>> {
    let mine = mine.map_err(|error| format!("{error:#}"));
    match (job.gather(&mine), mine) {
        (Ok(all), _) => all.into_iter().map(|one| one.map_err(|cause| anyhow!(cause))).collect(),
        (Err(_), Err(cause)) => Err(anyhow!(cause)),
        (Err(error), Ok(_)) => Err(error),
    }
}

/// One plan of each [`kind`]: that which its strategy would choose, or else one with a middling grid.
fn one_of_each_kind(team: &Team, workload: &Workload) -> Result<Vec<Plan>> {
    let (communicator, call) = (team.communicator(), workload.call());
    let mut plans = communicator.plans(&call)?;
    plans.sort_by_cached_key(kind);
    let choose = |plans: &[Plan]| {
        let chosen = communicator.plan(&call.strategy(plans[0].strategy())).ok();
        chosen.filter(|chosen| plans.contains(chosen)).unwrap_or(plans[plans.len() / 2])
    };
    Ok(plans.chunk_by(|one, next| kind(one) == kind(next)).map(choose).collect())
}

/// Plans of one kind run the same code: the path, which a plan prints before its grid, the packs
/// that a thread carries, and whether blocks share a row.
fn kind(plan: &Plan) -> (String, usize, bool) {
    let text = plan.to_string();
    let path = text.split_once(" on ").map_or(&*text, |(path, _)| path);
    (path.into(), plan.packs_per_thread(), plan.cluster_size() > 1)
}

fn all_right(paths: &[PathResult]) -> Result<()> {
    let mut wrong = paths.iter().filter_map(|path| Some((path, path.reason.as_ref()?)));
    let Some((PathResult { call, plan, .. }, reason)) = wrong.next() else { return Ok(()) };
    let (count, all) = (1 + wrong.count(), paths.len());
    Err(anyhow!("{count} of {all} paths were wrong, first {call}, {plan}: {reason}"))
}
