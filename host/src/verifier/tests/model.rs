//! Litmus tests: the simulation on small kernels whose possible outcomes are known.

use std::collections::BTreeSet;
use std::sync::Arc;

use allfuse_emulator::{Emulated, Launch};
use allfuse_kernels::abi::layout::shared;
use allfuse_kernels::abi::stages::Stages;
use allfuse_kernels::abi::{Address, Constants, Generation, Pack, WARP_SIZE};
use allfuse_kernels::hardware::{Target, Thread};
use fastrand::Rng;

use crate::verifier::model::address_map::AddressMap;
use crate::verifier::model::gpu::Gpu;
use crate::verifier::model::stepper::Kernel;
use crate::verifier::simulation::Simulation;

type Body = fn(Emulated, Packs);

/// Three packs of zeros in rank 0's memory, which both ranks reach.
#[derive(Clone, Copy)]
struct Packs {
    data: Target,
    flag: Target,
    result: Target,
}

const ONES: Pack = Pack([1; 4]);
const MULTICAST: Address = 1 << 40;

/// Runs a cluster of two blocks of two warps on each rank, and returns the result.
fn run(bodies: [Body; 2], seed: u64) -> Vec<u32> {
    let mut address_map = AddressMap::default();
    let start = address_map.add_tensor(0, &[0; 48], true);
    address_map.map(1, start, 0);
    address_map.map_multicast(1, MULTICAST, vec![0]);
    let [data, flag, result] = [0, 16, 32].map(|offset| Target::at(start + offset));
    let gpu = |(rank, body): (usize, Body)| {
        let entry = |thread, args: *const ()| {
            // SAFETY: the arguments below.
            let (body, packs) = unsafe { *args.cast::<(Body, Packs)>() };
            body(thread, packs);
        };
        let (clusters, cluster_size, block_threads) = (1, 2, 2 * WARP_SIZE);
        let constants = Constants::new(Generation::HOPPER, 2, Stages::NONE);
        let mut gpu = Gpu::new(rank, 2);
        let args = Arc::new((body, Packs { data, flag, result }));
        let launch = Launch { entry, constants, clusters, cluster_size, block_threads, args };
        gpu.queue(0, vec![Kernel { launch, pdl: false, cluster_sms: 1 }]);
        gpu
    };
    let gpus = bodies.into_iter().enumerate().map(gpu).collect();
    let mut simulation = Simulation::new(gpus, address_map, Rng::with_seed(seed));
    simulation.run();
    simulation.memory.read(0, result.address, 16)
}

fn outcomes(reader: Body, writer: Body) -> BTreeSet<Vec<u32>> {
    (0..200).map(|seed| run([reader, writer], seed)).collect()
}

fn block_sync(thread: impl Thread) {
    thread.barrier::<0>(2 * WARP_SIZE);
}

fn is_thread(thread: impl Thread, index: u32) -> bool {
    (thread.block_in_cluster(), thread.thread_idx()) == (0, index)
}

/// One warp writes the data, and another the flag.
fn write<const BARRIER: bool, const FENCE: bool>(thread: Emulated, packs: Packs) {
    let when = |index, to: Target| Target::when(is_thread(thread, index), to.address);
    // SAFETY: a stepper touches no memory.
    unsafe { thread.store_relaxed_sys(when(0, packs.data), ONES) };
    if BARRIER {
        block_sync(thread);
    }
    if FENCE {
        thread.fence_sys();
    }
    // SAFETY: as above.
    unsafe { thread.store_relaxed_sys(when(WARP_SIZE, packs.flag), ONES) };
}

fn read<const ACQUIRE: bool, const FENCE: bool>(thread: Emulated, packs: Packs) {
    let load = if ACQUIRE { Thread::load_acquire_sys } else { Thread::load_relaxed_sys };
    if is_thread(thread, 0) {
        // SAFETY: a stepper touches no memory.
        unsafe {
            while load(thread, packs.flag, Pack::ZERO) != ONES {
                thread.spin();
            }
            if FENCE {
                thread.fence_sys();
            }
            thread.store_streaming(packs.result, thread.load(packs.data, Pack::ZERO));
        }
    }
}

#[test]
fn a_message_is_whole_only_with_the_barrier_the_release_and_the_acquire() {
    let whole = BTreeSet::from([ONES.0.to_vec()]);
    assert_eq!(outcomes(read::<true, false>, write::<true, true>), whole);
    assert_eq!(outcomes(read::<false, true>, write::<true, true>), whole);
    for outcomes in [
        outcomes(read::<true, false>, write::<false, true>),
        outcomes(read::<true, false>, write::<true, false>),
        outcomes(read::<false, false>, write::<true, true>),
    ] {
        let is_torn = |words: &Vec<u32>| words.contains(&0) && words.contains(&1);
        assert!(outcomes.contains(&vec![0; 4]) && outcomes.iter().any(is_torn), "{outcomes:?}");
    }
}

#[test]
fn a_seed_gives_the_same_schedule_again() {
    let racy = |seed| run([read::<false, false>, write::<false, false>], seed);
    assert!((0..100).all(|seed| racy(seed) == racy(seed)));
}

#[test]
fn misuse_is_flagged() {
    // SAFETY: a stepper touches no memory.
    let misuses: [(&str, Body); 8] = unsafe {
        [
            ("out of bounds", |it, packs| {
                it.store_streaming(Target::at(packs.result.address + 16), ONES);
            }),
            ("misaligned", |it, packs| _ = it.load(Target::at(packs.data.address + 4), ONES)),
            ("plain access to a multicast", |it, _| {
                it.store_relaxed_sys(Target::at(MULTICAST), ONES);
            }),
            ("no multicast address", |it, packs| it.multicast_relaxed_sys(packs.data, ONES)),
            ("waits at a barrier", |it, _| _ = (it.thread_idx() > 0).then(|| block_sync(it))),
            ("mixed at one barrier", |it, _| match it.thread_idx() < WARP_SIZE {
                true => block_sync(it),
                false => it.barrier::<0>(3 * WARP_SIZE),
            }),
            ("an arrival before", |it, _| it.cluster_wait()),
            ("has exited", |it, _| {
                it.init_mbarrier(shared::mbarrier(0));
                it.cluster_arrive_relaxed();
                it.cluster_wait();
                it.store_async(1, shared::run_sum(0, 0), 0, shared::mbarrier(0));
            }),
        ]
    };
    for (complaint, body) in misuses {
        let panic = (0..20)
            .find_map(|seed| std::panic::catch_unwind(|| run([|_, _| (), body], seed)).err());
        let panic = panic.expect(complaint);
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap();
        assert!(text.contains(complaint), "{text}");
    }
}
