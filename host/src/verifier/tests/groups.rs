//! Calls that share a launch, under hostile schedules.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

use crate::verifier::simulation::Simulation;
use crate::verifier::workload::world::{World, WorldSpec};
use crate::{Call, DType, Fault, Op, TransportKind};

/// The most elements of an input: two tiles of the smallest block.
const LONGEST: usize = 600;

/// A sum, or with a root a broadcast, of small whole numbers.
#[derive(Clone, Copy)]
struct Member {
    count: usize,
    root: Option<usize>,
}

#[test]
fn hostile_schedules() {
    let count = std::env::var("ALLFUSE_SCHEDULES").map_or(300, |count| count.parse().unwrap());
    let worlds = [(2, TransportKind::Peer), (3, TransportKind::Peer), (2, TransportKind::Host)];
    let worlds = worlds.map(|(ranks, transport)| {
        World::connect(WorldSpec { transport, multicast: ranks == 3, ..WorldSpec::new(ranks, 8) })
    });
    for seed in 0..count {
        let run = || run(&worlds[seed as usize % 3], Rng::with_seed(seed));
        assert!(catch_unwind(AssertUnwindSafe(run)).is_ok(), "seed {seed} fails");
    }
}

#[test]
fn sixteen_short_sums_are_one_launch() {
    for transport in [TransportKind::Peer, TransportKind::Host] {
        let world = World::connect(WorldSpec { transport, ..WorldSpec::new(2, 64) });
        let sum = |at: u64| Call::flat_all_reduce(4096, DType::Bf16, Op::Sum, at << 16, at << 16);
        let (rank, calls) = (&world.ranks[0], Vec::from_iter((1..=16).map(sum)));
        // SAFETY: the launch is only captured.
        let kernels =
            rank.capture(|stream| unsafe { rank.communicator.launch_group(&calls, stream) });
        assert_eq!(kernels.len(), 1, "{transport}");
    }
}

/// What the last rank does wrong in its first group.
#[derive(Clone, Copy, PartialEq)]
enum Mistake {
    OtherLength,
    /// It cuts the group after so many calls, one before its end. All groups are alike, and so are their numbers.
    Cut(usize),
}

/// `call` counts the calls of all groups.
fn value(rank: usize, call: usize, index: usize) -> f32 {
    (100_000 * rank + 1000 * call + index) as f32
}

/// Each rank has some outputs replace the input of the call before, and so cuts its launches in its own way.
fn run(world: &World, mut rng: Rng) {
    let mistakes = [Mistake::OtherLength, Mistake::Cut(1), Mistake::Cut(2)];
    let mistake = mistakes.get(rng.usize(..7)).copied();
    let (ranks, is_wrong, mut groups) = (world.spec.ranks, mistake.is_some(), Vec::new());
    for _ in 0..3 {
        let (root, length) = (rng.bool().then(|| rng.usize(..ranks)), rng.usize(1..5));
        let count = |_| if rng.u8(..8) == 0 { LONGEST } else { rng.choice([4, 4, 40]).unwrap() };
        groups.push(Vec::from_iter((0..length).map(count).map(|count| Member { count, root })));
    }
    if let Some(Mistake::Cut(calls)) = mistake {
        groups.fill(vec![Member { count: 4, root: None }; calls + 1]);
    }
    let ((mut gpus, mut address_map), mut outputs) = (world.begin(0), Vec::new());
    for (rank, gpu) in gpus.iter_mut().enumerate() {
        for (index, group) in groups.iter().enumerate() {
            let own_mistake = mistake.filter(|_| (rank + 1, index) == (ranks, 0));
            let (mut calls, mut earlier_input) = (Vec::new(), None);
            for (call, &Member { mut count, root }) in (10 * index..).zip(group) {
                if own_mistake == Some(Mistake::OtherLength) && call == 0 {
                    count = if count == LONGEST { 4 } else { LONGEST };
                }
                let values = Vec::from_iter((0..LONGEST).map(|at| value(rank, call, at)));
                let mut new = || address_map.add_tensor(rank, bytemuck::cast_slice(&values), true);
                let from = new();
                let to =
                    earlier_input.replace(from).filter(|_| rng.u8(..3) == 0).unwrap_or_else(new);
                calls.push(match root {
                    None => Call::flat_all_reduce(count, DType::F32, Op::Sum, from, to),
                    Some(root) => Call::broadcast(4 * count, root, from, to),
                });
                outputs.push((rank, to, call, Member { count, root }));
            }
            let (own, is_admitted) = (&world.ranks[rank], rng.u8(..4) == 0);
            let most = if let Some(Mistake::Cut(calls)) = own_mistake { calls } else { usize::MAX };
            for calls in calls.chunks(most) {
                if let Some(Mistake::Cut(_)) = mistake {
                    own.communicator.set_next_call(0);
                }
                // SAFETY: the launch is only captured.
                let launch = |stream| unsafe {
                    own.communicator.launch_group_with(calls, stream, |_| is_admitted)
                };
                gpu.queue(0, own.capture(launch));
            }
        }
    }
    let mut simulation = Simulation::new(gpus, address_map, rng);
    let before = [0, 1, 2].map(|channel| world.header_from(ranks - 1, channel, &simulation.memory));
    simulation.run();
    if let Some(Mistake::Cut(calls)) = mistake {
        let after = world.header_from(ranks - 1, calls, &simulation.memory);
        assert_eq!(after, before[calls], "a header after giving up");
    }
    for fault in (0..ranks).map(|rank| world.fault(rank, &simulation.memory)) {
        let is_mismatch = matches!(fault, Some(Fault::Mismatch { .. }));
        assert!(if is_wrong { is_mismatch } else { fault.is_none() }, "{fault:?}");
    }
    for (rank, to, call, Member { count, root }) in outputs {
        let sources = root.map_or(0..ranks, |root| root..root + 1);
        for (index, bits) in simulation.memory.read(rank, to, 4 * count).into_iter().enumerate() {
            let (found, right): (f32, f32) =
                (f32::from_bits(bits), sources.clone().map(|it| value(it, call, index)).sum());
            assert!(
                found == right || (is_wrong && found.is_nan()),
                "rank {rank}: {found}, not {right}"
            );
        }
    }
}
