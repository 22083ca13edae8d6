//! Launch shapes: each is offered only where it fits, and none changes a bit.

use std::collections::HashSet;

use allfuse::{Broadcast, Call, Config, CpuOptions, DType, Device, Plan, RmsNorm, Shape, Strategy};
use allfuse_reference::Format::{self, Bf16, F32};

use crate::rig::{Group, Job, Machine, Mode, STRATEGIES, Staged, dtype, path};

everywhere!(
    every_plan_has_the_same_bits,
    bare_tensors_on_one_rank,
    bare_tensors_on_two_ranks,
    every_hidden_size_has_a_plan_that_covers_it,
);
elsewhere!(every_plan_has_the_same_bits, every_hidden_size_has_a_plan_that_covers_it);

fn run_every_plan(group: &Group, job: &Job) {
    run_plans(group, job, |_| true);
}

fn run_plans(group: &Group, job: &Job, is_wanted: impl Fn(Plan) -> bool) {
    let (automatic, plans) = (group.run(job), group.plans(job));
    // This also fails if the library has a strategy that the suite does not list.
    let offered: HashSet<_> = plans.iter().map(Plan::strategy).collect();
    assert_eq!(offered, HashSet::from_iter(group.strategies()), "{job:?}");
    assert!(plans.iter().any(|&plan| is_wanted(plan)), "{job:?}: no such plan");
    for plan in plans.into_iter().filter(|&plan| is_wanted(plan) && group.is_worth_running(plan)) {
        let job = Job { plan: Some(plan), ..job.clone() };
        assert_eq!(group.run(&job), automatic, "{job:?}");
    }
}

fn every_plan_has_the_same_bits(machine: &Machine) {
    machine.for_each_world(|group| {
        let (tokens, hidden) = machine.size((3, 1048 / group.size() / 4 * 4), (21, 4100));
        let job = group.job(F32, tokens, hidden, 0);
        run_every_plan(group, &job);
        run_every_plan(group, &job.plain());
        // These paths have other kernels for the 16-bit types than for f32, or have none for f32.
        run_plans(group, &group.job(Bf16, tokens, 2 * hidden, 0), |plan| {
            ["posted", "flagged"].iter().any(|kind| path(plan).contains(kind))
        });
    });
}

/// Runs every kernel on tensors that fill their allocations, where a memory checker sees overruns.
fn bare_tensors(group: &Group) {
    for format in Format::ALL {
        for (tokens, packs) in [(9, 1), (2, 259)] {
            let job = group.job(format, tokens, packs * format.per_pack(), 0);
            let job = Job { guarded: false, ..job };
            run_every_plan(group, &job);
            run_every_plan(group, &job.plain());
        }
    }
}

/// One rank waits for no other, so this runs even under a tool that serialises kernels.
fn bare_tensors_on_one_rank(machine: &Machine) {
    machine.with_group(1, bare_tensors);
}

fn bare_tensors_on_two_ranks(machine: &Machine) {
    machine.with_group(2, bare_tensors);
}

fn every_hidden_size_has_a_plan_that_covers_it(machine: &Machine) {
    machine.for_each_world(|group| {
        let communicator = group.communicator();
        for (format, most) in [(Bf16, 16_384), (F32, 1024)] {
            let step = format.per_pack();
            let widest = (1..=8).map(|eighths| eighths * Shape::MAX_HIDDEN / 8);
            for hidden in (step..=most).step_by(step).chain(widest) {
                let shape = Shape::new(1 + hidden / step % 300, hidden, dtype(format));
                assert!(communicator.supports(shape), "{shape}");
                // Nothing is launched, so the addresses need only lie apart.
                let call = Call::fused(shape, 1 << 40, RmsNorm::new(2 << 40, 3 << 40));
                for strategy in STRATEGIES.and_auto() {
                    let plan = communicator.plan(&call.strategy(strategy)).unwrap();
                    let (cluster, threads) = (plan.cluster_size(), plan.threads_per_block());
                    let reach = cluster * threads * plan.packs_per_thread() * step;
                    let fits = cluster <= 8 && threads <= 1024 && plan.blocks() % cluster == 0;
                    assert!(fits && reach >= hidden, "{shape}: {plan}");
                    assert!(
                        plan.strategy() == strategy || !group.strategies().contains(&strategy),
                        "{plan}"
                    );
                }
            }
        }
        let staged = Staged::new(group, &group.job(Bf16, 4, 4096, 0));
        let plan = communicator.plan(&staged.call(0)).unwrap();
        group.on_each(|rank| {
            assert_eq!(rank.communicator.plan(&staged.call(rank.index))?, plan);
            assert!(rank.communicator.plans(&staged.call(rank.index))?.contains(&plan));
            Ok(())
        });
    });
}

#[test]
fn a_plan_multicasts_where_that_saves_traffic_or_is_demanded() {
    use Broadcast::{Multicast, Unicast};
    let broadcasts = |world_size, config: Config| {
        let group = Group::connect(&Machine::cpu(true).devices(world_size), &config);
        let calls = [(1, Strategy::OneShot), (64, Strategy::OneShot), (64, Strategy::Pull)];
        calls.map(|(tokens, strategy)| {
            let shape = Shape::new(tokens, 1024, DType::Bf16);
            let call = Call::fused(shape, 1 << 40, RmsNorm::new(2 << 40, 3 << 40));
            group.communicator().plan(&call.strategy(strategy)).unwrap().broadcast()
        })
    };
    let config = || Config::new(DType::Bf16).max_hidden(1024);
    assert_eq!(broadcasts(4, config()), [Unicast, Multicast, Unicast]);
    assert_eq!(broadcasts(2, config()), [Unicast; 3]);
    assert_eq!(broadcasts(2, config().broadcast(Multicast)), [Multicast, Multicast, Unicast]);
    assert_eq!(broadcasts(4, config().broadcast(Unicast)), [Unicast; 3]);
}

#[test]
fn any_number_of_sms_can_be_planned_for() {
    let device = Device::cpu(CpuOptions::new().sm_count(u32::MAX));
    let group = Group::connect(&[device], &Config::new(DType::Bf16));
    let job = group.job(Bf16, 3, 520, 0);
    group.run_all(Mode::Eager, &[job.clone().plain(), job]);
}
