//! The stages in the norms that keep only a share of the rows. They have the fused call's bits.

use std::ops::Range;

use allfuse::{Call, Collective, Fault};
use allfuse_reference::Format::{Bf16, F16, F32};
use allfuse_reference::collectives::{SplitNorm, check_bytes, share};
use allfuse_reference::{Quantizer, Tensor};
use itertools::Itertools;

use super::models::models;
use super::{Case, Place, QUANTIZERS, Tensors, With, config, one_of_each_path, random, run};
use crate::faults::fault_of;
use crate::rig::{Group, Machine, Mode};

everywhere!(a_split_norm_takes_its_forms);
on_both_back_ends!(
    a_sharded_norm_takes_every_stage,
    the_rows_of_a_band_keep_their_own_scales,
    a_scattered_norm_takes_a_bias,
    both_take_every_form,
    a_bad_expert_index_stops_a_sharded_norm
);
elsewhere!(
    a_sharded_norm_takes_every_stage,
    the_rows_of_a_band_keep_their_own_scales,
    both_take_every_form,
    a_split_norm_takes_its_forms
);

/// The outputs lie in whole tensors, whose other rows must stay as they were.
fn assert_bits_of_fused(group: &Group, case: &impl Case, collective: Collective) {
    let (fused, fused_bytes) = run(group, case);
    let (tokens, is_sharded) =
        (case.fusion().problem.tokens(), collective == Collective::ShardedNorm);
    let own = |rank| share(tokens, group.size(), rank);
    let call = |tensors: &Tensors, rank| {
        let shared =
            ["residual", "total", "normed"].into_iter().take(if is_sharded { 2 } else { 3 });
        let start = |name| tensors.address_of_row(rank, name, own(rank).start);
        let moved: Vec<_> = shared.map(|name| (name, start(name))).collect();
        tensors.call_by(rank, &moved, |shape, input, norm| match is_sharded {
            true => Call::sharded_norm(shape, input, norm),
            false => Call::reduce_scatter_norm(shape, tensors.address(rank, "input"), norm),
        })
    };
    let only = |whole: &Option<Tensor>, rows: Range<usize>, before: Option<Tensor>| {
        let (whole, mut bytes) =
            (whole.as_ref().unwrap().bytes(), before.unwrap().bytes().to_vec());
        let kept = rows.start * whole.len() / tokens..rows.end * whole.len() / tokens;
        bytes[kept.clone()].copy_from_slice(&whole[kept]);
        bytes
    };
    let unused = Tensors::new(group, case);
    let plans = group.communicator().plans(&call(&unused, 0)).unwrap();
    let ends = [plans[0], plans[plans.len() - 1]];
    for plan in ends.into_iter().chain(one_of_each_path(plans, 0)).unique() {
        let tensors = Tensors::new(group, case);
        group
            .perform(Mode::Eager, 1, |rank, _| rank.launch(&call(&tensors, rank.index).plan(plan)));
        for rank in 0..group.size() {
            let ((found, bytes), (before, _)) = (tensors.read(rank), unused.read(rank));
            let normed_rows = if is_sharded { 0..tokens } else { own(rank) };
            let normed = only(&fused.normed, normed_rows, before.normed);
            let residual = only(&fused.total, own(rank), before.total);
            check_bytes("residual", found.total.unwrap().bytes(), &residual)
                .and(check_bytes("normed", found.normed.unwrap().bytes(), &normed))
                .and(check_bytes("quantized", &bytes.values, &fused_bytes.values))
                .and(check_bytes("scales", &bytes.scales, &fused_bytes.scales))
                .unwrap_or_else(|mismatch| {
                    panic!("{}, {plan}, rank {rank}: {mismatch}", tensors.describe())
                });
        }
    }
}

fn a_sharded_norm_takes_every_stage(machine: &Machine) {
    let (tokens, hidden) = machine.size((4, 576), (301, 7168));
    let base = random(Bf16, 3, tokens, hidden);
    let mut fusions = QUANTIZERS.map(|quantizer| base.clone().quantizer(quantizer)).to_vec();
    fusions.extend([
        base.clone().quantizer(Quantizer::PowerOfTwoColumns(64)),
        base.clone().quantizer(Quantizer::Bounded(2.5)),
        base.clone().reduction(2).bias(),
        base.finalize(3).bias().quantizer(Quantizer::PerToken),
        random(Bf16, 3, 1, hidden).quantizer(Quantizer::PerToken),
    ]);
    let group = machine.connect(3, config(&fusions).collective(Collective::ShardedNorm));
    fusions.iter().for_each(|fusion| assert_bits_of_fused(&group, fusion, Collective::ShardedNorm));
}

/// There are so few blocks that each takes several rows in several rounds, and some bands reach past the last row.
fn the_rows_of_a_band_keep_their_own_scales(machine: &Machine) {
    let base = random(Bf16, 3, machine.size(7, 301), 1056);
    let fusions =
        [Quantizer::PerToken, Quantizer::PerGroup(96)].map(|it| base.clone().quantizer(it));
    let config = config(&fusions).collective(Collective::ShardedNorm);
    let group = machine.connect(3, config.max_sms(2).max_hidden(2048));
    fusions.iter().for_each(|fusion| assert_bits_of_fused(&group, fusion, Collective::ShardedNorm));
}

fn a_scattered_norm_takes_a_bias(machine: &Machine) {
    let fusions = [random(F32, 3, 5, 260).bias()];
    let group = machine.connect(3, config(&fusions).collective(Collective::ReduceScatter));
    assert_bits_of_fused(&group, &fusions[0], Collective::ReduceScatter);
}

fn both_take_every_form(machine: &Machine) {
    let (tokens, hidden) = machine.size((3, 544), (301, 7200));
    let mut models = models(2, tokens, hidden);
    models.retain(|model| model.fusion.problem.norm.is_some() && model.fusion.streams.is_none());
    let both = config(&models).collective(Collective::ShardedNorm);
    let group = machine.connect(2, both.collective(Collective::ReduceScatter));
    for (turn, model) in models.iter().enumerate() {
        let [one, other] =
            [turn, turn + 1].map(|at| model.placed([Place::Apart, Place::Over][at % 2]));
        assert_bits_of_fused(&group, &one, Collective::ShardedNorm);
        if model.fusion.quantizer.is_none() {
            assert_bits_of_fused(&group, &other, Collective::ReduceScatter);
        }
    }
}

fn a_split_norm_takes_its_forms(machine: &Machine) {
    let (tokens, width) = machine.size((3, 520), (301, 3592));
    let base = |format| random(format, 2, tokens, width).norm(|norm| norm.residual = None);
    let all = base(F16).f32_weights().round_before_weight().strided();
    let cases = [all.placed(Place::Over), all.placed(Place::Between), all];
    let cases = [&cases[..], &[base(Bf16).f32_weights().contiguous()]].concat();
    let group = machine.connect(2, config(&cases).collective(Collective::SplitNorm));
    for case in &cases {
        let (problem, mut norm) = (&case.fusion.problem, case.fusion.problem.norm.clone().unwrap());
        norm.weight = Tensor::from_bytes(F32, norm.weight.bytes().repeat(group.size()));
        let expected = SplitNorm::solve(&problem.inputs, &norm);
        let stage = || Tensors::new(&group, case).without("total");
        let call = |tensors: &Tensors, rank| {
            let input = tensors.address(rank, "input");
            tensors.call_by(rank, &[], |shape, _, norm| Call::split_norm(shape, input, norm))
        };
        let plans = group.communicator().plans(&call(&stage(), 0)).unwrap();
        let [first, last] = [plans[0], plans[plans.len() - 1]].map(|plan| {
            let tensors = stage();
            group.perform(Mode::Eager, 1, |rank, _| {
                rank.launch(&call(&tensors, rank.index).plan(plan))
            });
            [0, 1].map(|rank| tensors.read(rank).0.normed.unwrap())
        });
        assert_eq!(first, last);
        first.iter().enumerate().for_each(|(rank, normed)| expected.check(rank, normed).unwrap());
    }
}

/// The token may be in the share of the rank that has the bad index, or in the other rank's.
fn a_bad_expert_index_stops_a_sharded_norm(machine: &Machine) {
    let (tokens, top_k, hidden) = (4, 2, 64);
    for bad_token in [0, tokens - 1] {
        let mut fusion = random(Bf16, 2, tokens, hidden).finalize(top_k);
        fusion.experts[1].indices.as_mut().unwrap()[bad_token * top_k + 1] = i32::MAX;
        let config = config(std::slice::from_ref(&fusion)).collective(Collective::ShardedNorm);
        // One block takes all the rows, two to a band.
        let group = machine.connect(2, config.max_sms(1).max_hidden(hidden));
        let tensors = Tensors::new(&group, &fusion);
        group.on_each(|rank| rank.launch(&tensors.call_by(rank.index, &[], Call::sharded_norm)));
        for rank in 0..2 {
            let fault = fault_of(&group, rank);
            let Fault::ExpertIndex { rank: 1, token, slot: 1, index: i32::MAX, .. } = fault else {
                panic!("{fault}")
            };
            assert_eq!(token, bad_token);
            assert!(tensors.read(rank).0.normed.unwrap().value(token * hidden).is_nan());
        }
    }
}
