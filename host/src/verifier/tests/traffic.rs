//! No plan sends more to its peers than the textbook form of its strategy.

use allfuse_kernels::abi::fault::HEADER_BYTES;
use allfuse_kernels::abi::needs::Buffers;
use allfuse_reference::{Format, Fusion, Problem};
use fastrand::Rng;

use crate::Wire;
use crate::plan::Work;
use crate::verifier::simulation::Simulation;
use crate::verifier::workload::job::Job;
use crate::verifier::workload::paths;
use crate::verifier::workload::planning::{defeat_compression, plans};
use crate::verifier::workload::tensors::{CallSite, Tensors};
use crate::verifier::workload::world::{World, WorldSpec};

#[test]
fn peers_get_the_strategys_bytes_and_a_header_for_each_tile() {
    let on_gpus = [(2, false), (3, false), (3, true), (8, false)]
        .map(|(ranks, multicast)| WorldSpec { multicast, ..WorldSpec::new(ranks, 2) });
    let on_host =
        [2, 3].map(|ranks| WorldSpec::new(ranks, 2).for_path(paths::path("flagged one-shot")));
    for spec @ WorldSpec { ranks, multicast, .. } in on_gpus.into_iter().chain(on_host) {
        let world = World::lease(spec);
        let fused = Problem::random(Format::Bf16, ranks, 2, 8 * 67, 0);
        for fusion in [fused.clone().plain(), fused].map(Fusion::from) {
            let raw = plans(&world, &fusion).into_iter().filter(|it| it.wire() == Wire::Raw);
            for plan in raw.filter(|it| it.threads_per_block() < 200) {
                let job = Job::new(fusion.clone(), plan);
                let (w, size) = (ranks as u64, fusion.problem.inputs[0].bytes().len() as u64);
                // Over all ranks.
                let path = plan.variant.path();
                let data = match (path, multicast) {
                    (path, true) if path.needs.broadcasts() => w * size,
                    _ if !path.needs.has_second_hop => w * (w - 1) * size,
                    _ => 2 * (w - 1) * size,
                };
                // A pipeline runs ahead of its handshakes, and needs up to two more for each block.
                let is_pipeline =
                    path.needs.buffers == Buffers::Ring || path == paths::path("flagged two-shot");
                let extra = if is_pipeline { 2 * plan.blocks() } else { 0 };
                let per_tile = if path == paths::path("two-stage posted pull") { 2 } else { 1 };
                let headers = per_tile * tiles(&job) + extra as u64;
                let most = data + w * (w - 1) * headers * u64::from(HEADER_BYTES);
                let sent = bytes_sent(&world, &job);
                assert!(data < sent && sent <= most, "{sent} bytes, {:?}: {job:?}", world.spec);
            }
        }
    }
}

#[test]
fn a_compressed_element_takes_12_bits_or_8_and_never_more_than_a_word_a_run_over_16() {
    let [raw, compressed] = ["flagged one-shot", "compressed one-shot"].map(paths::path);
    let world = World::lease(WorldSpec::new(2, 2).for_path(raw));
    let (normal, runs) = (Problem::random(Format::Bf16, 2, 2, 1024, 0).plain(), 2 * 4);
    let sent = |path, problem: &Problem, has_int8_wire| {
        let fusion = Fusion { has_int8_wire, ..problem.clone().into() };
        let plan = plans(&world, &fusion).into_iter().find(|plan| plan.variant.path() == path);
        bytes_sent(&world, &Job::new(fusion, plan.unwrap()))
    };
    let whole = sent(raw, &normal, false);
    assert_eq!(sent(compressed, &normal, false), whole - 2 * runs * 128);
    assert_eq!(sent(compressed, &normal, true), whole - 2 * runs * 256);

    let mut spread = normal.clone();
    defeat_compression(&mut spread, &mut Rng::with_seed(0));
    assert_eq!(sent(compressed, &spread, false), whole - runs * 128 + runs * 4);
}

fn bytes_sent(world: &World, job: &Job) -> u64 {
    let (mut gpus, mut address_map) = world.begin(0);
    for (rank, gpu) in gpus.iter_mut().enumerate() {
        let site = CallSite { rank, stream: 0, call: 0, is_admitted: Some(false) };
        Tensors::queue(job, world, site, gpu, &mut address_map);
    }
    let mut simulation = Simulation::new(gpus, address_map, Rng::with_seed(0));
    // A pack that its announcement overtakes is read again.
    simulation.delays.land_stores_at_once();
    simulation.run();
    simulation.bytes_sent
}

fn tiles(job: &Job) -> u64 {
    let tiling = Work::of(&job.recipe(0), 1).tiling(job.plan);
    u64::from(tiling.rows * tiling.cluster_size)
}
