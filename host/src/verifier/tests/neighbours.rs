//! Two communicators on the same GPUs, each of whose calls could fill a GPU.

use std::panic::{AssertUnwindSafe, catch_unwind};

use allfuse_reference::{Format, Problem};
use fastrand::Rng;

use crate::verifier::simulation::Simulation;
use crate::verifier::workload::job::Job;
use crate::verifier::workload::planning::plans;
use crate::verifier::workload::tensors::{CallSite, Tensors};
use crate::verifier::workload::world::{World, WorldSpec};

const SMS: u32 = 2;
const SEEDS: u64 = 100;

/// Each GPU starts the two streams' calls in an order of its own.
#[test]
fn two_communicators_never_keep_each_other_out() {
    for worlds in [3, 4].map(neighbours) {
        for seed in 0..SEEDS {
            let has_timed_out = catch_unwind(AssertUnwindSafe(|| times_out(&worlds, seed, None)));
            assert!(has_timed_out.is_ok_and(|it| !it), "seed {seed} fails");
        }
    }
}

/// Or else the test above would show nothing.
#[test]
fn without_admission_they_do() {
    let worlds = neighbours(3);
    assert!((0..SEEDS).any(|seed| times_out(&worlds, seed, Some(false))));
}

/// The calls fill the even ranks' GPUs. The odd ones are larger, so their ranks may decide otherwise.
fn neighbours(ranks: usize) -> [World; 2] {
    let first = World::connect(WorldSpec::new(ranks, SMS));
    [first.neighbour(), first]
}

/// Checks the results if no rank has a fault.
fn times_out(worlds: &[World; 2], seed: u64, is_admitted: Option<bool>) -> bool {
    let mut rng = Rng::with_seed(seed);
    let (mut gpus, mut address_map) = worlds[0].begin(0);
    worlds[1].join(0, &mut address_map);
    let mut staged = Vec::new();
    for (stream, world) in worlds.iter().enumerate() {
        for call in 0..3 {
            let job = filling_job(world, &mut rng);
            for (rank, gpu) in gpus.iter_mut().enumerate() {
                let site = CallSite { rank, stream, call, is_admitted };
                let tensors = Tensors::queue(&job, world, site, gpu, &mut address_map);
                staged.push((job.clone(), rank, tensors));
            }
        }
    }
    let mut simulation = Simulation::new(gpus, address_map, rng);
    simulation.run();
    let memory = &simulation.memory;
    let has_fault =
        |world: &World| (0..world.spec.ranks).any(|it| world.fault(it, memory).is_some());
    if worlds.iter().any(has_fault) {
        return true;
    }
    for (job, rank, tensors) in staged {
        job.kind.solve(&job.fusion, rank).check(&tensors.outputs(&job.fusion, memory)).unwrap();
    }
    false
}

fn filling_job(world: &World, rng: &mut Rng) -> Job {
    let rows = rng.usize(2..=4);
    let fusion = Problem::random(Format::Bf16, world.spec.ranks, rows, 8, rng.u64(..)).into();
    let mut plans = plans(world, &fusion);
    plans.retain(|plan| plan.blocks() == SMS as usize && plan.threads_per_block() < 200);
    Job::new(fusion, rng.choice(plans).unwrap())
}
