//! A rank that comes late, or never.

use std::thread;
use std::time::{Duration, Instant};

use allfuse::{Error, Fault};
use allfuse_reference::Format::Bf16;
use itertools::iproduct;

use super::{assert_nan, connect, fault_of, in_place, reset, revive};
use crate::rig::{Job, Machine, Mode, Role, STRATEGIES, Staged};

everywhere!(
    a_missing_rank_is_named_and_the_queue_drains,
    every_path_stops_at_its_deadline,
    a_slow_rank_succeeds,
    another_thread_can_abort_a_wait,
    a_rank_can_be_dropped_with_work_queued,
);
elsewhere!(every_path_stops_at_its_deadline);

/// A deadline that a passing test never reaches.
const FAR: Duration = Duration::from_secs(20);

fn a_missing_rank_is_named_and_the_queue_drains(machine: &Machine) {
    const QUEUED: usize = 16;
    let timeout = Duration::from_millis(machine.size(3000, 400));
    let mut group = connect(machine, 3, timeout);
    let job = |call| {
        let job = group.job(Bf16, 1 + call * machine.size(1, 20), 520, call);
        in_place(if call % 4 == 2 { job.plain() } else { job })
    };
    group.run(&job(0));
    let stage = |(call, strategy)| Staged::new(&group, &job(call).using(strategy));
    let queued: Vec<_> = STRATEGIES.cycle_with(1..=QUEUED).into_iter().map(stage).collect();
    let [source, copy] = [0, 1].map(|_| Staged::new(&group, &group.job(Bf16, 1, 8, 0).plain()));

    let (survivors, start) = ([0, 2], Instant::now());
    for rank in survivors {
        queued.iter().try_for_each(|call| call.launch(&group.ranks[rank])).unwrap();
    }
    for rank in survivors {
        let fault = fault_of(&group, rank);
        let Fault::Timeout { call, missing, .. } = &fault else { panic!("{fault}") };
        assert_eq!((call.number, call.shape, &missing[..]), (1, job(1).shape(), &[1][..]));
        assert!(fault.to_string().ends_with("rank 1 is missing"), "{fault}");
    }
    let waited = start.elapsed();
    assert!(timeout <= waited && waited < timeout * QUEUED as u32 / 2, "waited {waited:?}");

    for rank in survivors.map(|rank| &group.ranks[rank]) {
        queued.iter().for_each(|call| assert_nan(call, rank.index));
        assert!(matches!(source.launch(rank), Err(Error::Fault(_))));
        // The context has survived: it runs other kernels.
        let (from, to) = (source.address(rank.index, Role::Input), Role::Total);
        rank.copy_late(from, copy.address(rank.index, to), copy.bytes(to), Duration::ZERO).unwrap();
        assert!(!copy.read(rank.index).are_all_nan());
    }
    revive(&mut group);
}

/// Only the first call of a queue waits for the deadline, so here each path takes its turn at being first.
fn every_path_stops_at_its_deadline(machine: &Machine) {
    let mut group = connect(machine, 2, Duration::from_millis(20));
    for job in group.on_each_path(&in_place(group.job(Bf16, 3, 520, 0))) {
        let staged = Staged::new(&group, &job);
        staged.launch(&group.ranks[0]).unwrap();
        let fault = fault_of(&group, 0);
        let Fault::Timeout { call, missing, .. } = &fault else { panic!("{job:?}: {fault}") };
        assert_eq!((Some(call.plan), &missing[..]), (job.plan, &[1][..]));
        assert_nan(&staged, 0);
        reset(&mut group);
    }
}

/// The rank is late enough for the others to look at the clock, the alarm and the abort word many times.
fn a_slow_rank_succeeds(machine: &Machine) {
    machine.with_group(3, |group| {
        for (seed, (mode, strategy)) in iproduct!(Mode::ALL, STRATEGIES).enumerate() {
            let straggler = Some((seed % group.size(), Duration::from_millis(100)));
            group.run_all(mode, &[Job { strategy, straggler, ..group.job(Bf16, 5, 520, seed) }]);
        }
    });
}

fn another_thread_can_abort_a_wait(machine: &Machine) {
    let mut group = connect(machine, 3, FAR);
    let staged = Staged::new(&group, &in_place(group.job(Bf16, 3, 4096, 0)));
    let (monitor, start) = (group.ranks[1].communicator.monitor(), Instant::now());
    group.ranks[..2].iter().try_for_each(|rank| staged.launch(rank)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(20));
            monitor.status().unwrap();
            monitor.abort();
        });
        for rank in 0..2 {
            let fault = fault_of(&group, rank);
            assert!(matches!(fault, Fault::Aborted { rank: 1, .. }), "{fault}");
        }
    });
    assert!(start.elapsed() < FAR);
    (0..2).for_each(|rank| assert_nan(&staged, rank));
    revive(&mut group);
    monitor.status().unwrap();
}

fn a_rank_can_be_dropped_with_work_queued(machine: &Machine) {
    let mut group = connect(machine, 2, FAR);
    let jobs = group.on_each_path(&in_place(group.job(Bf16, 3, 520, 0)));
    let queued: Vec<_> = jobs.iter().map(|job| Staged::new(&group, job)).collect();
    let (dropped, start) = (group.ranks.pop().unwrap(), Instant::now());
    queued.iter().try_for_each(|call| call.launch(&dropped)).unwrap();
    drop(dropped);
    queued.iter().for_each(|call| assert_nan(call, 1));

    // The survivor can still store to the other's workspace, and learns what became of it.
    queued[0].launch(&group.ranks[0]).unwrap();
    let fault = fault_of(&group, 0);
    assert!(matches!(fault, Fault::Aborted { rank: 1, .. }), "{fault}");
    assert!(start.elapsed() < FAR);
    assert_nan(&queued[0], 0);
}
