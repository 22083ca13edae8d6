//! `Config::issue_order`: calls on any stream, eager or replayed, run as they were issued.

use std::time::Duration;

use allfuse::{Fault, Graph, Stream};
use itertools::Itertools;

use super::{Sum, config};
use crate::faults::fault_of;
use crate::rig::{Group, Machine, Rank};

everywhere!(
    replays_and_eager_calls_on_any_stream_run_in_issue_order,
    equal_calls_meet_only_in_issue_order,
    no_part_of_a_mismatched_call_meets_a_later_call,
);

fn issue(rank: &Rank, sum: &Sum, graph: Option<&Graph>, stream: &Stream) {
    // SAFETY: the tests wait for the stream before they drop the sum.
    unsafe {
        match graph {
            Some(graph) => graph.launch(stream),
            None => rank.communicator.launch(&sum.call(), stream.raw()),
        }
    }
    .unwrap();
}

/// Rank 0's first call is held up, so without the order its second would pair with rank 1's first.
fn replays_and_eager_calls_on_any_stream_run_in_issue_order(machine: &Machine) {
    let group = machine.connect(2, config().issue_order());
    for are_replayed in [[false, false], [false, true], [true, false], [true, true]] {
        let prepare = |rank: &Rank| {
            let sums = [1.0, 10.0].map(|unit| Sum::new(rank, 2, unit * (1 + rank.index) as f32));
            let capture = |sum: &Sum| rank.stream.capture(|| rank.launch(&sum.call())).unwrap();
            (sums.each_ref().map(capture), sums, rank.communicator.device().stream().unwrap())
        };
        let ranks = Vec::from_iter(group.ranks.iter().map(prepare));
        group.ranks[0].delay(Duration::from_millis(50)).unwrap();
        for (rank, (graphs, sums, second)) in group.ranks.iter().zip_eq(&ranks) {
            for (call, stream) in [&rank.stream, second].into_iter().enumerate() {
                issue(rank, &sums[call], are_replayed[call].then_some(&graphs[call]), stream);
            }
        }
        group.on_each(|rank| rank.communicator.synchronize());
        group.finish();
        for (_, [first, second], _) in &ranks {
            first.assert_is(3.0);
            second.assert_is(30.0);
        }
    }
}

/// Each rank has captured the call twice. Rank 0 replays the first graph.
fn equal_calls_meet_only_in_issue_order(machine: &Machine) {
    let meet = |group: &Group, replays: bool| {
        let sums = Vec::from_iter(group.ranks.iter().map(|rank| Sum::new(rank, 2, 1.5)));
        let graphs = [(); 2].map(|()| group.capture(|rank| rank.launch(&sums[rank.index].call())));
        for (rank, graph) in
            group.ranks.iter().zip_eq([Some(&graphs[0][0]), replays.then_some(&graphs[1][1])])
        {
            issue(rank, &sums[rank.index], graph, &rank.stream);
        }
        group.on_each(|rank| rank.stream.synchronize());
        sums
    };
    for replays in [false, true] {
        let lenient = machine.connect(2, config().issue_order());
        meet(&lenient, replays).iter().for_each(|sum| sum.assert_is(3.0));
        let strict = machine.connect(2, config());
        meet(&strict, replays).iter().for_each(|sum| sum.assert_is(f32::NAN));
        assert!(matches!(fault_of(&strict, 0), Fault::Mismatch { .. }));
    }
}

/// Rank 1's second call equals rank 0's only one, most of whose blocks still wait for a partner.
fn no_part_of_a_mismatched_call_meets_a_later_call(machine: &Machine) {
    let group = machine.connect(2, config().issue_order());
    let sums = [vec![16], vec![1, 16]].into_iter().zip_eq(&group.ranks).map(|(tokens, rank)| {
        Vec::from_iter(tokens.into_iter().map(|tokens| Sum::new(rank, tokens, 1.5)))
    });
    let sums = Vec::from_iter(sums);
    let graphs =
        group.capture(|rank| sums[rank.index].iter().try_for_each(|sum| rank.launch(&sum.call())));
    for (rank, graph) in group.ranks.iter().zip_eq(&graphs) {
        issue(rank, &sums[rank.index][0], Some(graph), &rank.stream);
    }
    group.on_each(|rank| rank.stream.synchronize());
    sums.iter().flatten().for_each(|sum| sum.assert_is(f32::NAN));
    assert!(matches!(fault_of(&group, 0), Fault::Mismatch { .. }));
}
