//! A job's tensors on every rank's device, and the check of what a call did to them.

use std::collections::BTreeMap;

use allfuse::{Buffer, Call, DeviceAddress, Plan, Result, RmsNorm};
use allfuse_reference::{Outputs, Problem, Tensor};

use super::group::Rank;
use super::{Group, Job, Mode, Place, aside};

/// A NaN in every type. It fills guards and unwritten outputs, so reading one spoils the result.
const POISON: u8 = 0xff;
/// More than the 32 packs that a warp accesses at once. This size also leaves tensors aligned to 16 bytes and no more.
const GUARD_BYTES: usize = 33 * 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Input,
    Residual,
    Weight,
    Total,
    Normed,
}

pub struct Staged {
    job: Job,
    ranks: Vec<BTreeMap<Role, Buffer<u8>>>,
}

impl Staged {
    pub fn new(group: &Group, job: &Job) -> Self {
        let mut staged = Self { job: job.clone(), ranks: Vec::new() };
        for rank in &group.ranks {
            let upload = |(role, image): (_, Vec<u8>)| {
                if !(job.registered && role == Role::Input) {
                    return (role, rank.stream.upload(&image).unwrap());
                }
                let mut buffer = rank.allocate(image.len()).unwrap();
                buffer.write(&image).unwrap();
                (role, buffer)
            };
            staged.ranks.push(staged.images(rank.index).into_iter().map(upload).collect());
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
        let job = &self.job;
        let address = |role| self.address(rank, role);
        let [total, normed] = self.destinations().map(|role| role.map(address));
        let call = match &job.problem.norm {
            None => Call::all_reduce(job.shape(), address(Role::Input), total.unwrap()),
            Some(values) => {
                let norm = RmsNorm::new(address(Role::Weight), normed.unwrap());
                let norm = norm.eps(values.eps).weight_bias(values.weight_bias);
                let residual = values.residual.as_ref().map(|_| address(Role::Residual));
                let norm = residual.into_iter().fold(norm, RmsNorm::residual_in);
                let norm = total.into_iter().fold(norm, RmsNorm::residual_out);
                Call::fused(job.shape(), address(Role::Input), norm)
            }
        };
        job.configure(call)
    }

    pub fn launch(&self, rank: &Rank) -> Result<()> {
        if let Some((_, delay)) = self.job.straggler.filter(|&(late, _)| late == rank.index) {
            rank.delay(delay)?;
        }
        rank.launch(&self.call(rank.index))
    }

    /// Returns the outputs, which must meet the contract with the same bits on every rank.
    pub fn verify(&self) -> Outputs {
        let (job, first) = (&self.job, self.read(0));
        let verdict = aside(job.problem.inputs[0].len(), || job.problem.solve().check(&first));
        verdict.unwrap_or_else(|mismatch| panic!("{job:?}: rank 0: {mismatch}"));
        for rank in 1..self.ranks.len() {
            let outputs = self.read(rank);
            if !outputs.same_bits(&first) {
                let verdict = job.problem.solve().check(&outputs);
                panic!("{job:?}: rank {rank} differs from rank 0: {verdict:?}");
            }
        }
        first
    }

    /// Returns one rank's outputs. Every other byte must be as it was staged.
    pub fn read(&self, rank: usize) -> Outputs {
        let (job, guard, destinations) = (&self.job, self.guard(), self.destinations());
        let mut written = BTreeMap::new();
        for (role, before) in self.images(rank) {
            let mut after = self.ranks[rank][&role].read().unwrap();
            if destinations.contains(&Some(role)) {
                let tensor = guard..after.len() - guard;
                let bytes = after[tensor.clone()].to_vec();
                written.insert(role, Tensor::from_bytes(job.problem.format(), bytes));
                after[tensor.clone()].copy_from_slice(&before[tensor]);
            }
            assert!(after == before, "{job:?}: rank {rank} has a stray write at {role:?}");
        }
        let [total, normed] = destinations.map(|role| written.remove(&role?));
        Outputs { total, normed }
    }

    /// The buffers that take the sum or residual, and the normalised rows.
    fn destinations(&self) -> [Option<Role>; 2] {
        let role = |place, own| match place {
            Place::Own => Some(own),
            Place::OverInput => Some(Role::Input),
            Place::OverResidual => Some(Role::Residual),
            Place::Nowhere => None,
        };
        let Job { problem, total, normed, .. } = &self.job;
        [role(*total, Role::Total), problem.norm.as_ref().and(role(*normed, Role::Normed))]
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

impl Group {
    pub fn plans(&self, job: &Job) -> Vec<Plan> {
        self.communicator().plans(&Staged::new(self, job).call(0)).unwrap()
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
