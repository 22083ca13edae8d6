//! One call: its values, how it is launched, and its tensors on a simulated GPU.

use std::fmt;
use std::time::Duration;

use allfuse_kernels::hardware::Address;
use allfuse_kernels::layout::RING_DEPTH;
use allfuse_kernels::pack::SENTINEL;
use allfuse_reference::{Format, Outputs, Problem, Tensor};
use fastrand::Rng;

use super::atlas::Atlas;
use super::gpu::Gpu;
use super::memory::Memory;
use super::team::Team;
use crate::plan::Path;
use crate::{Call, DType, Plan, Release, RmsNorm, Shape, Strategy};

/// In tensors that are yet to be written: an ordinary number in every type, and so never excused.
const UNWRITTEN: u8 = 0x45;
/// The packs in a row, on both sides of a cache line and of a warp's reach.
const ROWS: [usize; 15] = [1, 1, 2, 3, 8, 9, 17, 31, 33, 34, 40, 65, 97, 130, 161];
/// Rows for a cluster that goes all round its rings, at one pack per thread and at four.
const LONG_ROWS: [usize; 2] = [34, 130];
/// Beyond this a plan costs more time than it adds variety.
const MANY_THREADS: usize = 400;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operand {
    Input,
    Residual,
    Weight,
}

#[derive(Clone)]
pub(super) struct Job {
    pub problem: Problem,
    pub plan: Plan,
    pdl: bool,
    release: Release,
    pub in_place: bool,
    /// Whether the input is registered. Unless it is an output, the next kernel overwrites it.
    pub registered: bool,
    /// The operand that the kernel before it writes, after releasing this one.
    produced: Option<Operand>,
}

/// Who makes a call, on which stream, and as which of its calls.
#[derive(Clone, Copy)]
pub(super) struct Seat {
    pub rank: usize,
    pub stream: usize,
    pub call: usize,
}

/// Where a rank's outputs are.
#[derive(Clone, Copy)]
pub(super) struct Staged {
    rank: usize,
    total: Address,
    normed: Option<Address>,
}

impl Job {
    pub(super) fn new(problem: Problem, plan: Plan) -> Self {
        Self {
            problem,
            plan,
            pdl: true,
            release: Release::Early,
            in_place: false,
            registered: false,
            produced: None,
        }
    }

    /// Any call, mostly of no more than so many packs.
    pub(super) fn random(team: &Team, most_packs: usize, rng: &mut Rng) -> Self {
        let format = rng.choice(Format::ALL).unwrap();
        let is_long = most_packs >= LONG_ROWS[1] && rng.usize(..10) == 0;
        let (tokens, packs) = if is_long {
            (RING_DEPTH as usize + 1, rng.choice(LONG_ROWS).unwrap())
        } else {
            let fitting = ROWS.partition_point(|&packs| packs <= most_packs);
            let packs = ROWS[rng.usize(..fitting)];
            let is_idle = rng.usize(..16) == 0;
            (if is_idle { 0 } else { rng.usize(1..=11.min(most_packs / packs)) }, packs)
        };
        let hidden = packs * format.per_pack();
        let mut problem = Problem::random(format, team.ranks.len(), tokens, hidden, rng.u64(..));
        match rng.usize(..8) {
            0..3 if !is_long => problem.norm = None,
            3 => problem.norm.iter_mut().for_each(|norm| norm.residual = None),
            _ => {}
        }
        if tokens > 0 && rng.usize(..8) == 0 {
            plant_sentinel(&mut problem, rng);
        }

        let threads = |plan: &Plan| plan.blocks() * plan.threads_per_block();
        let mut plans = plans(team, &problem);
        let limit = plans.iter().map(threads).min().unwrap().max(MANY_THREADS);
        plans.retain(|plan| threads(plan) <= limit);
        if is_long {
            let clusters = |plan: &Plan| plan.blocks() / plan.cluster_size();
            let fewest = plans.iter().map(clusters).min();
            plans.retain(|plan| Some(clusters(plan)) == fewest);
        }
        let operands = [Operand::Input, Operand::Residual, Operand::Weight];
        let (plan, in_place) = (rng.choice(plans).unwrap(), rng.bool());
        let registered = plan.strategy() == Strategy::Pull && tokens > 0 && rng.bool();
        Self {
            problem,
            plan,
            pdl: rng.usize(..8) > 0,
            release: if rng.usize(..4) == 0 { Release::Late } else { Release::Early },
            // The planner refuses that combination.
            in_place: in_place && !(registered && plan.variant.path() == Path::PullOneStage),
            registered,
            produced: operands.get(rng.usize(..10)).copied(),
        }
    }

    pub(super) fn shape(&self) -> Shape {
        shape(&self.problem)
    }

    /// Gives a rank the tensors, and queues the call on a stream of its GPU.
    pub(super) fn queue(
        &self,
        team: &Team,
        Seat { rank, stream, call }: Seat,
        gpu: &mut Gpu,
        atlas: &mut Atlas,
    ) -> Staged {
        let (member, input) = (&team.ranks[rank], &self.problem.inputs[rank]);
        let unwritten = |like: &Tensor| vec![UNWRITTEN; like.bytes().len()];
        let [own_total, own_normed] =
            [(); 2].map(|()| atlas.add_tensor(rank, &unwritten(input), true));
        let copy = |from, to, like: &Tensor, delay| {
            // SAFETY: the launch is only captured.
            member.capture(|raw| unsafe {
                member.producer.copy(from, to, like.bytes().len(), delay, raw)
            })
        };
        let buffer = self.registered.then(|| member.registered[call]);
        let overwrite = buffer.filter(|_| !self.in_place).map(|buffer| {
            copy(atlas.add_tensor(rank, &unwritten(input), false), buffer, input, Duration::ZERO)
        });
        let mut operand = |operand, values: &Tensor| {
            let is_produced = self.produced == Some(operand);
            let bytes = if is_produced { &unwritten(values) } else { values.bytes() };
            let is_written = is_produced || self.in_place && operand != Operand::Weight;
            let tensor = match buffer.filter(|_| operand == Operand::Input) {
                Some(buffer) => {
                    atlas.fill(rank, buffer, bytes);
                    buffer
                }
                None => atlas.add_tensor(rank, bytes, is_written),
            };
            if is_produced {
                let source = atlas.add_tensor(rank, values.bytes(), false);
                gpu.queue(stream, copy(source, tensor, values, Duration::from_micros(1)));
            }
            tensor
        };

        let input = operand(Operand::Input, input);
        let over = |operand: Option<Address>, own| operand.filter(|_| self.in_place).unwrap_or(own);
        let (call, total, normed) = match &self.problem.norm {
            None => {
                let sum = over(Some(input), own_total);
                (Call::all_reduce(self.shape(), input, sum), sum, None)
            }
            Some(values) => {
                let residual = values.residual.as_ref().map(|it| operand(Operand::Residual, it));
                let (total, normed) = (over(residual, own_total), over(Some(input), own_normed));
                let norm = RmsNorm::new(operand(Operand::Weight, &values.weight), normed);
                let norm =
                    residual.into_iter().fold(norm.residual_out(total), RmsNorm::residual_in);
                (Call::fused(self.shape(), input, norm), total, Some(normed))
            }
        };
        let call = call.plan(self.plan).pdl(self.pdl).release(self.release);
        // SAFETY: the launch is only captured.
        gpu.queue(stream, member.capture(|raw| unsafe { member.communicator.launch(&call, raw) }));
        overwrite.into_iter().for_each(|kernel| gpu.queue(stream, kernel));
        Staged { rank, total, normed }
    }

    pub(super) fn outputs(&self, staged: Staged, memory: &Memory) -> Outputs {
        let read = |address| {
            let words = memory.read(staged.rank, address, self.problem.inputs[0].bytes().len());
            Tensor::from_bytes(self.problem.format(), bytemuck::pod_collect_to_vec(&words))
        };
        Outputs { total: Some(read(staged.total)), normed: staged.normed.map(read) }
    }
}

/// Makes one word of one rank's input look like an empty slot.
pub(super) fn plant_sentinel(problem: &mut Problem, rng: &mut Rng) {
    let input = rng.choice(&mut problem.inputs).unwrap();
    let mut words: Vec<u32> = bytemuck::pod_collect_to_vec(input.bytes());
    *rng.choice(&mut words).unwrap() = SENTINEL;
    *input = Tensor::from_bytes(input.format(), bytemuck::pod_collect_to_vec(&words));
}

/// Every plan that the production planner has for a problem.
pub(super) fn plans(team: &Team, problem: &Problem) -> Vec<Plan> {
    let call = match problem.norm {
        Some(_) => Call::fused(shape(problem), 0, RmsNorm::new(0, 0)),
        None => Call::all_reduce(shape(problem), 0, 0),
    };
    team.ranks[0].communicator.plans(&call).unwrap()
}

fn shape(problem: &Problem) -> Shape {
    let dtype = match problem.format() {
        Format::F16 => DType::F16,
        Format::Bf16 => DType::Bf16,
        Format::F32 => DType::F32,
    };
    Shape::new(problem.tokens(), problem.hidden, dtype)
}

/// Everything but the values.
impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { problem, plan, pdl, release, in_place, registered, produced } = self;
        let kind = if problem.norm.is_some() { "fused" } else { "plain" };
        write!(f, "{kind} {}, {plan}, PDL {pdl}, {release:?}, ", self.shape())?;
        write!(f, "in place {in_place}, registered {registered}, produced {produced:?}")
    }
}
