//! A job's tensors on every rank's device, and the check of what a call did to them.

use std::collections::BTreeMap;

use allfuse::{Call, DeviceAddress, Plan, Result};
use allfuse_reference::{Outputs, Problem, Tensor};
use itertools::Itertools;

use super::{
    Buffers, Download, GUARD_BYTES, Group, Home, Job, Mode, POISON, Rank, Role, STRATEGIES, aside,
};

pub struct Staged {
    job: Job,
    ranks: Vec<Buffers<Role>>,
}

impl Staged {
    pub fn new(group: &Group, job: &Job) -> Self {
        let mut staged = aside(job.problem.inputs[0].len(), || {
            let bare = Self { job: job.clone(), ranks: Vec::new() };
            Self { ranks: (0..group.size()).map(|rank| bare.lay_out(rank)).collect(), ..bare }
        });
        group.ranks.iter().for_each(|rank| staged.ranks[rank.index].upload(rank));
        staged
    }

    /// Fills the tensors again, at the same addresses, with other values of the same shape.
    pub fn reload(&mut self, problem: Problem) {
        self.job.problem = problem;
        for rank in 0..self.ranks.len() {
            let contents = self.lay_out(rank);
            self.ranks[rank].reload(contents);
        }
    }

    /// Fills one tensor with NaNs on every rank.
    pub fn poison(&mut self, role: Role) {
        self.ranks.iter_mut().for_each(|buffers| buffers.poison(role));
    }

    /// Null for a tensor without elements, as an idle rank passes it.
    pub fn address(&self, rank: usize, role: Role) -> DeviceAddress {
        if self.bytes(role) == 0 { 0 } else { self.ranks[rank].address(role) + self.guard() as u64 }
    }

    pub fn bytes(&self, role: Role) -> usize {
        self.ranks[0].bytes(role) - 2 * self.guard()
    }

    pub fn call(&self, rank: usize) -> Call {
        self.job.call(|role| self.address(rank, role))
    }

    pub fn launch(&self, rank: &Rank) -> Result<()> {
        if let Some((_, delay)) = self.job.straggler.filter(|&(late, _)| late == rank.index) {
            rank.delay(delay)?;
        }
        rank.launch(&self.call(rank.index))
    }

    /// Returns the outputs, which must meet the contract with the same bits on every rank.
    pub fn verify(&self) -> Outputs {
        let job = &self.job;
        let found = Vec::from_iter((0..self.ranks.len()).map(|rank| self.ranks[rank].download()));
        aside(job.problem.inputs[0].len(), || {
            let mut ranks =
                found.into_iter().enumerate().map(|(rank, it)| self.outputs_in(rank, it));
            let (expected, first) = (job.problem.solve(), ranks.next().unwrap());
            expected.check(&first).unwrap_or_else(|mismatch| panic!("{job:?}: rank 0: {mismatch}"));
            if let Some((at, other)) = ranks.find_position(|other| !other.same_bits(&first)) {
                let verdict = expected.check(&other);
                panic!("{job:?}: rank {} differs from rank 0: {verdict:?}", at + 1);
            }
            first
        })
    }

    /// Returns one rank's outputs. Every other byte must be as it was staged.
    pub fn read(&self, rank: usize) -> Outputs {
        self.outputs_in(rank, self.ranks[rank].download())
    }

    fn outputs_in(&self, rank: usize, mut found: Download) -> Outputs {
        let (job, buffers) = (&self.job, &self.ranks[rank]);
        let mut take = |role| {
            let tensor = self.guard()..self.guard() + self.bytes(role);
            Tensor::from_bytes(
                job.problem.format(),
                buffers.take_output(&mut found, role, [tensor]),
            )
        };
        let [total, normed] = job.destinations().map(|role| role.map(&mut take));
        if let Some(role) = buffers.stray_write(&found) {
            panic!("{job:?}: rank {rank} has a stray write at {role:?}");
        }
        Outputs { total, normed }
    }

    /// What a rank's tensors hold before the call. Unwritten outputs are NaN.
    fn lay_out(&self, rank: usize) -> Buffers<Role> {
        let input = self.job.problem.inputs[rank].bytes();
        let (guard, unwritten) = (vec![POISON; self.guard()], vec![POISON; input.len()]);
        let mut tensors = vec![(Role::Input, input), (Role::Total, &unwritten)];
        if let Some(norm) = &self.job.problem.norm {
            tensors.extend([(Role::Weight, norm.weight.bytes()), (Role::Normed, &unwritten)]);
            tensors.extend(norm.residual.iter().map(|tensor| (Role::Residual, tensor.bytes())));
        }
        let home = |role| match role {
            Role::Input if self.job.registered => Home::Registered,
            _ if self.job.guarded => Home::Any,
            _ => Home::Own,
        };
        Buffers::new(
            tensors
                .into_iter()
                .map(|(role, bytes)| (role, home(role), [&guard, bytes, &guard].concat())),
        )
    }

    fn guard(&self) -> usize {
        if self.job.guarded { GUARD_BYTES } else { 0 }
    }
}

impl Group {
    pub fn plans(&self, job: &Job) -> Vec<Plan> {
        self.communicator().plans(&self.call_to_plan(job)).unwrap()
    }

    /// The planner asks only whether the input is registered or replaced, so most jobs need no tensors.
    fn call_to_plan(&self, job: &Job) -> Call {
        match job.registered {
            true => Staged::new(self, job).call(0),
            false => job.call(|role| (role as u64 + 1) << 40),
        }
    }

    /// Whether the job's plan [is worth running](Self::is_worth_running).
    pub fn is_worthwhile(&self, job: &Job) -> bool {
        self.is_worth_running(self.communicator().plan(&self.call_to_plan(job)).unwrap())
    }

    /// The job with each strategy that is worthwhile.
    pub fn on_each_strategy(&self, job: &Job) -> Vec<Job> {
        let jobs = aside(job.problem.inputs[0].len(), || STRATEGIES.map(|it| job.using(it)));
        jobs.into_iter().filter(|job| self.is_worthwhile(job)).collect()
    }

    /// The job with a plan of each path that it can take.
    pub fn on_each_path(&self, job: &Job) -> Vec<Job> {
        let first_plans: BTreeMap<_, _> =
            self.plans(job).into_iter().rev().map(|plan| (super::path(plan), plan)).collect();
        first_plans.into_values().map(|plan| Job { plan: Some(plan), ..job.clone() }).collect()
    }

    /// Runs a job and holds every rank's outputs to the contract.
    pub fn run(&self, job: &Job) -> Outputs {
        self.run_all(Mode::Eager, std::slice::from_ref(job)).remove(0)
    }

    /// Launches jobs back to back, and holds every rank's outputs to the contract.
    pub fn run_all(&self, mode: Mode, jobs: &[Job]) -> Vec<Outputs> {
        let staged: Vec<_> = jobs.iter().map(|job| Staged::new(self, job)).collect();
        self.perform(mode, staged.len(), |rank, step| staged[step].launch(rank));
        staged.iter().map(Staged::verify).collect()
    }
}
