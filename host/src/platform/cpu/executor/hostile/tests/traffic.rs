//! No plan sends more to its peers than the textbook form of its strategy.

use allfuse_kernels::pack::PACK_BYTES;
use allfuse_reference::{Format, Fusion, Problem};
use fastrand::Rng;

use super::super::job::{Job, plans};
use super::super::simulation::Simulation;
use super::super::team::{Make, Team};
use super::super::tensors::{Seat, Tensors};
use crate::plan::{Path, Work};

#[test]
fn peers_get_the_strategys_bytes_and_a_header_for_each_tile() {
    for (ranks, multicast) in [(2, false), (3, false), (3, true), (8, false)] {
        let team = Team::connect(Make { ranks, multicast, sm_count: 2 });
        let fused = Problem::random(Format::Bf16, ranks, 2, 8 * 67, 0);
        for fusion in [fused.clone().plain(), fused].map(Fusion::from) {
            for plan in plans(&team, &fusion).into_iter().filter(|it| it.threads_per_block() < 200)
            {
                let job = Job::new(fusion.clone(), plan);
                let (w, size) = (ranks as u64, fusion.problem.inputs[0].bytes().len() as u64);
                // Over all ranks.
                let path = plan.variant.path();
                let data = match (path, multicast) {
                    (Path::OneShot | Path::TwoShot, true) => w * size,
                    (Path::OneShot | Path::PostedOneStage | Path::PullOneStage, _) => {
                        w * (w - 1) * size
                    }
                    (Path::TwoShot | Path::PostedTwoStage | Path::PullTwoStage, _) => {
                        2 * (w - 1) * size
                    }
                };
                // A pipeline runs ahead of its handshakes, and needs up to two more for each block.
                let extra = if path.reads_in_place() { 2 * plan.blocks() } else { 0 };
                let per_tile = if path == Path::PostedTwoStage { 2 } else { 1 };
                let headers = per_tile * tiles(&job) + extra as u64;
                let most = data + w * (w - 1) * headers * u64::from(PACK_BYTES);
                let sent = bytes_sent(&team, &job);
                assert!(data < sent && sent <= most, "{sent} bytes, {:?}: {job:?}", team.make);
            }
        }
    }
}

fn bytes_sent(team: &Team, job: &Job) -> u64 {
    let (mut gpus, mut atlas) = team.begin(0);
    for (rank, gpu) in gpus.iter_mut().enumerate() {
        Tensors::queue(job, team, Seat { rank, stream: 0, call: 0 }, gpu, &mut atlas);
    }
    let mut simulation = Simulation::new(gpus, atlas, Rng::with_seed(0));
    // A pack that its announcement overtakes is read again.
    simulation.temper.land_stores_at_once();
    simulation.run();
    simulation.bytes_sent
}

fn tiles(job: &Job) -> u64 {
    let tiling = Work::of(&Tensors::default().call(&job.fusion), None).tiling(job.plan);
    u64::from(tiling.rows * tiling.cluster_size)
}
