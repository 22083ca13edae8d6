//! Calls that could fill the GPU, beside other communicators and late ranks. Emulated streams never
//! run out of SMs, so the CPU's tests of this are the verifier's.

use std::thread::sleep;
use std::time::Duration;

use allfuse::Config;
use itertools::iproduct;

use super::{Sum, config};
use crate::rig::{Group, Machine, Mode};

/// From one block to far more rows than a GPU has SMs.
const TOKENS: [usize; 4] = [1, 700, 5000, 40_000];
const LATE: Duration = Duration::from_millis(5);

fn impatient(machine: &Machine) -> Config {
    machine.configure(config()).timeout(Duration::from_secs(10))
}

fn stage(group: &Group, tokens: usize, value: f32) -> Vec<Sum> {
    group.ranks.iter().map(|rank| Sum::new(rank, tokens, value)).collect()
}

/// Rank 0 starts one communicator's call first, and rank 1 the other's.
#[gpu_test::gpu_test]
fn gpu_two_communicators_may_start_in_different_orders() {
    let machine = Machine::gpu();
    for devices in [machine.devices(2), machine.devices_in_one_context(2)] {
        let groups = [(); 2].map(|()| Group::connect(&devices, &impatient(&machine)));
        for (tokens, mode) in iproduct!(TOKENS, Mode::ALL) {
            let sums = [0, 1].map(|which| stage(&groups[which], tokens, 1.0 + which as f32));
            let calls = |which: usize, rank: usize| {
                (0..4).try_for_each(|_| groups[which].ranks[rank].launch(&sums[which][rank].call()))
            };
            let graphs = (mode == Mode::Graph)
                .then(|| [0, 1].map(|which| groups[which].capture(|it| calls(which, it.index))));
            for (which, rank) in [(0, 0), (1, 1), (1, 0), (0, 1)] {
                let stream = &groups[which].ranks[rank].stream;
                // SAFETY: the sums outlive the replays.
                let replay =
                    |it: &[Vec<allfuse::Graph>; 2]| unsafe { it[which][rank].launch(stream) };
                graphs.as_ref().map_or_else(|| calls(which, rank), replay).unwrap();
                sleep(LATE);
            }
            groups.iter().for_each(Group::finish);
            iproduct!([0, 1], [0, 1])
                .for_each(|(it, rank)| sums[it][rank].assert_is(2.0 + 2.0 * it as f32));
        }
    }
}

/// The late rank first runs a kernel on every SM.
#[gpu_test::gpu_test]
fn gpu_a_waiting_call_leaves_room_for_a_late_ranks_work() {
    let machine = Machine::gpu();
    for world_size in [2, 3] {
        let devices = machine.devices_in_one_context(world_size);
        let group = Group::connect(&devices, &impatient(&machine));
        for tokens in TOKENS {
            let (sums, source) = (stage(&group, tokens, 0.0), stage(&group, tokens, 1.0));
            for rank in &group.ranks {
                let [from, to] = [&source, &sums].map(|it| &it[rank.index].input);
                rank.copy_late(from.address(), to.address(), 4 * to.len(), Duration::ZERO).unwrap();
                rank.launch(&sums[rank.index].call()).unwrap();
                sleep(LATE);
            }
            group.finish();
            sums.iter().for_each(|sum| sum.assert_is(world_size as f32));
        }
    }
}

/// With waiting blocks on every SM, other streams' kernels could leave the last rank no room that suits it.
#[gpu_test::gpu_test]
fn gpu_ranks_of_one_context_leave_the_last_some_whole_sms() {
    let machine = Machine::gpu();
    for world_size in [2, 4] {
        let devices = machine.devices_in_one_context(world_size);
        let name = devices[0].to_string();
        let sms: usize = name.rsplit(' ').nth(1).unwrap().parse().unwrap();
        let group = Group::connect(&devices, &impatient(&machine));
        let sums = stage(&group, 40_000, 1.0);
        for plan in group.communicator().plans(&sums[0].call()).unwrap() {
            assert!((world_size - 1) * plan.blocks() < sms, "{plan} on {name}");
            group.perform(Mode::Eager, 1, |rank, _| {
                rank.launch(&sums[rank.index].call().plan(plan))
            });
        }
        sums.iter().for_each(|sum| sum.assert_is(world_size as f32));
    }
}
