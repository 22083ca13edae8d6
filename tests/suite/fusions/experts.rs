//! The stages around the sum: the experts before it, and the bias after it.

use std::time::Duration;

use allfuse_reference::Format::{self, Bf16, F16, F32};
use allfuse_reference::{Experts, Fusion, Quantizer, Tensor};
use itertools::{Itertools, iproduct};

use super::{Tensors, With, connect, random, run, run_every_plan, run_every_strategy};
use crate::rig::{Machine, Mode, STRATEGIES};

everywhere!(
    both_forms_are_exact_in_every_plan,
    every_option_of_finalize_is_honoured,
    slots_are_added_in_order_in_f32,
    the_row_of_a_zero_weight_is_not_used,
    an_index_from_the_count_of_valid_rows_on_is_padding,
    a_gate_of_any_magnitude_is_exact,
    the_stages_combine_at_any_world_size,
    outputs_may_replace_the_shared_expert_and_the_residual,
    #[ignore = "cannot fail: the CPU back end never overlaps the kernels of a stream"]
    operands_are_read_only_after_the_previous_kernel,
);

/// A reduction with a bias and no norm.
fn plain_reduction(fusion: Fusion, experts: usize) -> Fusion {
    fusion.plain().reduction(experts).bias()
}

fn both_forms_are_exact_in_every_plan(machine: &Machine) {
    let (tokens, packs) = machine.size((5, 67), (70, 899));
    let both = |&format: &Format| {
        let base = random(format, 2, tokens, packs * format.per_pack());
        [base.clone().finalize(8), plain_reduction(base, 3)]
    };
    let fusions: Vec<_> = machine.size(&Format::ALL[..], &[Bf16]).iter().flat_map(both).collect();
    let group = connect(machine, &fusions);
    fusions.iter().for_each(|fusion| run_every_plan(&group, fusion));
}

fn narrow_weights(experts: &mut Experts) {
    let narrow = |wide: Tensor| Tensor::from_values(experts.rows.format(), wide.values());
    experts.weights = experts.weights.take().map(narrow);
}

fn every_option_of_finalize_is_honoured(machine: &Machine) {
    let base = |top_k| random(Bf16, 2, 3, 264).finalize(top_k);
    let skip_all = |experts: &mut Experts| {
        experts.indices.iter_mut().flatten().for_each(|index| *index = -1);
        experts.weights = Some(Tensor::from_values(F32, [f32::NAN; 3 * 2]));
        experts.rows = Tensor::from_values(Bf16, []);
    };
    let mut fusions = vec![
        base(3).each(narrow_weights),
        base(3).each(|experts| experts.weights = None),
        base(3).each(|experts| (experts.shared, experts.routed_scale) = (None, 1.0)),
        base(4).each(|experts| experts.indices = Some(vec![11; 3 * 4])),
        base(2).each(skip_all),
        random(Bf16, 2, 0, 264).finalize(2),
    ];
    fusions.extend([0, 1, 9, 32, 67].map(base));
    fusions.extend([0, 1, 35].map(|experts| plain_reduction(random(Bf16, 2, 3, 264), experts)));
    let group = connect(machine, &fusions);
    fusions.iter().for_each(|fusion| run_every_strategy(&group, fusion));
}

fn the_row_of_a_zero_weight_is_not_used(machine: &Machine) {
    let rows = [3.0, f32::NAN, f32::INFINITY].iter().flat_map(|&value| [value; 8]);
    let rows = Tensor::from_values(Bf16, rows);
    let reduction = plain_reduction(random(Bf16, 2, 1, 8), 3).each(|experts| {
        experts.weights = Some(Tensor::from_values(F32, [1.0, 0.0, -0.0]));
        (experts.rows, experts.shared) = (rows.clone(), None);
    });
    let reduction = Fusion { bias: None, ..reduction };
    let finalize = reduction.clone().each(|experts| experts.indices = Some(vec![0, 1, 2]));
    let fusions = [reduction, finalize.clone().each(narrow_weights), finalize];
    let group = connect(machine, &fusions);
    for fusion in &fusions {
        assert_eq!(run(&group, fusion).0.total, Some(Tensor::from_values(Bf16, [6.0; 8])));
    }
}

fn an_index_from_the_count_of_valid_rows_on_is_padding(machine: &Machine) {
    let rows = Tensor::from_values(Bf16, (1..=8).flat_map(|row| [row as f32; 8]));
    let padded = |valid_rows, indices: [i32; 2]| {
        random(Bf16, 2, 1, 8).plain().finalize(2).each(|experts| {
            (experts.rows, experts.indices) = (rows.clone(), Some(indices.into()));
            (experts.weights, experts.shared, experts.routed_scale) = (None, None, 1.0);
            experts.valid_rows = Some(valid_rows);
        })
    };
    let (fusions, sums): (Vec<_>, Vec<_>) = [
        (padded(4, [0, 8]), 1.0),
        (padded(4, [4, 3]), 4.0),
        (padded(4, [i32::MAX, -1]), 0.0),
        (padded(8, [7, 8]), 8.0),
        (padded(i32::MAX, [7, 0]), 9.0),
        (padded(0, [0, 1]), 0.0),
        (padded(-5, [0, -1]), 0.0),
    ]
    .into_iter()
    .unzip();
    let group = connect(machine, &fusions);
    for (fusion, sum) in fusions.iter().zip_eq(sums) {
        assert_eq!(run(&group, fusion).0.total, Some(Tensor::from_values(Bf16, [2.0 * sum; 8])));
    }
}

fn a_gate_of_any_magnitude_is_exact(machine: &Machine) {
    let ends = [0.0, 1e-40, 16.7, 32.5, 87.4, 88.5, 88.8, 104.0, 1e30, f32::INFINITY, f32::NAN];
    let steps = machine.size(10, 20_000);
    let between = (1..steps).map(|step| 90.0 * (step as f32 / steps as f32).powi(2));
    let gates = ends.into_iter().chain(between).flat_map(|gate| [gate, -gate]).collect_vec();
    let of_format = |&format: &Format| {
        // Without routed experts, no sum hides an error of the gate's.
        let fusion = random(format, 1, gates.len(), 8).plain().reduction(0);
        fusion.each(|experts| experts.gate = Some(Tensor::from_values(format, gates.clone())))
    };
    // An f32 shows every bit of the sigmoid.
    let fusions = machine.size(&Format::ALL[..], &[F32]).iter().map(of_format).collect_vec();
    let group = connect(machine, &fusions);
    fusions.iter().for_each(|fusion| _ = run(&group, fusion));
}

fn slots_are_added_in_order_in_f32(machine: &Machine) {
    let (large, subnormal) = (16_777_216.0, f32::from_bits(1 << 16));
    // A sum in bf16 would give 256 for the first, and one in another order 1.5 for the second.
    for (rows, total) in [
        ([256.0, 1.0, 1.0, 0.0], 258.0),
        ([large, 1.0, -large, 0.5], 0.5),
        ([subnormal; 4], 4.0 * subnormal),
    ] {
        let rows = Tensor::from_values(Bf16, rows.iter().flat_map(|&value| [value; 8]));
        let mut fusion = plain_reduction(random(Bf16, 2, 1, 8), 4).each(|experts| {
            experts.weights = Some(Tensor::from_values(F32, [1.0; 4]));
            (experts.rows, experts.shared) = (rows.clone(), None);
        });
        fusion.bias = Some(Tensor::from_values(Bf16, [2.0 * total; 8]));
        let (outputs, _) = run(&connect(machine, std::slice::from_ref(&fusion)), &fusion);
        assert_eq!(outputs.total, Some(Tensor::from_values(Bf16, [4.0 * total; 8])));
    }
}

fn the_stages_combine_at_any_world_size(machine: &Machine) {
    let tokens = machine.size(9, 40);
    for fusion in [
        random(Bf16, 1, tokens, 576).bias(),
        random(F32, 3, tokens, 576).reduction(2).bias().quantizer(Quantizer::PerToken),
        random(F16, 4, tokens, 576)
            .finalize(5)
            .each(narrow_weights)
            .quantizer(Quantizer::Swizzled(90.0)),
        random(Bf16, 8, tokens, 576).finalize(2).bias().quantizer(Quantizer::Packed(96)),
    ] {
        run_every_strategy(&connect(machine, std::slice::from_ref(&fusion)), &fusion);
    }
}

fn outputs_may_replace_the_shared_expert_and_the_residual(machine: &Machine) {
    let fusion = random(Bf16, 2, machine.size(21, 300), 576).finalize(2);
    let group = connect(machine, std::slice::from_ref(&fusion));
    let (apart, _) = run(&group, &fusion);
    for strategy in STRATEGIES {
        let [tensors, results] = [(); 2].map(|()| Tensors::new(&group, &fusion));
        let moves = [("total", "residual"), ("normed", "shared")];
        group.perform(Mode::Eager, 1, |rank, _| {
            let at = |name| tensors.address(rank.index, name);
            let call =
                tensors.call_with(rank.index, &moves.map(|(output, over)| (output, at(over))));
            rank.launch(&call.strategy(strategy))?;
            moves.iter().try_for_each(|&(output, over)| {
                let ((from, _), (to, bytes)) =
                    (tensors.guarded(rank.index, over), results.guarded(rank.index, output));
                rank.copy_late(from, to, bytes, Duration::ZERO)
            })
        });
        results.assert_gave(&(apart.clone(), Default::default()), strategy);
    }
}

fn operands_are_read_only_after_the_previous_kernel(machine: &Machine) {
    let fusion = random(Bf16, 2, 3, 576).finalize(4).bias().quantizer(Quantizer::Static(0.02));
    let group = connect(machine, std::slice::from_ref(&fusion));
    let source = Tensors::new(&group, &fusion);
    for name in ["input", "indices", "weights", "shared", "bias", "scale"] {
        for (mode, strategy) in iproduct!(Mode::ALL, STRATEGIES) {
            let mut tensors = Tensors::new(&group, &fusion);
            tensors.poison(name);
            group.perform(mode, 1, |rank, _| {
                tensors.copy_late(&source, rank, name)?;
                rank.launch(&tensors.call(rank.index).strategy(strategy))
            });
            tensors.verify();
        }
    }
}
