//! What a call in two halves refuses, before anything is queued.

use allfuse::{Call, Collective, DType, Op, Strategy};
use allfuse_reference::Format::Bf16;
use itertools::Itertools;

use super::{Halves, config};
use crate::rig::{Machine, Mode, Rank, Role};

on_both_back_ends!(
    each_refusal_names_its_cause_and_harms_no_later_call,
    a_call_beside_another_streams_capture_harms_neither,
);

fn each_refusal_names_its_cause_and_harms_no_later_call(machine: &Machine) {
    let group = machine.connect(2, config().copy_engines().collective(Collective::FlatAllReduce));
    let halves = Halves::new(&group, &group.job(Bf16, 4, 264, 0));
    for rank in &group.ranks {
        let (call, lent) = (halves.staged.call(rank.index), halves.scratch.of(rank));
        let (input, bytes) =
            (halves.staged.address(rank.index, Role::Input), lent.end - lent.start);
        for (call, band, scratch, cause) in [
            (call, 0..4, lent.start..lent.end - 1, "its scratch has"),
            (call, 0..4, lent.start + 8..lent.end + 8, "aligned"),
            (call, 0..4, 0..bytes, "scratch"),
            (call, 0..4, input..input + bytes, "overlap"),
            (call, 2..5, lent.clone(), "within its 4 tokens"),
            (call.strategy(Strategy::Pull), 0..4, lent.clone(), "no strategy"),
            (Call::flat_all_reduce(4, DType::Bf16, Op::Max, input, input), 0..4, lent, "of rows"),
        ] {
            // SAFETY: each is refused.
            let begun =
                unsafe { rank.communicator.begin_band(&call, band, scratch, rank.stream.raw()) };
            let error = begun.unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
    group.perform(Mode::Eager, 1, |rank, _| halves.begin(rank).finish());
    halves.verify();
}

fn a_call_beside_another_streams_capture_harms_neither(machine: &Machine) {
    let group = machine.connect(1, config().copy_engines());
    let (halves, rank) = (Halves::new(&group, &group.job(Bf16, 4, 264, 0)), &group.ranks[0]);
    let other = rank.communicator.device().stream().unwrap();
    let graphs = group.capture(|rank| {
        halves.begin(rank).finish()?;
        let (call, scratch) = (halves.staged.call(0), halves.scratch.of(rank));
        // SAFETY: it is refused.
        let error = unsafe { rank.communicator.begin(&call, scratch, other.raw()) }.unwrap_err();
        assert!(error.to_string().contains("another stream's capture"), "{error}");
        Ok(())
    });
    group.replay(&graphs);
    group.finish();
    halves.verify();
}

#[test]
fn it_must_be_configured_and_has_a_most_in_flight() {
    let refusal = |halves: &Halves, rank: &Rank| {
        halves.scratch.begin(rank, &halves.staged.call(0)).unwrap_err().to_string()
    };
    let machine = Machine::cpu(false);
    let group = machine.connect(1, config());
    let halves = Halves::new(&group, &group.job(Bf16, 1, 8, 0));
    assert!(refusal(&halves, &group.ranks[0]).contains("Config::copy_engines"));

    let group = machine.connect(1, config().copy_engines());
    let calls = (0..65).map(|seed| Halves::new(&group, &group.job(Bf16, 1, 8, seed))).collect_vec();
    let rank = &group.ranks[0];
    let mut flights = calls[..64].iter().map(|call| call.begin(rank)).collect_vec();
    assert!(refusal(&calls[64], rank).contains("at most 64"));
    let ordinary = calls[64].staged.call(0);
    rank.launch(&ordinary.plan(rank.communicator.plan_of_halves(&ordinary).unwrap())).unwrap();
    flights.truncate(1);
    let captured =
        rank.stream.capture(|| calls[64].scratch.begin(rank, &calls[64].staged.call(0)).map(drop));
    assert!(captured.unwrap_err().to_string().contains("other side of a capture"));
    drop(flights);
    group.finish();
    calls.iter().for_each(Halves::verify);
}
