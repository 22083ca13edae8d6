//! No stream waits for ever at a gate, and no call takes another's pieces for its own.

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use allfuse::bootstrap::Threads;
use allfuse::{Config, Fault, TransportKind, TuneOptions};
use allfuse_reference::Format::Bf16;
use itertools::Itertools;

use super::{Halves, config};
use crate::faults::{assert_nan, fault_of, in_place, reset};
use crate::rig::{Group, Machine, Mode, on_both_transports};

on_both_back_ends!(
    a_missing_peer_is_named_at_the_deadline,
    an_abort_or_a_departure_ends_the_wait,
    ranks_that_differ_get_a_mismatch,
    a_replay_and_a_flight_in_different_orders_are_not_summed,
    bands_in_different_orders_are_not_summed,
    a_forgotten_flight_is_waited_for,
    a_replay_ends_in_nan_after_a_suspension_or_a_drop,
);

fn stage(group: &Group, tokens: usize, seed: usize) -> Halves {
    Halves::new(group, &in_place(group.job(Bf16, tokens, 264, seed)))
}

fn impatient(machine: &Machine) -> Group {
    let config: Config = machine.configure(config()).copy_engines();
    Group::connect(&machine.devices(2), &config.timeout(Duration::from_secs(1)))
}

fn revive(group: &mut Group) {
    reset(group);
    let call = stage(group, 4, 9);
    group.perform(Mode::Eager, 1, |rank, _| call.begin(rank).finish());
    call.verify();
}

fn a_missing_peer_is_named_at_the_deadline(machine: &Machine) {
    let mut group = impatient(machine);
    for mode in Mode::ALL {
        let (call, rank) = (stage(&group, 4, 0), &group.ranks[0]);
        match mode {
            Mode::Eager => drop(call.begin(rank)),
            Mode::Graph => {
                let graph = rank.stream.capture(|| call.begin(rank).finish()).unwrap();
                // SAFETY: the tensors outlive the replay.
                unsafe { graph.launch(&rank.stream) }.unwrap();
            }
        }
        let fault = fault_of(&group, 0);
        assert!(matches!(&fault, Fault::Timeout { missing, .. } if *missing == [1]), "{fault}");
        assert_nan(&call.staged, 0);
        revive(&mut group);
    }
    assert_eq!(group.communicator().lost_calls(), 2);
}

fn an_abort_or_a_departure_ends_the_wait(machine: &Machine) {
    on_both_transports(machine, 2, config(), |group| {
        let start = Instant::now();
        let call = stage(group, 4, 0);
        let flight = call.begin(&group.ranks[0]);
        sleep(Duration::from_millis(20));
        group.communicator().monitor().abort();
        assert!(flight.finish().is_err());
        assert!(matches!(fault_of(group, 0), Fault::Aborted { rank: 0, .. }));
        assert_nan(&call.staged, 0);
        revive(group);

        let (call, peer) = (stage(group, 4, 1), group.ranks.pop().unwrap());
        let flight = call.begin(&group.ranks[0]);
        drop(peer.communicator);
        group.communicator().synchronize().unwrap();
        drop(flight);
        let fault = fault_of(group, 0);
        assert!(matches!(fault, Fault::Timeout { departed: Some(1), .. }), "{fault}");
        assert_nan(&call.staged, 0);
        assert!(start.elapsed() < Duration::from_secs(14), "a deadline has passed");
    });
}

fn ranks_that_differ_get_a_mismatch(machine: &Machine) {
    on_both_transports(machine, 2, config(), |group| {
        for difference in ["tokens", "order", "halves"] {
            let calls =
                [stage(group, 4, 0), stage(group, if difference == "tokens" { 5 } else { 4 }, 1)];
            let [first, second] = [0, 1].map(|index| &group.ranks[index]);
            match difference {
                "tokens" => drop([calls[0].begin(first), calls[1].begin(second)]),
                "order" => {
                    let in_order = [calls[0].begin(first), calls[1].begin(first)];
                    let [b, a] = [calls[1].begin(second), calls[0].begin(second)];
                    drop((in_order, a, b));
                }
                _ => {
                    let flight = calls[0].begin(first);
                    calls[1].staged.launch(second).unwrap();
                    drop(flight);
                }
            }
            for (rank, call) in calls.iter().enumerate() {
                let fault = fault_of(group, rank);
                assert!(matches!(fault, Fault::Mismatch { .. }), "{difference}: {fault}");
                assert_nan(&call.staged, rank);
            }
            revive(group);
        }
    });
}

/// Every header matches here, so only the pieces' tags tell the calls apart, and only the host can end the wait.
fn a_replay_and_a_flight_in_different_orders_are_not_summed(machine: &Machine) {
    let group = impatient(machine);
    let [eager, replayed] = [0, 1].map(|seed| stage(&group, 4, seed));
    let graphs = group.capture(|rank| replayed.begin(rank).finish());
    let first = eager.begin(&group.ranks[0]);
    group.replay(&graphs);
    drop((first, eager.begin(&group.ranks[1])));
    for rank in 0..2 {
        let fault = fault_of(&group, rank);
        assert!(matches!(fault, Fault::Timeout { .. }), "{fault}");
        [&eager, &replayed].iter().for_each(|call| assert_nan(&call.staged, rank));
    }
}

fn bands_in_different_orders_are_not_summed(machine: &Machine) {
    let group = impatient(machine);
    let call = stage(&group, 4, 0);
    let flights = group.ranks.iter().map(|rank| {
        let band = 2 * rank.index..2 * rank.index + 2;
        call.scratch.begin_band(rank, &call.staged.call(rank.index), band).unwrap()
    });
    drop(flights.collect_vec());
    (0..2).for_each(|rank| assert!(matches!(fault_of(&group, rank), Fault::Timeout { .. })));
}

#[test]
fn with_issue_order_flights_around_different_refusals_are_not_summed() {
    let config = config().copy_engines().issue_order().timeout(Duration::from_secs(1));
    let group = Group::connect(&Machine::cpu(false).devices(2), &config);
    let (call, [first, second]) = (stage(&group, 4, 0), [0, 1].map(|index| &group.ranks[index]));
    first.communicator.skip(&first.stream);
    let flights = [call.begin(first), call.begin(second)];
    second.communicator.skip(&second.stream);
    drop(flights);
    for rank in 0..2 {
        fault_of(&group, rank);
        assert_nan(&call.staged, rank);
    }
}

#[gpu_test::gpu_test]
fn gpu_tuning_leaves_the_copies_their_first_timeout() {
    let config = config().copy_engines().transport(TransportKind::Host);
    let config = config.timeout(Duration::from_secs(3)).first_call_timeout(Duration::from_secs(60));
    let machine = Machine::gpu();
    let mut group = Group::connect(&machine.devices(2), &config);
    let options = &TuneOptions::new(4096, 64).tokens([64]);
    scope(|scope| {
        for (rank, mut bootstrap) in group.ranks.iter_mut().zip_eq(Threads::group(2)) {
            scope.spawn(move || rank.communicator.tune(options, &mut bootstrap).unwrap());
        }
    });
    let call = stage(&group, 4, 0);
    drop(call.begin(&group.ranks[0]));
    sleep(Duration::from_millis(3500));
    drop(call.begin(&group.ranks[1]));
    group.finish();
    call.verify();
}

fn a_forgotten_flight_is_waited_for(machine: &Machine) {
    let mut group = machine.connect(2, config().copy_engines());
    let call = stage(&group, 4, 0);
    std::mem::forget(call.begin(&group.ranks[0]));
    revive(&mut group);
    // A capture would be refused while a call was still in flight.
    group.capture(|rank| call.begin(rank).finish());
}

fn a_replay_ends_in_nan_after_a_suspension_or_a_drop(machine: &Machine) {
    on_both_transports(machine, 2, config(), |group| {
        let mut call = stage(group, 4, 0);
        let graphs = group.capture(|rank| call.begin(rank).finish());
        group.ranks.iter_mut().for_each(|rank| rank.communicator.suspend().unwrap());
        group.replay(&graphs);
        assert!(matches!(fault_of(group, 0), Fault::Suspended { .. }));
        assert_nan(&call.staged, 0);

        scope(|scope| {
            for (rank, mut bootstrap) in group.ranks.iter_mut().zip_eq(Threads::group(2)) {
                scope.spawn(move || rank.communicator.resume(&mut bootstrap).unwrap());
            }
        });
        call.staged.reload(group.job(Bf16, 4, 264, 1).problem);
        group.replay(&graphs);
        group.finish();
        call.verify();

        let stream = group.ranks[0].stream.clone();
        group.ranks.clear();
        // SAFETY: the tensors outlive the replay.
        unsafe { graphs[0].launch(&stream) }.unwrap();
        assert_nan(&call.staged, 0);
    });
}
