//! Every interleaving of calls whose rows are one pack. `--nocapture` shows the numbers of states.

use allfuse_kernels::abi::needs::Buffers;
use allfuse_reference::{Format, Problem};
use fastrand::Rng;

use crate::Collective;
use crate::collective::Flow;
use crate::plan::Path;
use crate::verifier::exhaustive::explore;
use crate::verifier::model::memory::Memory;
use crate::verifier::workload::job::Job;
use crate::verifier::workload::others::Kind;
use crate::verifier::workload::paths;
use crate::verifier::workload::planning::plant_sentinel;
use crate::verifier::workload::tensors::{CallSite, Tensors};
use crate::verifier::workload::world::{World, WorldSpec};

/// The rows of each call; a call of one row is plain. Every buffer and a place in each
/// ring are used again within a launch and by later launches.
const ROWS: [usize; 4] = [5, 1, 1, 2];

#[test]
fn two_ranks() {
    let pairs = paths::all_reduces()
        .into_iter()
        .flat_map(|first| paths::all_reduces().into_iter().map(move |second| [first, second]));
    // A communicator has one transport.
    for pair in
        pairs.filter(|[first, second]| paths::is_flagged(*first) == paths::is_flagged(*second))
    {
        explore_each_broadcast(2, pair.map(all_reduce));
    }
}

/// Each before and after the pipelines, whose ring holds the flagged buffers.
#[test]
fn the_other_collectives_on_two_ranks() {
    let others = [
        (Collective::FlatAllReduce, paths::path("flagged two-shot")),
        (Collective::FlatAllReduce, paths::path("two-stage pull")),
        (Collective::Reduce, paths::path("two-stage pull")),
        (Collective::AllGather, paths::path("gather")),
        (Collective::Broadcast, paths::path("gather")),
        (Collective::Broadcast, paths::path("pipelined gather")),
        (Collective::Reduce, paths::path("scatter")),
        (Collective::ReduceScatter, paths::path("scatter")),
        (Collective::ShardedNorm, paths::path("scatter and gather")),
        (Collective::SplitNorm, paths::path("summary")),
        (Collective::Argmax, paths::path("summary")),
    ];
    for other in others {
        explore_each_broadcast(2, [other, all_reduce(paths::path("one-stage pull"))]);
        explore_each_broadcast(2, [all_reduce(paths::path("two-stage pull")), other]);
    }
}

/// They share the slots with the all-reduce, and each leaves other rows of them to be cleared.
#[test]
fn the_other_collectives_in_lamport_slots() {
    let others = [
        (Collective::FlatAllReduce, paths::path("one-shot")),
        (Collective::AllGather, paths::path("pushed gather")),
        (Collective::Broadcast, paths::path("pushed gather")),
        (Collective::Reduce, paths::path("pushed scatter")),
        (Collective::ShardedNorm, paths::path("one-shot with residuals")),
        (Collective::ShardedNorm, paths::path("pushed scatter and gather")),
        (Collective::SplitNorm, paths::path("pushed summary")),
        (Collective::Argmax, paths::path("pushed summary")),
    ];
    for other in others {
        explore_each_broadcast(2, [other, all_reduce(paths::path("two-shot"))]);
        explore_each_broadcast(2, [all_reduce(paths::path("one-shot")), other]);
        explore_each_broadcast(2, [other; 2]);
    }
}

/// Each follows its raw twin, which leaves whole packs in the same buffers.
#[test]
fn the_other_collectives_compressed() {
    let twins = [
        (Collective::AllGather, "gather", "compressed gather"),
        (Collective::ReduceScatter, "scatter", "compressed scatter"),
        (Collective::ShardedNorm, "scatter and gather", "compressed scatter and gather"),
    ];
    for (collective, raw, compressed) in twins {
        explore_each_broadcast(2, [raw, compressed].map(|name| (collective, paths::path(name))));
    }
}

/// Two-stage paths then send two packs for each.
#[test]
fn sums_in_f32_on_two_ranks() {
    for path in
        [paths::path("two-shot"), paths::path("two-stage pull"), paths::path("flagged two-shot")]
    {
        explore_with(Format::F32, 2, [all_reduce(path); 2], |_, _| false);
    }
}

/// A rank may have a call admitted that its peer starts at once.
#[test]
fn admitted_calls_on_two_ranks() {
    let choices: [Admits; 3] = [|_, _| true, |rank, _| rank == 0, |rank, call| rank == call % 2];
    for admits in choices {
        for path in [
            paths::path("one-shot"),
            paths::path("one-stage posted pull"),
            paths::path("two-stage pull"),
            paths::path("flagged one-shot"),
        ] {
            explore_with(Format::Bf16, 2, [all_reduce(path); 2], admits);
        }
    }
}

/// Each message is a transfer, in which rank 0 sends to rank 1, or back. A link's two slots are each used
/// three times, so every flag flips twice.
#[test]
fn messages_on_two_ranks() {
    let world = World::connect(WorldSpec { has_messages: true, ..WorldSpec::new(2, 1) });
    let ((mut gpus, mut address_map), mut outputs) = (world.begin(0), Vec::new());
    for (index, sender) in (0..).zip([0, 0, 0, 0, 0, 1, 0]) {
        let words: [u32; 4] = [index, !index, u32::MAX, index << 31];
        let from = address_map.add_tensor(sender, bytemuck::cast_slice(&words), false);
        let to = address_map.add_tensor(1 - sender, &[0xA5; 16], true);
        outputs.push((1 - sender, to, words));
        for (rank, (gpu, own)) in gpus.iter_mut().zip(&world.ranks).enumerate() {
            let none = own.communicator.messages();
            let end = if rank == sender {
                none.send(1 - rank, from, 16)
            } else {
                none.receive(sender, to, 16)
            };
            // SAFETY: the launch is only captured.
            gpu.queue(0, own.capture(|stream| unsafe { own.communicator.transfer(&end, stream) }));
        }
    }
    let statistics = explore(&gpus, Memory::new(address_map), |memory| {
        outputs.iter().for_each(|&(rank, to, words)| assert_eq!(memory.read(rank, to, 16), words));
        (0..2).for_each(|rank| assert_eq!(world.fault(rank, memory), None));
    });
    assert!(statistics.ends > 0 && statistics.failed_polls > 0, "{statistics:?}");
    println!("messages: {statistics:?}");
}

/// Every lane reads a word of a compressed run, which makes too many states beyond two ranks.
fn raw_all_reduces() -> Vec<Path> {
    paths::all_reduces().into_iter().filter(|path| !path.needs.compresses).collect()
}

/// Whether a rank has a call admitted.
type Admits = fn(usize, usize) -> bool;

fn all_reduce(path: Path) -> (Collective, Path) {
    (Collective::AllReduce, path)
}

#[test]
fn three_ranks() {
    raw_all_reduces().into_iter().for_each(|path| explore_each_broadcast(3, [all_reduce(path); 2]));
}

#[test]
#[ignore = "takes minutes"]
fn four_ranks() {
    raw_all_reduces().into_iter().for_each(|path| explore_each_broadcast(4, [all_reduce(path); 2]));
}

fn explore_each_broadcast(ranks: usize, ways: [(Collective, Path); 2]) {
    explore_with(Format::Bf16, ranks, ways, |_, _| false);
}

/// The first half of the calls takes one path, and the second half the other. Every other call in a
/// pipeline has a registered input, which is overwritten in place or by the next kernel.
fn explore_with(residuals: Format, ranks: usize, ways: [(Collective, Path); 2], admits: Admits) {
    let paths = ways.map(|(_, path)| path);
    let broadcasts = paths.iter().any(|path| path.needs.broadcasts());
    for multicast in [false, true].into_iter().filter(|&multicast| broadcasts || !multicast) {
        let spec = WorldSpec { multicast, ..WorldSpec::new(ranks, 1) };
        let picks_transport = ways[0].0 == Collective::AllReduce || paths[1].needs.compresses;
        let world = World::lease(if picks_transport { spec.for_path(paths[0]) } else { spec });
        let job = |(call, rows): (usize, usize)| {
            let (collective, path) = ways[2 * call / ROWS.len()];
            let format = if collective == Collective::Argmax { Format::F32 } else { Format::Bf16 };
            // These have no loop over rows, or see them as one tile.
            let is_one_hop = path.needs.buffers == Buffers::Lamport && !path.needs.has_second_hop;
            let rows = if collective != Collective::AllReduce && is_one_hop { 1 } else { rows };
            let mut problem = Problem::random(format, ranks, rows, format.per_pack(), call as u64);
            let residual = problem.norm.iter_mut().flat_map(|norm| &mut norm.residual);
            residual.filter(|_| residuals == Format::F32).for_each(|it| *it = it.to(Format::F32));
            // Flat shares are padded to whole tiles, which would be too many reads to interleave.
            let keeps_norm = collective.definition().flow == Flow::Scattered
                || collective == Collective::SplitNorm;
            if rows == 1 && !keeps_norm {
                problem.norm = None;
                plant_sentinel(&mut problem, &mut Rng::with_seed(call as u64));
            }
            let mut job = Job::small_of(Kind::of(collective), &world, problem, path);
            job.registered = job.kind.can_register(path) && call % 2 == 1;
            job.in_place = job.registered && path == paths::path("two-stage pull") && rows > 1;
            job
        };
        let jobs: Vec<_> = ROWS.into_iter().enumerate().map(job).collect();

        let (mut gpus, mut address_map) = world.begin(0);
        let mut staged = Vec::new();
        for (call, job) in jobs.iter().enumerate() {
            for (rank, gpu) in gpus.iter_mut().enumerate() {
                let site =
                    CallSite { rank, stream: 0, call, is_admitted: Some(admits(rank, call)) };
                staged.push((job, rank, Tensors::queue(job, &world, site, gpu, &mut address_map)));
            }
        }
        let statistics = explore(&gpus, Memory::new(address_map), |memory| {
            for &(job, rank, tensors) in &staged {
                let verdict =
                    job.kind.solve(&job.fusion, rank).check(&tensors.outputs(&job.fusion, memory));
                verdict.unwrap_or_else(|wrong| panic!("{job:?}: {wrong}"));
            }
            (0..ranks).for_each(|rank| assert_eq!(world.fault(rank, memory), None));
        });
        assert!(
            statistics.ends > 0
                && statistics.failed_polls > 0
                && statistics.transitions > statistics.states
        );
        println!("{ranks} ranks, {ways:?}, multicast {multicast}: {statistics:?}");
    }
}
