//! The INT8 wire: the reference's bits on every plan and transport.

use allfuse::{Fault, Wire};
use allfuse_reference::Format::{Bf16, F16, F32};
use allfuse_reference::{Fusion, Problem, Tensor};
use itertools::{Itertools, iproduct};

use super::{Tensors, With, config, connect, one_of_each_path, plans, random, run, run_plans};
use crate::faults::fault_of;
use crate::rig::{Demands, Machine};

on_both_back_ends!(
    every_path_and_transport_has_the_references_bits,
    what_is_not_finite_spoils_its_own_group_alone,
    ranks_that_differ_in_it_are_named,
);

const TRANSPORTS: [Demands; 2] = [Demands::PEER_ACCESS, Demands::HOST_MEMORY];

fn every_path_and_transport_has_the_references_bits(machine: &Machine) {
    // A row ends within a group of 32.
    let (tokens, hidden) = machine.size((3, 328), (300, 7176));
    let cases = [
        random(Bf16, 3, tokens, hidden),
        random(F16, 3, tokens, hidden).finalize(2).plain(),
        random(F32, 3, tokens, hidden).plain(),
    ]
    .map(With::int8_wire);
    for (demands, is_host) in TRANSPORTS.into_iter().zip_eq([false, true]) {
        let group = machine.demanding(demands).connect(3, config(&cases));
        for (turn, case) in cases.iter().enumerate() {
            let plans = one_of_each_path(plans(&group, case), turn);
            let compresses = plans.iter().any(|plan| plan.wire() == Wire::Lossless);
            assert_eq!(compresses, is_host);
            run_plans(&group, case, plans);
        }
    }
}

fn what_is_not_finite_spoils_its_own_group_alone(machine: &Machine) {
    let (hidden, spoiled) = (96, 96 + 32..96 + 64);
    let specials = [f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    let with = |special: f32| {
        let mut case = random(Bf16, 2, 3, hidden).plain().int8_wire();
        let input = &mut case.problem.inputs[1];
        let value = |(at, value)| if at == spoiled.start + 5 { special } else { value };
        *input = Tensor::from_values(Bf16, input.values().enumerate().map(value));
        case
    };
    let groups = TRANSPORTS
        .map(|it| machine.demanding(it).connect(2, config(&[with(0.0)]).wire(Wire::Lossless)));
    for (group, case) in iproduct!(&groups, specials.map(with)) {
        run(group, &case);
        let sum = case.solve().total;
        assert!(sum.values().enumerate().all(|(at, it)| it.is_nan() == spoiled.contains(&at)));
    }
}

fn ranks_that_differ_in_it_are_named(machine: &Machine) {
    let cases = [random(Bf16, 2, 2, 64), random(Bf16, 2, 2, 64).int8_wire()];
    let group = connect(machine, &cases);
    let tensors = cases.each_ref().map(|case| Tensors::new(&group, case));
    group.on_each(|rank| rank.launch(&tensors[rank.index].call(rank.index)));
    for rank in 0..2 {
        let fault = fault_of(&group, rank);
        assert!(matches!(fault, Fault::Mismatch { .. }), "{fault}");
        assert!(fault.to_string().contains("INT8 wire"), "{fault}");
    }
}

#[test]
fn an_element_errs_by_half_a_step_and_two_roundings() {
    let Fusion { problem: Problem { inputs, .. }, .. } = random(F32, 1, 64, 32);
    let (exact, rounded) = (&inputs[0], inputs[0].over_int8_wire(32));
    for at in 0..exact.len() {
        let amax =
            exact.values().skip(at / 32 * 32).take(32).fold(0.0, |most, it| it.abs().max(most));
        assert!((rounded.value(at) - exact.value(at)).abs() <= amax / 180.0 * (1.0 + 1e-4));
    }
    assert_eq!(rounded.over_int8_wire(32), rounded);
}
