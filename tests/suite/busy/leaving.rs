//! A rank that ends while graphs, peers and other work go on.

use std::time::Duration;

use allfuse::Fault;

use super::{Sum, config};
use crate::faults::{fault_of, reset};
use crate::rig::{Group, Machine, Rank};

everywhere!(
    a_replay_after_the_drop_ends_in_nan,
    a_peer_that_has_left_is_reported_before_the_deadline,
    resetting_dropping_and_connecting_wait_for_no_other_stream,
);

fn a_replay_after_the_drop_ends_in_nan(machine: &Machine) {
    for (config, tokens) in [(config(), 1), (config().issue_order(), machine.size(40, 20_000))] {
        let group = machine.connect(2, config.clone());
        let sums = Vec::from_iter(group.ranks.iter().map(|rank| Sum::new(rank, tokens, 1.0)));
        let graphs = group.capture(|rank| rank.launch(&sums[rank.index].call()));
        group.replay(&graphs);
        group.finish();
        sums[0].assert_is(2.0);

        let streams = Vec::from_iter(group.ranks.into_iter().map(|Rank { stream, .. }| stream));
        // A second group would reuse any memory that the first has freed too early.
        let successor = machine.connect(2, config);
        for (rank, stream) in streams.iter().enumerate() {
            // SAFETY: the tensors outlive the replays.
            (0..3).for_each(|_| unsafe { graphs[rank].launch(stream) }.unwrap());
            sums[rank].assert_is(f32::NAN);
        }
        let sums = Vec::from_iter(successor.ranks.iter().map(|rank| Sum::new(rank, 1, 2.0)));
        successor.on_each(|rank| rank.launch(&sums[rank.index].call()));
        successor.finish();
        sums[1].assert_is(4.0);
    }
}

/// The deadline is so far away that only noticing that the peer has left can end the call.
fn a_peer_that_has_left_is_reported_before_the_deadline(machine: &Machine) {
    let config = machine.configure(config()).timeout(Duration::from_secs(60));
    for tokens in [1, machine.size(40, 20_000)] {
        let mut group = Group::connect(&machine.devices(2), &config);
        let sum = Sum::new(&group.ranks[0], tokens, 1.0);
        let Rank { communicator, stream: _stream, .. } = group.ranks.pop().unwrap();
        group.ranks[0].launch(&sum.call()).unwrap();
        drop(communicator);
        let fault = fault_of(&group, 0);
        assert!(matches!(fault, Fault::Timeout { departed: Some(1), .. }), "{fault}");
        sum.assert_is(f32::NAN);
    }
}

/// The other work is a call that waits for a rank which comes last. A step that waited for it would
/// have it time out.
fn resetting_dropping_and_connecting_wait_for_no_other_stream(machine: &Machine) {
    let config = machine.configure(config()).timeout(Duration::from_secs(machine.size(60, 5)));
    let devices = machine.devices(2);
    let [other, mut group] = [(); 2].map(|()| Group::connect(&devices, &config));
    let stage = |group: &Group| Vec::from_iter(group.ranks.iter().map(|it| Sum::new(it, 1, 1.0)));
    let (waiting, aborted) = (stage(&other), stage(&group));
    other.ranks[0].launch(&waiting[0].call()).unwrap();

    group.ranks[1].launch(&aborted[1].call()).unwrap();
    reset(&mut group);
    group.ranks[1].launch(&aborted[1].call()).unwrap();
    let streams = Vec::from_iter(group.ranks.into_iter().map(|Rank { stream, .. }| stream));
    drop(allfuse::Communicator::connect_all(&config, &devices).unwrap());

    other.ranks[1].launch(&waiting[1].call()).unwrap();
    other.finish();
    waiting.iter().for_each(|sum| sum.assert_is(2.0));
    aborted[1].assert_is(f32::NAN);
    drop(streams);
}
