//! Calls whose grids differ, so that some blocks have no partner to find the mismatch with.

use fastrand::Rng;

use crate::verifier::simulation::Simulation;
use crate::verifier::workload::world::{World, WorldSpec};
use crate::{Call, DType, Fault, Op, TransportKind};

/// Elements that fit one block, and elements that do not.
const SHORT: usize = 4;
const LONG: usize = 4096;

/// Rank 1's second call equals rank 0's first. Their numbers are equal too, as two replays' can be.
#[test]
fn a_block_without_a_partner_meets_no_later_call() {
    for transport in [TransportKind::Peer, TransportKind::Host] {
        let world = World::connect(WorldSpec { transport, ..WorldSpec::new(2, 8) });
        (0..20).for_each(|seed| run(&world, Rng::with_seed(seed)));
    }
}

fn run(world: &World, rng: Rng) {
    let ((mut gpus, mut address_map), mut outputs) = (world.begin(0), Vec::new());
    for (rank, count) in [(0, LONG), (1, SHORT), (1, LONG)] {
        let ones = vec![1.0_f32; count];
        let tensor = address_map.add_tensor(rank, bytemuck::cast_slice(&ones), true);
        let call = Call::flat_all_reduce(count, DType::F32, Op::Sum, tensor, tensor);
        let (own, communicator) = (&world.ranks[rank], &world.ranks[rank].communicator);
        assert_eq!(communicator.plan(&call).unwrap().blocks() > 1, count == LONG);
        communicator.set_next_call(0);
        // SAFETY: the launch is only captured.
        gpus[rank].queue(0, own.capture(|stream| unsafe { communicator.launch(&call, stream) }));
        outputs.push((rank, tensor, count));
    }
    let mut simulation = Simulation::new(gpus, address_map, rng);
    let before = world.header_from(1, 1, &simulation.memory);
    simulation.run();
    let memory = &simulation.memory;
    assert_eq!(world.header_from(1, 1, memory), before, "a header after giving up");
    for (rank, tensor, count) in outputs {
        assert!(matches!(world.fault(rank, memory), Some(Fault::Mismatch { .. })));
        assert!(memory.read(rank, tensor, 4 * count).iter().all(|&it| f32::from_bits(it).is_nan()));
    }
}
