//! Calls with optional stages that go wrong: a named fault, and nothing plausible in the outputs.

use std::time::Duration;

use allfuse::{Error, Fault, Pattern};
use allfuse_reference::Format::Bf16;
use allfuse_reference::{Fusion, Tensor};
use itertools::Itertools;

use super::models::{models, single_forms};
use super::tensors::FILLER;
use super::{
    Case, Layout, Placed, Tensors, With, config, connect, every_quantizer, one_of_each_path,
    pattern, plans, random, run,
};
use crate::faults::{fault_of, reset, revive};
use crate::rig::{Group, Machine, STRATEGIES};

everywhere!(
    a_bad_expert_index_stops_every_rank,
    only_the_count_of_valid_rows_excuses_an_index,
    outputs_are_nan_when_a_rank_is_missing,
    ranks_in_different_patterns_are_named,
    ranks_that_differ_in_a_form_are_named,
);
elsewhere!(a_bad_expert_index_stops_every_rank, outputs_are_nan_when_a_rank_is_missing);

fn a_bad_expert_index_stops_every_rank(machine: &Machine) {
    let (tokens, top_k, hidden) = (machine.size(11, 150), 34, 64);
    let good = random(Bf16, 2, tokens, hidden).finalize(top_k);
    let mut group = connect(machine, std::slice::from_ref(&good));
    let rows = tokens * top_k;
    let places = [(0, 0, rows as i32), (tokens - 1, 33, -2), (4, 7, i32::MAX), (9, 31, i32::MIN)];
    for ((token, slot, index), strategy) in STRATEGIES.cycle_with(places) {
        let mut bad = good.clone();
        bad.experts[1].indices.as_mut().unwrap()[token * top_k + slot] = index;
        // An index is checked even where the weight is zero.
        bad.experts[1].weights = bad.experts[1].weights.take().map(|weights| {
            let is_zeroed = |place| place == token * top_k + slot && slot % 2 == 1;
            let values = weights.values().enumerate();
            let values = values.map(|(place, weight)| if is_zeroed(place) { 0.0 } else { weight });
            Tensor::from_values(weights.format(), values)
        });
        let tensors = Tensors::new(&group, &bad);
        group.on_each(|rank| rank.launch(&tensors.call(rank.index).strategy(strategy)));
        for rank in 0..2 {
            let fault = fault_of(&group, rank);
            let Fault::ExpertIndex { rank: 1, token: t, slot: s, index: i, rows: r, .. } = fault
            else {
                panic!("{fault}")
            };
            assert_eq!((t, s, i, r), (token, slot, index, rows), "{fault}");
            let (outputs, _) = tensors.read(rank);
            good.solve().check_right_or_nan(&outputs).unwrap();
            assert!(outputs.tensors().all(|tensor| tensor.value(token * hidden).is_nan()));
        }
        revive(&mut group);
    }
    run(&group, &good);
}

fn only_the_count_of_valid_rows_excuses_an_index(machine: &Machine) {
    let cases = [(None, 8), (Some(9), 8), (Some(4), -2), (Some(-5), -2)];
    let fusions = cases.map(|(valid_rows, index)| {
        let fusion = random(Bf16, 2, 4, 8).finalize(2);
        let mut fusion = if valid_rows.is_some() { fusion.plain() } else { fusion };
        fusion.experts[1].indices.as_mut().unwrap()[..2].copy_from_slice(&[0, index]);
        fusion.each(|experts| experts.valid_rows = valid_rows)
    });
    let mut group = connect(machine, &fusions);
    for (fusion, (_, bad)) in fusions.iter().zip_eq(cases) {
        let tensors = Tensors::new(&group, fusion);
        group.on_each(|rank| rank.launch(&tensors.call(rank.index)));
        for fault in [0, 1].map(|rank| fault_of(&group, rank)) {
            let Fault::ExpertIndex { rank: 1, token: 0, slot: 1, index, rows: 8, .. } = fault
            else {
                panic!("{fault}")
            };
            assert_eq!(index, bad);
        }
        reset(&mut group);
    }
}

/// Stages a case whose outputs hold numbers at first, so only the call can have left a NaN there.
fn stage_numbers(group: &Group, case: &impl Case) -> Tensors {
    Tensors::new(group, &case.laid_out(Layout { stale: FILLER, ..case.layout() }))
}

fn outputs_are_nan_when_a_rank_is_missing(machine: &Machine) {
    let quantized = |quantizer| random(Bf16, 2, 2, 1088).quantizer(quantizer).contiguous();
    let cases = every_quantizer().into_iter().map(quantized).chain(models(2, 3, 96)).collect_vec();
    let config = config(&cases).timeout(Duration::from_millis(1));
    let mut group = Group::connect(&machine.devices(2), &machine.configure(config));
    for (turn, case) in cases.iter().enumerate() {
        let mut plans = one_of_each_path(plans(&group, case), turn);
        // Sums in f32 change what each path sends. The other cases take turns.
        if case.fusion.problem.total_format() == case.fusion.problem.format() {
            plans = vec![plans[turn % plans.len()]];
        }
        for plan in plans {
            let tensors = stage_numbers(&group, case);
            group.ranks[0].launch(&tensors.call(0).plan(plan)).unwrap();
            let fault = fault_of(&group, 0);
            assert!(matches!(fault, Fault::Timeout { missing, .. } if missing == [1]));
            let (outputs, bytes) = tensors.read(0);
            assert!(outputs.are_all_nan(), "{}, {plan}", tensors.describe());
            case.fusion.check_quantized(&outputs, &bytes).unwrap();
            reset(&mut group);
        }
    }
}

fn ranks_in_different_patterns_are_named(machine: &Machine) {
    let fusions: [Fusion; 2] = [random(Bf16, 2, 1, 64), random(Bf16, 2, 1, 64).finalize(2)];
    let group = connect(machine, &fusions);
    let sets = fusions.each_ref().map(|fusion| Tensors::new(&group, fusion));
    group.on_each(|rank| rank.launch(&sets[rank.index].call(rank.index)));
    let fault = fault_of(&group, 0);
    let Fault::Mismatch { call, peer_call, .. } = fault else { panic!("{fault}") };
    let mut found = [call.pattern, peer_call.pattern];
    found.sort();
    assert_eq!(found, [Pattern::fused(), pattern(&fusions[1])]);
    assert!(fault.to_string().contains("fused + MoE finalize"), "{fault}");
    assert!(matches!(group.ranks[0].launch(&sets[0].call(0)), Err(Error::Fault(_))));
}

fn ranks_that_differ_in_a_form_are_named(machine: &Machine) {
    let mut others = machine.size(single_forms(Bf16, 2, 2, 64), models(2, 2, 64));
    others.retain(|case| case.fusion.problem.format() == Bf16);
    let (usual, mut group) = (random(Bf16, 2, 2, 64).contiguous(), connect(machine, &others));
    for (other, strategy) in STRATEGIES.cycle_with(&others) {
        let cases: [&Placed; 2] = [&usual, other];
        let sets = cases.map(|case| stage_numbers(&group, case));
        group.on_each(|rank| rank.launch(&sets[rank.index].call(rank.index).strategy(strategy)));
        for (reporter, tensors) in sets.iter().enumerate() {
            let fault = fault_of(&group, reporter);
            let Fault::Mismatch { rank, call, peer, peer_call, .. } = &fault else {
                panic!("{fault}")
            };
            let patterns = [*rank, *peer].map(|rank| pattern(cases[rank]));
            assert_eq!([call.pattern, peer_call.pattern], patterns);
            assert!(fault.to_string().contains(&pattern(other).to_string()), "{fault}");
            assert!(tensors.read(reporter).0.are_all_nan(), "{}", tensors.describe());
        }
        reset(&mut group);
    }
}
