//! The quantisers, byte for byte.

use std::collections::HashMap;

use allfuse_reference::Format::{self, Bf16, F16, F32};
use allfuse_reference::Quantizer::{self, *};
use allfuse_reference::{Fusion, Norm, Outputs, Problem, Tensor};
use fastrand::Rng;
use itertools::iproduct;

use super::{
    QUANTIZERS, Tensors, VARIANTS, With, connect, one_of_each_path, plans, random, run,
    run_every_plan, run_every_strategy, run_plans, takes,
};
use crate::rig::{Machine, Mode};

everywhere!(
    every_quantizer_is_exact_in_every_plan,
    every_layout_and_option_is_exact_across_a_cluster,
    long_inputs_and_common_hidden_sizes_work,
    a_group_may_be_any_divisor_of_the_row,
    scales_are_padded_for_any_number_of_tokens,
    stale_padding_is_zeroed,
    normed_is_optional,
    zero_and_non_finite_rows_get_their_own_scales,
    a_nan_or_an_infinity_marks_its_scale,
);
// These are about the rounding of one row, which comes after the exchange.
on_both_back_ends!(
    every_16_bit_value_converts_exactly,
    f32_values_of_any_magnitude_convert_exactly,
    scales_without_a_floor_are_exact_at_both_ends_of_the_range,
);
elsewhere!(
    a_group_may_be_any_divisor_of_the_row,
    every_layout_and_option_is_exact_across_a_cluster
);

/// Each quantiser on each of the formats that it takes.
fn each_of(
    quantizers: &[Quantizer],
    formats: &[Format],
    base: impl Fn(Format) -> Fusion,
) -> Vec<Fusion> {
    let pairs = iproduct!(formats, quantizers).filter(|&(&format, &by)| takes(format, by));
    let bases: HashMap<_, _> = formats.iter().map(|&format| (format, base(format))).collect();
    pairs.map(|(format, &quantizer)| bases[format].clone().quantizer(quantizer)).collect()
}

fn every_quantizer_is_exact_in_every_plan(machine: &Machine) {
    let formats: &[_] = machine.size(&Format::ALL, &[Bf16]);
    let (tokens, packs) = machine.size((3, 144), (21, 1040));
    let fusions = each_of(&QUANTIZERS, formats, |format| {
        random(format, 2, tokens, packs * format.per_pack())
    });
    let group = connect(machine, &fusions);
    fusions.iter().for_each(|fusion| run_every_plan(&group, fusion));
}

fn every_layout_and_option_is_exact_across_a_cluster(machine: &Machine) {
    let formats: &[_] = machine.size(&[Bf16, F32], &[Bf16]);
    let (tokens, packs) = machine.size((1, 144), (21, 1040));
    let base = |format: Format| random(format, 2, tokens, packs * format.per_pack());
    let fusions = each_of(&VARIANTS, formats, base);
    let group = connect(machine, &fusions);
    for (turn, fusion) in fusions.iter().enumerate() {
        let spanning = plans(&group, fusion).into_iter().filter(|plan| plan.cluster_size() > 1);
        run_plans(&group, fusion, one_of_each_path(spanning, turn));
    }
}

fn long_inputs_and_common_hidden_sizes_work(machine: &Machine) {
    let shapes = machine.size(
        [(1, 5120), (1, 7168), (1, 12_288), (41, 320)],
        [(5, 5120), (16, 7168), (3, 12_288), (700, 2880)],
    );
    let fusions = shapes
        .map(|(tokens, hidden)| each_of(&QUANTIZERS, &[Bf16], |f| random(f, 2, tokens, hidden)));
    let group = connect(machine, &fusions[0]);
    fusions.iter().flatten().for_each(|fusion| run_every_strategy(&group, fusion));
}

fn a_group_may_be_any_divisor_of_the_row(machine: &Machine) {
    let hidden = 8 * 192;
    let sizes = (8..=hidden).step_by(8).filter(|size| hidden % size == 0);
    let quantizers = sizes.enumerate().map(|(i, size)| [PerGroup(size), Packed(size)][i % 2]);
    let base = random(Bf16, 2, machine.size(11, 150), hidden);
    let fusions: Vec<_> = quantizers.map(|by| base.clone().quantizer(by)).collect();
    let group = connect(machine, &fusions);
    fusions.iter().for_each(|fusion| run_every_strategy(&group, fusion));
    // These groups cross the blocks of a cluster, round after round.
    for quantizer in [Packed(8 * 7), PerGroup(8 * 35)] {
        run_every_plan(&group, &random(Bf16, 2, machine.size(5, 70), 8 * 105).quantizer(quantizer));
    }
}

fn scales_are_padded_for_any_number_of_tokens(machine: &Machine) {
    let shapes =
        [(0, 16), (1, 16), (2, 80), (3, 96), (4, 112), (5, 128), (6, 144), (17, 80), (131, 80)];
    let of_shape = |(tokens, hidden)| {
        let small = [Packed(16), Columns(16), Swizzled(100.0), Swizzled8x4(100.0), Nvfp4(100.0)];
        let mut fusions = each_of(&small, &[Bf16], |format| random(format, 2, tokens, hidden));
        // As many groups, of twice the size.
        let (mx, formats) =
            ([Mxfp8Swizzled, Mxfp4Swizzled], machine.size(&[Bf16, F32][..], &[Bf16]));
        fusions.extend(each_of(&mx, formats, |format| random(format, 2, tokens, 2 * hidden)));
        fusions
    };
    let fusions = shapes.map(of_shape).concat();
    let group = connect(machine, &fusions);
    fusions.iter().for_each(|fusion| _ = run(&group, fusion));
}

/// A GEMM reads the padding, where the 0xFF that was there before would be a NaN.
fn stale_padding_is_zeroed(machine: &Machine) {
    let fusions = [random(Bf16, 2, 3, 80).quantizer(Swizzled(100.0))];
    let (_, bytes) = run(&connect(machine, &fusions), &fusions[0]);
    assert_eq!(bytes.scales.len(), 128 * 8);
    assert_eq!(bytes.scales.iter().filter(|&&scale| scale != 0).count(), 3 * 5);
}

fn normed_is_optional(machine: &Machine) {
    let fusions = each_of(&QUANTIZERS, &[Bf16], |format| random(format, 2, 3, 576));
    let group = connect(machine, &fusions);
    let (unquantized, _) = run(&group, &random(Bf16, 2, 3, 576));
    for fusion in &fusions {
        let (outputs, bytes) = run(&group, fusion);
        assert_eq!(outputs, unquantized);
        let tensors = Tensors::new(&group, fusion).without("normed");
        group.perform(Mode::Eager, 1, |rank, _| rank.launch(&tensors.call(rank.index)));
        tensors.assert_gave(&(Outputs { normed: None, ..outputs }, bytes), "no normed");
    }
}

fn zero_and_non_finite_rows_get_their_own_scales(machine: &Machine) {
    let hidden = 576;
    let rows = [0.0, -0.0, f32::NAN, 1.0, f32::INFINITY, 1e-39, 1e-12, -3.0];
    let base = |format| {
        let input = Tensor::from_values(format, rows.iter().flat_map(|&value| vec![value; hidden]));
        let norm = Norm::new(Tensor::random(format, hidden, &mut Rng::with_seed(0)));
        Problem { hidden, inputs: vec![input; 2], norm: Some(norm) }.into()
    };
    let [fusions, variants] = [&QUANTIZERS[..], &VARIANTS].map(|all| each_of(all, &[Bf16], base));
    let group = connect(machine, &fusions);
    fusions.iter().for_each(|fusion| run_every_strategy(&group, fusion));
    variants.iter().for_each(|fusion| _ = run(&group, fusion));
}

/// A call whose `normed` is exactly this row: it normalises ones, with the row for weights.
fn normed_is(row: Tensor, quantizer: Quantizer) -> Fusion {
    let (hidden, halves) = (row.len(), Tensor::from_values(row.format(), vec![0.5; row.len()]));
    let norm = Norm { eps: 0.0, weight_bias: -0.0, ..Norm::new(row) };
    Fusion::from(Problem { hidden, inputs: vec![halves; 2], norm: Some(norm) }).quantizer(quantizer)
}

fn a_nan_or_an_infinity_marks_its_scale(machine: &Machine) {
    let of_value = |bad: f32| {
        let row = Tensor::from_values(Bf16, (0..64).map(|at| if at == 40 { bad } else { 3.0 }));
        let quantizers = [Mxfp8, Mxfp4, Int8, Bounded(1.0), PowersOfTwo(32)];
        quantizers.map(|quantizer| normed_is(row.clone(), quantizer))
    };
    let sets = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].map(of_value);
    let group = connect(machine, &sets[0]);
    let floats = |bytes: &[u8]| Tensor::from_bytes(F32, bytes.to_vec());
    for fusions in sets {
        let [mxfp8, mxfp4, int8, bounded, powers] = fusions.map(|fusion| run(&group, &fusion).1);
        assert_eq!([mxfp8.scales, mxfp4.scales], [[120, 0xff], [126, 0xff]]);
        assert_eq!(int8.values, [0; 64]);
        let [int8, bounded, powers] = [int8, bounded, powers].map(|bytes| floats(&bytes.scales));
        assert!(int8.value(0).is_nan() && bounded.value(0).is_nan() && powers.value(1).is_nan());
        assert_eq!(powers.value(0), 1.0 / 128.0);
    }
}

fn convert(machine: &Machine, fusions: &[Fusion]) {
    let group = connect(machine, fusions);
    for fusion in fusions {
        let row = fusion.problem.norm.as_ref().map(|norm| norm.weight.clone());
        let (outputs, _) = run(&group, fusion);
        assert!(outputs.same_bits(&Outputs { normed: row, ..outputs.clone() }));
    }
}

fn every_16_bit_value_converts_exactly(machine: &Machine) {
    let mut fusions = Vec::new();
    for format in [Bf16, F16] {
        let all = Tensor::from_bits(format, 0..1 << 16);
        let given = [Static(1.0), Static(0.37), Nvfp4(1.0), Nvfp4(2688.0 / 3.7), Nvfp4(1e30)];
        fusions.extend(given.map(|quantizer| normed_is(all.clone(), quantizer)));
        let scaled = [PerGroup(8), Packed(8), PowersOfTwo(8), Mxfp8, Mxfp4];
        fusions.extend(scaled.map(|by| normed_is(all.clone(), by)));
        // Each value up to an anchor, beside that anchor, which sets the scale: 1, or an awkward one.
        let anchors = [
            (6.0, Nvfp4(1.0)),
            (7.0, Nvfp4(0.9)),
            (448.0, Packed(8)),
            (448.0, PerToken),
            (3.0, PerToken),
            (5.25, PerGroup(8)),
            (6.0, Mxfp4),
            (127.0, Int8),
            (60_000.0, Bounded(0.003)),
        ];
        for (anchor, quantizer) in anchors {
            let values: Vec<_> = all.values().filter(|value| value.abs() <= anchor).collect();
            let others = values.chunks(quantizer.group_size(values.len()) - 1);
            let mut row: Vec<_> = others.flat_map(|others| [&[anchor], others].concat()).collect();
            row.resize(row.len().next_multiple_of(32), anchor);
            fusions.push(normed_is(Tensor::from_values(format, row), quantizer));
        }
    }
    convert(machine, &fusions);
}

fn f32_values_of_any_magnitude_convert_exactly(machine: &Machine) {
    let mut rng = Rng::with_seed(0);
    // Groups whose other values lie on FP8's ties, or one step of f32 beside them.
    let group = |_| {
        let largest = f32::from_bits(rng.u32(..f32::INFINITY.to_bits()));
        let mut near_tie = || {
            let tie = (17 + 2 * rng.u32(..8)) as f32 * 8.0 / (1 << rng.u32(..18)) as f32;
            f32::from_bits((tie * (largest / 448.0)).to_bits().saturating_sub(1) + rng.u32(..3))
        };
        [near_tie(), -largest, -near_tie(), near_tie()]
    };
    let row = Tensor::from_values(F32, (0..machine.size(2048, 16_384)).flat_map(group));
    convert(machine, &[normed_is(row, PerGroup(4))]);
}

fn scales_without_a_floor_are_exact_at_both_ends_of_the_range(machine: &Machine) {
    let (mut rng, mut fusions) = (Rng::with_seed(0), Vec::new());
    let least = f32::MIN_POSITIVE / 2.0;
    let ends = [0.0, 1e-44, 2e-43, 1e-40, 6.0 * least, 448.0 * least, 127.0 * 2f32.powi(-64), 3e38];
    for &format in machine.size(&[Bf16, F32][..], &[Bf16]) {
        let beside = |end: f32| [end, end.next_up(), 1.01 * end];
        for largest in ends.into_iter().flat_map(beside) {
            // The group's other values lie near INT8's ties.
            let others = (1..32).map(|_| (rng.i32(-127..127) as f32 + 0.5) / 127.0 * largest);
            let row = Tensor::from_values(format, others.chain([-largest]));
            fusions.extend([Mxfp8, Mxfp4, Int8].map(|by| normed_is(row.clone(), by)));
        }
    }
    convert(machine, &fusions);
}
