//! Calls in sequence: stale slots, late ranks, overlapping kernels and replayed graphs.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;
use std::time::Duration;

use allfuse::{Config, DType, Release};
use allfuse_reference::Format::{self, Bf16, F32};
use itertools::iproduct;

use crate::rig::{Group, Job, Machine, Mode, Place, Role, STRATEGIES, Staged};

everywhere!(
    old_data_never_passes_for_new,
    #[ignore = "cannot fail: the CPU back end never overlaps the kernels of a stream"]
    no_tensor_is_touched_before_the_previous_kernel_ends,
    #[ignore = "cannot fail: the CPU back end never overlaps the kernels of a stream"]
    a_kernel_released_early_still_sees_the_outputs,
    each_call_sees_the_residual_of_the_last,
    graphs_replay_on_new_inputs_between_eager_calls,
    each_rank_can_have_its_own_thread,
    a_panic_ends_a_capture,
);
elsewhere!(graphs_replay_on_new_inputs_between_eager_calls);

const LATE: Duration = Duration::from_millis(1);

fn a_panic_ends_a_capture(machine: &Machine) {
    let stream = machine.devices(1)[0].stream().unwrap();
    let capture = || stream.capture(|| resume_unwind(Box::new("the application panics")));
    assert!(catch_unwind(AssertUnwindSafe(capture)).is_err());
    assert_eq!(stream.upload(&[7_u32]).unwrap().read().unwrap(), [7]);
}

fn old_data_never_passes_for_new(machine: &Machine) {
    machine.for_each_world(|group| {
        let sequence = |vary: bool| {
            let tokens = [128, 1, 1, 128, 3, 64, 1, 128].into_iter().enumerate();
            let jobs = tokens.map(|(step, tokens)| {
                let turn = if vary { step } else { 0 };
                let hidden = machine.size([16, 40, 8], [1024, 2056, 8])[turn % 3];
                let job = group.job(Format::ALL[turn / 2 % 3], tokens, hidden, step);
                let job = Job { straggler: Some((step % group.size(), LATE)), ..job };
                if turn % 4 == 3 { job.plain() } else { job }
            });
            jobs.collect::<Vec<_>>()
        };
        for (mode, strategy) in STRATEGIES.cycle_with(Mode::ALL) {
            let steady: Vec<_> = sequence(false).iter().map(|job| job.using(strategy)).collect();
            group.run_all(mode, &steady);
        }
        let mixed = STRATEGIES.cycle_with(sequence(true)).into_iter();
        group.run_all(Mode::Eager, &mixed.map(|(job, s)| job.using(s)).collect::<Vec<_>>());
    });
}

/// The previous kernel lets ours start at once, and only much later writes one of its tensors. An
/// input read too soon is NaN, and an output written too soon is overwritten with NaN.
fn no_tensor_is_touched_before_the_previous_kernel_ends(machine: &Machine) {
    machine.with_group(2, |group| {
        let jobs = group.on_each_path(&group.job(Bf16, 3, 1024, 0));
        for (job, mode) in iproduct!(jobs, Mode::ALL) {
            let without_pdl = group.run(&Job { pdl: false, ..job.clone() });
            let source = Staged::new(group, &job);
            for role in [Role::Input, Role::Residual, Role::Weight, Role::Total, Role::Normed] {
                let mut staged = Staged::new(group, &job);
                staged.poison(role);
                group.perform(mode, 1, |rank, _| {
                    let [from, to] = [&source, &staged].map(|set| set.address(rank.index, role));
                    rank.copy_late(from, to, staged.bytes(role), LATE)?;
                    staged.launch(rank)
                });
                assert_eq!(staged.verify(), without_pdl, "{role:?}, {mode:?}, {job:?}");
            }
        }
    });
}

fn a_kernel_released_early_still_sees_the_outputs(machine: &Machine) {
    machine.with_group(2, |group| {
        for job in group.on_each_path(&group.job(Bf16, 3, 1024, 0).plain()) {
            for (release, mode) in iproduct!([Release::Early, Release::Late], Mode::ALL) {
                let job = Job { release, straggler: Some((1, LATE)), ..job.clone() };
                let [staged, copy] = [(); 2].map(|()| Staged::new(group, &job));
                group.perform(mode, 1, |rank, _| {
                    let role = Role::Total;
                    let [from, to] = [&staged, &copy].map(|set| set.address(rank.index, role));
                    staged.launch(rank)?;
                    rank.copy_late(from, to, staged.bytes(role), Duration::ZERO)
                });
                copy.verify();
            }
        }
    });
}

/// In one context the ranks compete for SMs. A rank's next call must leave its late peer room to start.
#[gpu_test::gpu_test]
fn gpu_a_rank_that_is_ahead_leaves_room_in_a_shared_context() {
    let machine = Machine::gpu();
    let config = machine.configure(Config::new(DType::Bf16)).timeout(Duration::from_secs(10));
    let group = Group::connect(&machine.devices_in_one_context(2), &config);
    // Two grids fill the GPU only if each takes all of a rank's share, which is 66 SMs of an H100.
    for tokens in [16, 64, 66, 128, 132, 256, 260, 264, 512] {
        let fused = group.job(Bf16, tokens, 4096, 0);
        for job in [fused.clone(), fused.plain()] {
            let staged = Staged::new(&group, &job);
            let calls = |rank: &_| (0..8).try_for_each(|_| staged.launch(rank));
            for head_start in [Duration::ZERO, LATE].repeat(4) {
                group.on_each(|rank| calls(rank).map(|()| thread::sleep(head_start)));
                group.finish();
            }
            group.perform(Mode::Graph, 1, |rank, _| calls(rank));
            staged.verify();
        }
    }
}

/// As in a model, whose residual is updated in place by every layer.
fn each_call_sees_the_residual_of_the_last(machine: &Machine) {
    let layers = machine.size(6, 200);
    machine.for_each_world(|group| {
        for (mode, strategy) in iproduct!(Mode::ALL, STRATEGIES) {
            let job = Job { total: Place::OverResidual, strategy, ..group.job(F32, 2, 136, 0) };
            let staged = Staged::new(group, &job);
            group.perform(mode, layers, |rank, _| staged.launch(rank));
            let last = (1..layers).fold(job, |job, _| {
                let residual = job.problem.solve().total;
                job.with_norm(|norm| norm.residual = Some(residual))
            });
            for rank in 0..group.size() {
                last.problem.solve().check(&staged.read(rank)).unwrap();
            }
        }
    });
}

/// The graphs have odd and even numbers of calls, so that replays start in each of the buffers.
fn graphs_replay_on_new_inputs_between_eager_calls(machine: &Machine) {
    machine.with_group(2, |group| {
        let job = |call: usize, seed| group.job(Bf16, 1 + call % 2, 64, seed);
        let stage = |(call, strategy)| Staged::new(group, &job(call, 0).using(strategy));
        let mut staged: Vec<_> = STRATEGIES.cycle_with(0..5).into_iter().map(stage).collect();
        let graphs = [1, 2, 4].map(|calls| {
            let launches = |rank: &_| staged[..calls].iter().try_for_each(|call| call.launch(rank));
            (calls, group.capture(launches))
        });
        for replay in 0..1000 {
            let (calls, graphs) = &graphs[replay % 3];
            let eager = (replay % 5 < 2).then_some(4);
            let used = || (0..*calls).chain(eager);
            used().for_each(|call| staged[call].reload(job(call, replay * 5 + call).problem));
            group.replay(graphs);
            eager.into_iter().for_each(|call| group.on_each(|rank| staged[call].launch(rank)));
            group.finish();
            used().for_each(|call| drop(staged[call].verify()));
        }
    });
}

fn each_rank_can_have_its_own_thread(machine: &Machine) {
    machine.with_group(4, |group| {
        let calls = STRATEGIES.cycle_with(0..12).into_iter();
        let jobs = calls.map(|(call, strategy)| group.job(Bf16, call, 264, call).using(strategy));
        let staged: Vec<_> = jobs.map(|job| Staged::new(group, &job)).collect();
        thread::scope(|scope| {
            for rank in &group.ranks {
                scope.spawn(|| staged.iter().try_for_each(|call| call.launch(rank)).unwrap());
            }
        });
        group.finish();
        staged.iter().for_each(|call| drop(call.verify()));
    });
}
