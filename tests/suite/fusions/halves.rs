//! Every form in two halves, and by the copy engines in one.

use allfuse::{Fault, Plan, Shape};
use allfuse_reference::Format::{Bf16, F16, F32};
use allfuse_reference::Quantizer;
use fastrand::Rng;
use itertools::Itertools;

use super::combinations::draw;
use super::{Case, Layout, Placed, Tensors, With, config, pattern, plans, random, run_plans};
use crate::faults::fault_of;
use crate::rig::{Group, Machine, Mode, Scratch, on_both_transports, path};

on_both_back_ends!(
    bands_write_the_outputs_of_one_call,
    a_bad_index_in_a_first_half_is_named,
    a_bad_index_in_a_later_chunk_is_a_fault_on_every_rank
);

fn bands_write_the_outputs_of_one_call(machine: &Machine) {
    let ((tokens, hidden), rng) = (machine.size((5, 192), (301, 7168)), &mut Rng::with_seed(0));
    let chosen = [
        random(Bf16, 3, tokens, hidden).reduction(2).quantizer(Quantizer::Swizzled(41.5)),
        random(F16, 3, tokens, hidden).int8_wire().quantizer(Quantizer::Columns(64)),
        random(F32, 3, tokens, hidden).plain(),
        random(Bf16, 3, tokens, hidden).streams(4).quantizer(Quantizer::PerToken),
    ];
    let chosen = chosen.map(|fusion| fusion.laid_out(Layout::CONTIGUOUS));
    let drawn = (0..machine.size(10, 1)).map(|_| draw(3, (tokens, hidden / 64), rng));
    let cases = chosen.into_iter().chain(drawn).collect_vec();
    on_both_transports(machine, 3, config(&cases), |group| {
        for (index, case) in cases.iter().enumerate() {
            run_in_bands(group, case, Mode::ALL[index % 2]);
        }
    });
}

fn run_in_bands(group: &Group, case: &Placed, mode: Mode) {
    let copied = plans(group, case).into_iter().filter(|&plan| path(plan) == "copied one-shot");
    let whole = run_plans(group, case, copied.take(1).collect());
    let tensors = Tensors::new(group, case);
    let Shape { tokens, hidden, dtype, .. } = tensors.shape();
    let bands = [0..tokens / 3, tokens / 3..tokens / 2, tokens / 2..tokens].map(|band| {
        let shape = Shape::new(band.len(), hidden, dtype);
        (Scratch::new(group, pattern(case), shape), band)
    });
    group.perform(mode, 1, |rank, _| {
        let call = tensors.call(rank.index);
        let flights =
            bands.iter().map(|(scratch, band)| scratch.begin_band(rank, &call, band.clone()));
        flights.collect_vec().into_iter().try_for_each(|flight| flight?.finish())
    });
    tensors.assert_gave(&whole, "bands");
    bands.iter().for_each(|(scratch, _)| scratch.assert_guards_hold());
}

fn a_bad_index_in_a_first_half_is_named(machine: &Machine) {
    let mut case = random(Bf16, 2, 3, 64).finalize(2);
    case.experts[1].indices.as_mut().unwrap()[3] = 1000;
    let group = machine.connect(2, config(std::slice::from_ref(&case)).copy_engines());
    let tensors = Tensors::new(&group, &case);
    let scratch = Scratch::new(&group, pattern(&case), tensors.shape());
    let begin = |index: usize| scratch.begin(&group.ranks[index], &tensors.call(index)).unwrap();
    drop([0, 1].map(begin));
    for rank in 0..2 {
        let fault = fault_of(&group, rank);
        assert!(
            matches!(fault, Fault::ExpertIndex { rank: 1, token: 1, index: 1000, .. }),
            "{fault}"
        );
    }
}

/// A chunk has 256 such rows, so the ranks have shaken hands before one finds the index.
fn a_bad_index_in_a_later_chunk_is_a_fault_on_every_rank(machine: &Machine) {
    let mut case = random(Bf16, 2, 257, 4096).finalize(1);
    case.experts[1].indices.as_mut().unwrap()[256] = 1000;
    let group = machine.connect(2, config(std::slice::from_ref(&case)).copy_engines());
    let (tensors, plans) = (Tensors::new(&group, &case), plans(&group, &case));
    let plan = plans.into_iter().rfind(Plan::uses_copy_engines).unwrap();
    group.on_each(|rank| rank.launch(&tensors.call(rank.index).plan(plan)));
    for rank in 0..2 {
        let fault = fault_of(&group, rank);
        assert!(matches!(fault, Fault::ExpertIndex { rank: 1, token: 256, .. }), "{fault}");
    }
}
