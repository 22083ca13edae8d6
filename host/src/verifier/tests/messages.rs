//! Messages between pairs of ranks, under hostile schedules.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

use crate::verifier::simulation::Simulation;
use crate::verifier::workload::world::{World, WorldSpec};
use crate::{Fault, TransportKind};

/// A message's two ranks and its words.
struct Parcel {
    ends: [usize; 2],
    words: Vec<u32>,
}

#[test]
fn hostile_schedules() {
    let count = std::env::var("ALLFUSE_SCHEDULES").map_or(120, |count| count.parse().unwrap());
    let worlds = [(2, TransportKind::Peer), (3, TransportKind::Host)].map(|(ranks, transport)| {
        World::connect(WorldSpec { transport, has_messages: true, ..WorldSpec::new(ranks, 2) })
    });
    for seed in 0..count {
        let run = || run(&worlds[seed as usize % 2], Rng::with_seed(seed));
        assert!(catch_unwind(AssertUnwindSafe(run)).is_ok(), "seed {seed} fails");
    }
}

/// Most are short, and so use the first links again and again. A few have chunks of several runs.
fn draw(world: &World, rng: &mut Rng) -> Parcel {
    let longest_of_one_run = world.ranks[0].communicator.limits().links.per_peer as usize * 128;
    let length = if rng.u8(..30) == 0 { longest_of_one_run + 4 } else { rng.usize(..300) };
    let word = |_| if rng.u8(..8) == 0 { u32::MAX } else { rng.u32(..) };
    let words = (0..length).map(word).collect();
    Parcel { ends: [(); 2].map(|()| rng.usize(..world.spec.ranks)), words }
}

/// Each rank cuts the parcels into transfers in its own way. In some runs one receiver expects more.
fn run(world: &World, mut rng: Rng) {
    let parcels = Vec::from_iter((0..rng.usize(6..16)).map(|_| draw(world, &mut rng)));
    let wrong = rng.usize(..6 * parcels.len());
    let wrong = parcels.get(wrong).is_some_and(|it| it.ends[0] != it.ends[1]).then_some(wrong);
    let ((mut gpus, mut address_map), mut outputs) = (world.begin(0), Vec::new());
    for (rank, gpu) in gpus.iter_mut().enumerate() {
        let communicator = &world.ranks[rank].communicator;
        let mut messages = communicator.messages();
        for (index, Parcel { ends: [sender, receiver], words }) in parcels.iter().enumerate() {
            // The model has tensors of whole packs.
            let mut image = bytemuck::cast_slice(words).to_vec();
            let bytes = image.len();
            image.resize(bytes / 16 * 16 + 32, 0);
            if rank == *sender {
                messages =
                    messages.send(*receiver, address_map.add_tensor(rank, &image, false), bytes);
            }
            if rank == *receiver {
                let to = address_map.add_tensor(rank, &vec![0xA5; image.len()], true);
                messages =
                    messages.receive(*sender, to, bytes + 4 * usize::from(wrong == Some(index)));
                outputs.push((rank, to, words));
            }
            if rng.bool() || index + 1 == parcels.len() {
                let group = std::mem::replace(&mut messages, communicator.messages());
                // SAFETY: the launch is only captured.
                let transfer = |stream| unsafe { communicator.transfer(&group, stream) };
                gpu.queue(0, world.ranks[rank].capture(transfer));
            }
        }
    }
    let mut simulation = Simulation::new(gpus, address_map, rng);
    simulation.run();
    let faults =
        Vec::from_iter((0..world.spec.ranks).map(|it| world.fault(it, &simulation.memory)));
    if let Some(Parcel { ends: [sender, receiver], .. }) = wrong.map(|index| &parcels[index]) {
        let fault = &faults[*receiver];
        assert!(
            matches!(fault, Some(Fault::WrongMessage { peer, .. }) if peer == sender),
            "{fault:?}"
        );
        return;
    }
    assert!(faults.iter().all(Option::is_none), "{faults:?}");
    for (rank, to, words) in outputs {
        let found = simulation.memory.read(rank, to, 4 * words.len() / 16 * 16 + 16);
        assert!(found.starts_with(words) && found[words.len()] == 0xA5A5_A5A5, "rank {rank}");
    }
}
