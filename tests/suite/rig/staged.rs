//! A job's tensors on every rank's device, and the check of what a call did to them.

use std::collections::BTreeMap;

use allfuse::{Buffer, Call, DeviceAddress, Plan, Result};
use allfuse_reference::{Outputs, Problem, Tensor};
use itertools::Itertools;

use super::group::Rank;
use super::{Group, Job, Mode, Role, STRATEGIES, aside};

/// A NaN in every type. It fills guards and unwritten outputs, so reading one spoils the result.
const POISON: u8 = 0xff;
/// More than the 32 packs that a warp accesses at once. This size also leaves tensors aligned to 16 bytes and no more.
const GUARD_BYTES: usize = 33 * 16;

pub struct Staged {
    job: Job,
    ranks: Vec<BTreeMap<Role, Buffer<u8>>>,
}

impl Staged {
    pub fn new(group: &Group, job: &Job) -> Self {
        let (mut staged, images) = aside(job.problem.inputs[0].len(), || {
            let staged = Self { job: job.clone(), ranks: Vec::new() };
            let images = Vec::from_iter((0..group.size()).map(|rank| staged.images(rank)));
            (staged, images)
        });
        for (rank, images) in group.ranks.iter().zip_eq(images) {
            let upload = |(role, image): (_, Vec<u8>)| {
                (role, rank.upload(&image, job.registered && role == Role::Input))
            };
            staged.ranks.push(images.into_iter().map(upload).collect());
        }
        staged
    }

    /// Fills the tensors again, at the same addresses, with other values of the same shape.
    pub fn reload(&mut self, problem: Problem) {
        self.job.problem = problem;
        for rank in 0..self.ranks.len() {
            for (role, image) in self.images(rank) {
                self.ranks[rank].get_mut(&role).unwrap().write(&image).unwrap();
            }
        }
    }

    /// Fills one tensor with NaNs on every rank.
    pub fn poison(&mut self, role: Role) {
        for buffer in self.ranks.iter_mut().filter_map(|buffers| buffers.get_mut(&role)) {
            buffer.write(&vec![POISON; buffer.len()]).unwrap();
        }
    }

    /// Null for a tensor without elements, as an idle rank passes it.
    pub fn address(&self, rank: usize, role: Role) -> DeviceAddress {
        let start = self.ranks[rank][&role].address() + self.guard() as u64;
        if self.bytes(role) == 0 { 0 } else { start }
    }

    pub fn bytes(&self, role: Role) -> usize {
        self.ranks[0][&role].len() - 2 * self.guard()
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
        let found = Vec::from_iter((0..self.ranks.len()).map(|rank| self.download(rank)));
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
        self.outputs_in(rank, self.download(rank))
    }

    fn download(&self, rank: usize) -> BTreeMap<Role, Vec<u8>> {
        self.ranks[rank].iter().map(|(&role, buffer)| (role, buffer.read().unwrap())).collect()
    }

    fn outputs_in(&self, rank: usize, found: BTreeMap<Role, Vec<u8>>) -> Outputs {
        let (job, destinations) = (&self.job, self.job.destinations());
        let mut written = BTreeMap::new();
        for (role, mut allowed) in self.images(rank) {
            if destinations.contains(&Some(role)) {
                let tensor = self.guard()..allowed.len() - self.guard();
                let bytes = &found[&role][tensor.clone()];
                written.insert(role, Tensor::from_bytes(job.problem.format(), bytes.to_vec()));
                allowed[tensor].copy_from_slice(bytes);
            }
            assert!(found[&role] == allowed, "{job:?}: rank {rank} has a stray write at {role:?}");
        }
        let [total, normed] = destinations.map(|role| written.remove(&role?));
        Outputs { total, normed }
    }

    /// What each of a rank's buffers holds before the call.
    fn images(&self, rank: usize) -> Vec<(Role, Vec<u8>)> {
        let input = self.job.problem.inputs[rank].bytes();
        let (guard, unwritten) = (vec![POISON; self.guard()], vec![POISON; input.len()]);
        let mut tensors = vec![(Role::Input, input), (Role::Total, &unwritten)];
        if let Some(norm) = &self.job.problem.norm {
            tensors.extend([(Role::Weight, norm.weight.bytes()), (Role::Normed, &unwritten)]);
            tensors.extend(norm.residual.iter().map(|tensor| (Role::Residual, tensor.bytes())));
        }
        tensors.into_iter().map(|(role, bytes)| (role, [&guard, bytes, &guard].concat())).collect()
    }

    fn guard(&self) -> usize {
        if self.job.guarded { GUARD_BYTES } else { 0 }
    }
}

impl Rank {
    pub fn upload(&self, bytes: &[u8], is_registered: bool) -> Buffer<u8> {
        if !is_registered {
            return self.stream.upload(bytes).unwrap();
        }
        let mut buffer = self.allocate(bytes.len()).unwrap();
        buffer.write(bytes).unwrap();
        buffer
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
