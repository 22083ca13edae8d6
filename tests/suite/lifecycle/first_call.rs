//! The first call's own deadline, and the warning while a call waits.

use std::thread::sleep;
use std::time::Duration;

use allfuse::{Config, Fault, TuneOptions};
use itertools::iproduct;

use super::log::Log;
use super::{FAR, connect, on_all, reset, resume, stage, suspend};
use crate::deployment::config;
use crate::faults::fault_of;
use crate::rig::{Group, Machine, Mode, Staged};

everywhere!(
    only_the_first_call_to_run_has_the_long_deadline,
    tuning_does_not_use_up_the_first_call,
    the_first_call_has_a_deadline_too,
    a_long_wait_is_warned_of_with_the_late_rank,
);

const USUAL: Duration = Duration::from_millis(200);

fn patient_at_first() -> Config {
    config().timeout(USUAL).first_call_timeout(FAR)
}

/// Rank 1 comes several usual deadlines late to the first call, and succeeds.
fn come_late(group: &Group, staged: &Staged, queue: impl Fn(usize)) {
    queue(0);
    sleep(3 * USUAL);
    queue(1);
    group.finish();
    staged.verify();
}

fn assert_usual_deadline(group: &Group) {
    let (staged, start) = (stage(group, 9), std::time::Instant::now());
    staged.launch(&group.ranks[0]).unwrap();
    assert!(matches!(fault_of(group, 0), Fault::Timeout { .. }));
    assert!(start.elapsed() < FAR);
}

fn only_the_first_call_to_run_has_the_long_deadline(machine: &Machine) {
    let sleep_and_wake = |group: &mut Group| {
        suspend(group);
        resume(group);
    };
    let steps: [fn(&mut Group); 3] = [|_| (), reset, sleep_and_wake];
    let devices = machine.devices(2);
    for (mode, step) in iproduct!(Mode::ALL, steps) {
        let mut group = Group::connect(&devices, &patient_at_first());
        let staged = stage(&group, 0);
        // The first call to be launched is only captured, and never runs.
        let graphs = [(); 2].map(|()| group.capture(|rank| staged.launch(rank)));
        step(&mut group);
        come_late(&group, &staged, |rank| {
            let queued = match mode {
                Mode::Eager => staged.launch(&group.ranks[rank]),
                // SAFETY: the staged tensors outlive the graphs.
                Mode::Graph => unsafe { graphs[1][rank].launch(&group.ranks[rank].stream) },
            };
            queued.unwrap();
        });
        step(&mut group);
        assert_usual_deadline(&group);
    }
}

fn tuning_does_not_use_up_the_first_call(machine: &Machine) {
    let usual = Duration::from_secs(machine.size(3, 1));
    let mut group = connect(machine, 2, patient_at_first().timeout(usual));
    on_all(&mut group, |rank, member| rank.tune(&TuneOptions::new(64, 1), member).map(drop));
    let staged = stage(&group, 0);
    come_late(&group, &staged, |rank| {
        sleep(rank as u32 * usual);
        staged.launch(&group.ranks[rank]).unwrap();
    });
}

/// A timeout of the user's counts for the first call too, unless that has its own.
fn the_first_call_has_a_deadline_too(machine: &Machine) {
    for config in [config().timeout(USUAL), config().timeout(FAR).first_call_timeout(USUAL)] {
        assert_usual_deadline(&connect(machine, 2, config));
    }
}

fn a_long_wait_is_warned_of_with_the_late_rank(machine: &Machine) {
    let (log, group) = (Log::start(), connect(machine, 7, patient_at_first().timeout(5 * USUAL)));
    let (staged, late) = (stage(&group, 0), 5);
    let punctual = group.ranks.iter().filter(|rank| rank.index != late);
    punctual.for_each(|rank| staged.launch(rank).unwrap());
    log.await_line(&["WARN", "a call of rank 6 has waited", "for rank 5;"]);
    staged.launch(&group.ranks[late]).unwrap();
    group.finish();
    staged.verify();
}
