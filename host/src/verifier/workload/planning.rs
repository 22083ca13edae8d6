//! Jobs with a plan from the production planner, and what ranks compare of them.

use std::fmt;

use allfuse_kernels::abi::SENTINEL;
use allfuse_kernels::abi::workspace::RING_DEPTH;
use allfuse_reference::{Format, Fusion, Problem, Tensor};
use fastrand::Rng;

use super::job::Job;
use super::others::Kind;
use super::recipe::recipe;
use super::world::World;
use super::{paths, stages};
use crate::fixture::Operand;
use crate::plan::Path;
use crate::{CallInfo, Plan, Release};

/// Row lengths in packs, on both sides of a cache line and of what one warp covers.
const ROWS: [usize; 15] = [1, 1, 2, 3, 8, 9, 17, 31, 33, 34, 40, 65, 97, 130, 161];
/// Row lengths for calls that wrap around the ring buffers, at one pack per thread and at four.
const LONG_ROWS: [usize; 2] = [34, 130];
/// Beyond this a plan costs more time than it adds variety.
const MANY_THREADS: usize = 400;

impl Job {
    /// With the plan of fewest threads on a path, and of one round if there is one.
    pub(crate) fn small(world: &World, problem: Problem, path: Path) -> Self {
        Self::small_of(Kind::default(), world, problem, path)
    }

    pub(crate) fn small_of(kind: Kind, world: &World, problem: Problem, path: Path) -> Self {
        let mut fusion = problem.into();
        kind.strip(&mut fusion);
        let plans =
            plans_of(kind, world, &fusion).into_iter().filter(|plan| plan.variant.path() == path);
        let data_threads = |plan: &Plan| {
            plan.threads_per_block() - plan.variant.kernel().block_threads(0) as usize
        };
        let plan = plans.min_by_key(|plan| (data_threads(plan), !plan.variant.is_one_round()));
        Self { kind, ..Self::new(fusion, plan.unwrap()) }
    }

    /// Any call, mostly of no more than so many packs.
    pub(crate) fn random(world: &World, most_packs: usize, rng: &mut Rng) -> Self {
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
        let seed = rng.u64(..);
        let mut problem = Problem::random(format, world.ranks.len(), tokens, hidden, seed);
        if seed.is_multiple_of(4) && format == Format::Bf16 {
            defeat_compression(&mut problem, &mut Rng::with_seed(seed));
        }
        match rng.usize(..8) {
            0..3 if !is_long => problem.norm = None,
            3 => problem.norm.iter_mut().for_each(|norm| norm.residual = None),
            _ => {}
        }
        if tokens > 0 && rng.usize(..8) == 0 {
            plant_sentinel(&mut problem, rng);
        }
        let (mut fusion, has_stages) = (Fusion::from(problem), rng.usize(..3) == 0);
        if has_stages {
            stages::add_any(&mut fusion, rng);
        }
        let kind =
            if rng.usize(..4) == 0 { Kind::random(&mut fusion, rng) } else { Kind::default() };
        fusion.has_int8_wire = seed.is_multiple_of(5) && !has_stages && kind == Kind::default();
        Self::with_random_launch(kind, world, fusion, is_long, rng)
    }

    /// A call whose inputs come through indices.
    pub(crate) fn routed(world: &World, mut fusion: Fusion, rng: &mut Rng) -> Self {
        stages::add_routed_experts(&mut fusion, rng);
        Self::with_random_launch(Kind::default(), world, fusion, false, rng)
    }

    fn with_random_launch(
        kind: Kind,
        world: &World,
        fusion: Fusion,
        most_rounds: bool,
        rng: &mut Rng,
    ) -> Self {
        use Operand::*;
        let threads = |plan: &Plan| plan.blocks() * plan.threads_per_block();
        let mut plans = plans_of(kind, world, &fusion);
        let limit = plans.iter().map(threads).min().unwrap().max(MANY_THREADS);
        plans.retain(|plan| threads(plan) <= limit);
        // Few calls of another collective can compress, so those do, or some kernels would never run.
        let compresses = |plan: &Plan| plan.variant.needs().compresses;
        if kind != Kind::default() && plans.iter().any(compresses) {
            plans.retain(compresses);
        }
        if most_rounds {
            let clusters = |plan: &Plan| plan.blocks() / plan.cluster_size();
            let fewest = plans.iter().map(clusters).min();
            plans.retain(|plan| Some(clusters(plan)) == fewest);
        }
        let operands = [
            Input,
            Input,
            ExpertIndices,
            ExpertWeights,
            SharedExpert,
            Bias,
            ResidualIn,
            Weight,
            PreWeight,
        ];
        let (plan, in_place) = (rng.choice(plans).unwrap(), rng.bool() && kind.works_in_place());
        let is_sent_as_it_is =
            fusion.problem.tokens() > 0 && fusion.experts.is_empty() && !fusion.has_int8_wire;
        let registered = kind.can_register(plan.variant.path()) && is_sent_as_it_is && rng.bool();
        Self {
            kind,
            fusion,
            plan,
            pdl: rng.usize(..8) > 0,
            release: if rng.usize(..4) == 0 { Release::Late } else { Release::Early },
            // The planner refuses that combination.
            in_place: in_place
                && !(registered && plan.variant.path() == paths::path("one-stage pull")),
            registered,
            produced: operands.get(rng.usize(..13)).copied(),
        }
    }

    /// All that ranks compare, for the call with this number.
    pub(crate) fn info(&self, number: u32) -> CallInfo {
        let Kind { collective, op, root, .. } = self.kind;
        let recipe = self.recipe(0);
        CallInfo {
            number: number % (1 << 31),
            refusals: 0,
            member: None,
            label: 0,
            collective,
            shape: recipe.common_shape(),
            is_along_columns: false,
            op,
            root: collective.definition().has_root.then_some(root),
            pattern: recipe.pattern(),
            plan: self.plan,
            registered_page: None,
        }
    }
}

/// Makes one word of one rank's input look like an empty slot.
pub(crate) fn plant_sentinel(problem: &mut Problem, rng: &mut Rng) {
    let input = rng.choice(&mut problem.inputs).unwrap();
    let mut words: Vec<u32> = bytemuck::pod_collect_to_vec(input.bytes());
    *rng.choice(&mut words).unwrap() = SENTINEL;
    *input = Tensor::from_bytes(input.format(), bytemuck::pod_collect_to_vec(&words));
}

/// Spreads one rank's exponents, so that its runs travel as they are. Each begins like a compressed one.
pub(crate) fn defeat_compression(problem: &mut Problem, rng: &mut Rng) {
    let input = rng.choice(&mut problem.inputs).unwrap();
    let bits = (0..input.len()).map(|_| rng.u32(0x30..0x40) << 8 | 0xA4);
    *input = Tensor::from_bits(input.format(), bits);
}

/// Every plan that the production planner has for an all-reduce.
pub(crate) fn plans(world: &World, fusion: &Fusion) -> Vec<Plan> {
    plans_of(Kind::default(), world, fusion)
}

pub(crate) fn plans_of(kind: Kind, world: &World, fusion: &Fusion) -> Vec<Plan> {
    world.ranks[0].communicator.plans(&recipe(kind, fusion, 0).call(|_| None)).unwrap()
}

/// Everything but the values.
impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pdl, release, in_place, registered, produced, .. } = self;
        write!(f, "{}, PDL {pdl}, {release:?}, ", self.info(0))?;
        write!(f, "in place {in_place}, registered {registered}, produced {produced:?}")
    }
}
