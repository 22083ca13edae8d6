//! A call that only some ranks refuse must not let their next call take its place.

use allfuse::typed::AllReduce;
use allfuse::{Call, DType, Fault, Shape};

use super::{Sum, config};
use crate::faults::{fault_of, reset};
use crate::rig::{Group, Machine, Mode, Rank};

everywhere!(
    a_refusal_on_one_rank_is_a_fault,
    refusals_on_all_ranks_and_checks_are_harmless,
    a_replay_after_a_refusal_is_a_fault_in_issue_order,
    refusals_in_a_capture_must_be_of_the_same_call,
    refusals_in_different_captures_are_a_fault,
);

/// The ways to refuse a call: in the raw layer, in the typed one, and by the caller's own checks.
const REFUSALS: [fn(&Rank); 4] = [
    |rank| assert!(rank.launch(&null_call()).is_err()),
    |rank| {
        let mut ragged = rank.stream.zeros::<f32>(5).unwrap();
        let call = AllReduce::sum_in_place(&mut ragged, 4);
        assert!(call.launch(&rank.communicator, &rank.stream).is_err());
    },
    |rank| {
        assert!(rank.communicator.attempt(&rank.stream, || Err::<(), _>("the caller's")).is_err())
    },
    |rank| assert!(rank.communicator.attempt(&rank.stream, || rank.launch(&null_call())).is_err()),
];

fn null_call() -> Call {
    Call::all_reduce(Shape::new(1, Sum::HIDDEN, DType::F32), 0, 0)
}

fn sums(group: &Group) -> Vec<Sum> {
    group.ranks.iter().map(|rank| Sum::new(rank, 1, 1.0 + rank.index as f32)).collect()
}

fn assert_mismatch(group: &Group, sums: &[Sum]) {
    for (rank, sum) in sums.iter().enumerate() {
        let fault = fault_of(group, rank);
        let is_named = fault.to_string().contains("has had a call refused");
        assert!(matches!(fault, Fault::Mismatch { .. }) && is_named, "{fault}");
        sum.assert_is(f32::NAN);
    }
}

fn a_refusal_on_one_rank_is_a_fault(machine: &Machine) {
    for config in [config(), config().issue_order()] {
        let mut group = machine.connect(2, config);
        for refuse in REFUSALS {
            let sums = sums(&group);
            refuse(&group.ranks[1]);
            group.on_each(|rank| rank.launch(&sums[rank.index].call()));
            assert_mismatch(&group, &sums);
            reset(&mut group);
        }
    }
}

fn refusals_on_all_ranks_and_checks_are_harmless(machine: &Machine) {
    for config in [config(), config().issue_order()] {
        let group = machine.connect(2, config);
        for (index, refuse) in REFUSALS.into_iter().enumerate() {
            let sums = sums(&group);
            refuse(&group.ranks[0]);
            REFUSALS[(index + 1) % REFUSALS.len()](&group.ranks[1]);
            assert!(group.communicator().check(&null_call()).is_err());
            group.perform(Mode::ALL[index % 2], 1, |rank, _| rank.launch(&sums[rank.index].call()));
            sums.iter().for_each(|sum| sum.assert_is(3.0));
        }
    }
}

/// With `issue_order` a replay can pair with any equal call, such as the one that was refused.
fn a_replay_after_a_refusal_is_a_fault_in_issue_order(machine: &Machine) {
    let group = machine.connect(2, config().issue_order());
    let sums = sums(&group);
    let graphs = group.capture(|rank| rank.launch(&sums[rank.index].call()));
    REFUSALS[0](&group.ranks[0]);
    group.replay(&graphs);
    assert_mismatch(&group, &sums);
}

/// Each rank refuses the first call of another graph, and both are captured before either runs.
fn refusals_in_different_captures_are_a_fault(machine: &Machine) {
    let group = machine.connect(2, config().issue_order());
    let sums = sums(&group);
    let graphs = [0, 1].map(|refuser| {
        group.capture(|rank| {
            match rank.index == refuser {
                true => REFUSALS[0](rank),
                false => rank.launch(&sums[rank.index].call())?,
            }
            rank.launch(&sums[rank.index].call())
        })
    });
    group.replay(&graphs[0]);
    assert_mismatch(&group, &sums);
}

/// Each rank's graph has two calls, and each rank has refused one before any of them runs.
fn refusals_in_a_capture_must_be_of_the_same_call(machine: &Machine) {
    let mut group = machine.connect(2, config().issue_order());
    for refused in [[0, 2], [1, 2], [0, 1], [1, 1]] {
        let sums = sums(&group);
        let graphs = group.capture(|rank| {
            (0..3).try_for_each(|call| match call == refused[rank.index] {
                true => {
                    REFUSALS[2 * rank.index](rank);
                    Ok(())
                }
                false => rank.launch(&sums[rank.index].call()),
            })
        });
        group.replay(&graphs);
        if refused[0] == refused[1] {
            group.finish();
            sums.iter().for_each(|sum| sum.assert_is(3.0));
        } else {
            assert_mismatch(&group, &sums);
            reset(&mut group);
        }
    }
}
