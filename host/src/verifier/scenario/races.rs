//! Small scenarios for races that are too rare among mixed calls.

use allfuse_kernels::abi::needs::Buffers;
use allfuse_kernels::abi::workspace::RING_DEPTH;
use allfuse_reference::{Format, Fusion, Problem, Quantizer};
use fastrand::Rng;

use super::{InjectedFault, Scenario};
use crate::verifier::workload::job::Job;
use crate::verifier::workload::others::Kind;
use crate::verifier::workload::paths;
use crate::verifier::workload::planning::{plans, plans_of, plant_sentinel};
use crate::verifier::workload::stages::{FORMS, add_forms};
use crate::verifier::workload::world::{MAX_CALLS, World, WorldSpec};
use crate::{Arch, Collective, Release};

const AMPERE: WorldSpec = WorldSpec { arch: Arch::Sm80, ..WorldSpec::new(1, 2) };

impl Scenario {
    /// Two tiny calls on two streams of one rank. They are cheap enough to repeat until one block
    /// releases its channel just as the other checks whether it is free.
    pub(crate) fn stream_race(seed: u64) -> Self {
        let spec = WorldSpec::new(1, 1);
        // With one row, two warps each pass half of the turn.
        let problem = Problem::random(Format::F32, 1, 1 + seed as usize % 2, 4, seed);
        Self::with_extra_stream(
            spec,
            vec![Job::small(&World::lease(spec), problem, paths::path("one-shot")); 2],
            seed,
        )
    }

    /// A call on rank 0's second stream makes its first call fail, while rank 1 may still be reading
    /// that call's registered input.
    pub(crate) fn abandoned_input(seed: u64) -> Self {
        let spec = WorldSpec::new(2, 1);
        let world = &World::lease(spec);
        // A cache line for each rank to add.
        let problem = Problem::random(Format::F32, 2, 1, 36, seed).plain();
        let in_place = seed.is_multiple_of(2);
        let path =
            if in_place { paths::path("two-stage pull") } else { paths::path("one-stage pull") };
        let pull = Job { registered: true, in_place, ..Job::small(world, problem.clone(), path) };
        Self::with_extra_stream(
            spec,
            vec![pull, Job::small(world, problem, paths::path("one-shot"))],
            seed,
        )
    }

    /// Posted calls on one channel, whose tiles shrink and grow.
    pub(crate) fn changing_tiles(seed: u64) -> Self {
        let spec = WorldSpec::new(2, 1);
        let (world, rng) = (&World::lease(spec), &mut Rng::with_seed(seed));
        let job = |_| {
            let hidden = 8 * rng.choice([8, 130]).unwrap();
            let fusion =
                Problem::random(Format::Bf16, 2, rng.usize(1..=2), hidden, rng.u64(..)).into();
            let mut plans = plans(world, &fusion);
            plans.retain(|plan| {
                plan.variant.path().needs.buffers == Buffers::Staging && plan.cluster_size() == 1
            });
            Job::new(fusion, rng.choice(plans).unwrap())
        };
        Self {
            injected: InjectedFault::None,
            ..Self::with_extra_stream(spec, (0..MAX_CALLS).map(job).collect(), seed)
        }
    }

    /// Any calls, with the late release and no other kernel between them.
    pub(crate) fn late_releases(seed: u64) -> Self {
        let mut mixed = Self::new(seed);
        for job in &mut mixed.jobs {
            (job.release, job.registered, job.produced) = (Release::Late, false, None);
        }
        Self { injected: InjectedFault::None, admitted_share: 0.0, ..mixed }
    }

    /// Without clusters: replays of one call, whose rows lie in two blocks.
    pub(crate) fn replayed_rows(seed: u64) -> Self {
        let jobs = (0..3).map(|call| shared_rows(seed, call)).collect();
        let injected = InjectedFault::None;
        Self { injected, is_replayed: true, ..Self::with_extra_stream(AMPERE, jobs, seed) }
    }

    /// Without clusters: two such calls on two streams, each of which may get one channel first.
    pub(crate) fn crossing_rows(seed: u64) -> Self {
        let jobs = (0..2).map(|call| shared_rows(seed, call)).collect();
        Self::with_extra_stream(AMPERE, jobs, seed)
    }

    /// Replays of a call that takes several sums over each of its rows, which lie in two blocks.
    pub(crate) fn several_sums(seed: u64) -> Self {
        let spec = if seed.is_multiple_of(2) { AMPERE } else { WorldSpec::new(1, 2) };
        let (world, rng) = (&World::lease(spec), &mut Rng::with_seed(seed));
        let (forms, rows) = (rng.choice(&FORMS[1..]).unwrap(), rng.usize(1..=4));
        let job = |_| {
            let mut fusion = Problem::random(Format::Bf16, 1, rows, 8 * 65, rng.u64(..)).into();
            add_forms(&mut fusion, *forms, rng);
            let plan = plans(world, &fusion).into_iter().find(|plan| plan.cluster_size() == 2);
            Job::new(fusion, plan.unwrap())
        };
        let (jobs, injected) = ((0..2).map(job).collect(), InjectedFault::None);
        Self { injected, is_replayed: true, ..Self::with_extra_stream(spec, jobs, seed) }
    }

    /// Replays of a sharded norm whose bands exchange maxima in a cluster. Its last warp has no run.
    pub(crate) fn banded_maxima(seed: u64) -> Self {
        let arch = if seed.is_multiple_of(2) { Arch::Sm80 } else { Arch::Sm90 };
        let (spec, kind) =
            (WorldSpec { arch, ..WorldSpec::new(3, 2) }, Kind::of(Collective::ShardedNorm));
        let (world, rows) = (&World::lease(spec), 5 + seed as usize % 3);
        let job = |call| {
            let problem = Problem::random(Format::F32, 3, rows, 4 * 257, 2 * seed + call);
            let fusion = Fusion { quantizer: Some(Quantizer::PerToken), ..problem.into() };
            let plan = plans_of(kind, world, &fusion).into_iter().find(|it| it.cluster_size() == 2);
            Job { kind, ..Job::new(fusion, plan.unwrap()) }
        };
        let (jobs, injected) = ((0..2).map(job).collect(), InjectedFault::None);
        Self { injected, is_replayed: true, ..Self::with_extra_stream(spec, jobs, seed) }
    }

    /// Pushed gathers of packs that hold the sentinel, so that every call needs the rows of low bits.
    pub(crate) fn moved_sentinels(seed: u64) -> Self {
        let spec = WorldSpec { multicast: seed.is_multiple_of(2), ..WorldSpec::new(2, 1) };
        let (world, rng) = (&World::lease(spec), &mut Rng::with_seed(seed));
        let job = |_| {
            let mut problem = Problem::random(Format::F32, 2, 1, 8, rng.u64(..));
            (0..4).for_each(|_| plant_sentinel(&mut problem, rng));
            let kind =
                Kind::of(rng.choice([Collective::AllGather, Collective::Broadcast]).unwrap());
            Job::small_of(kind, world, problem, paths::path("pushed gather"))
        };
        let (jobs, injected) = ((0..MAX_CALLS).map(job).collect(), InjectedFault::None);
        Self { injected, ..Self::with_extra_stream(spec, jobs, seed) }
    }

    /// Flat calls on blocks of one warp, so long that a ring wraps around and a band has several rows of a share.
    pub(crate) fn long_flat_calls(seed: u64) -> Self {
        let spec = WorldSpec::new(2 + seed as usize % 2, 1);
        let (world, rng) = (&World::lease(spec), &mut Rng::with_seed(seed));
        let ways = [
            (Collective::Broadcast, "pipelined gather"),
            (Collective::Reduce, "scatter"),
            (Collective::ReduceScatter, "scatter"),
            (Collective::Reduce, "pushed scatter"),
            (Collective::ReduceScatter, "pushed scatter"),
        ];
        // The calls are alike, so that each overwrites what a slow peer still reads of the one before.
        let (collective, path) = ways[seed as usize % ways.len()];
        let root = if collective.definition().has_root { rng.usize(..spec.ranks) } else { 0 };
        let job = |_| {
            let (rows, seed) = (rng.usize(40..48), rng.u64(..));
            let mut problem = Problem::random(Format::F32, spec.ranks, rows, 4 * 130, seed);
            problem.norm = None;
            let kind = Kind { root, ..Kind::of(collective) };
            let job = Job::small_of(kind, world, problem, paths::path(path));
            let tiles = rows * 130 / job.plan.tile_packs() as usize;
            assert!(tiles > RING_DEPTH as usize * job.plan.blocks(), "{}", job.plan);
            job
        };
        let (jobs, injected) = ((0..MAX_CALLS).map(job).collect(), InjectedFault::None);
        Self { injected, ..Self::with_extra_stream(spec, jobs, seed) }
    }

    /// Pushed split norms, in each of which one rank or the other has no columns.
    pub(crate) fn empty_ranks(seed: u64) -> Self {
        let spec = WorldSpec::new(2, 1);
        let (world, rng) = (&World::lease(spec), &mut Rng::with_seed(seed));
        let job = |_| {
            let kind = Kind { empty_rank: Some(rng.usize(..2)), ..Kind::of(Collective::SplitNorm) };
            let problem = Problem::random(Format::F32, 2, rng.usize(1..4), 8, rng.u64(..));
            Job::small_of(kind, world, problem, paths::path("pushed summary"))
        };
        let (jobs, injected) = ((0..MAX_CALLS).map(job).collect(), InjectedFault::None);
        Self { injected, is_replayed: true, ..Self::with_extra_stream(spec, jobs, seed) }
    }

    fn with_extra_stream(spec: WorldSpec, jobs: Vec<Job>, seed: u64) -> Self {
        let injected = InjectedFault::ExtraStream;
        Self {
            spec,
            jobs,
            injected,
            faulty_rank: 0,
            faulty_call: 0,
            first_number: 0,
            is_replayed: false,
            admitted_share: 0.0,
            seed,
        }
    }
}

/// One to three rounds of two blocks, which exchange sums and maxima. Only its values depend on `call`.
fn shared_rows(seed: u64, call: u64) -> Job {
    let problem = Problem::random(Format::F32, 1, 1 + seed as usize % 3, 4 * 65, 3 * seed + call);
    let fusion = Fusion { quantizer: Some(Quantizer::PerToken), ..problem.into() };
    let plan =
        plans(&World::lease(AMPERE), &fusion).into_iter().find(|plan| plan.cluster_size() == 2);
    Job::new(fusion, plan.unwrap())
}
