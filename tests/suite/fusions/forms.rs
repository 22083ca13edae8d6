//! The forms have the reference's values, and the same bits however they are launched or laid out.

use allfuse::{Call, DType, Plan, RmsNorm, Shape, Strategy};
use allfuse_reference::{Format, Fusion, Streams, Tensor};
use itertools::{Itertools, iproduct};

use super::models::{models, single_forms};
use super::{
    Case, Layout, Place, Placed, Results, Tensors, With, config, connect, one_of_each_path, plans,
    random, run, run_every_plan, run_plans,
};
use crate::rig::{Demands, Group, Machine, Mode, Rank, STRATEGIES, path};

everywhere!(
    each_model_is_right_in_every_plan,
    each_model_is_right_beside_a_second_stream_and_communicator,
    rows_may_span_a_cluster,
    a_row_has_the_same_bits_in_any_batch_and_round,
    outputs_may_replace_inputs_or_lie_in_their_gaps,
    registered_inputs_have_the_same_bits,
    every_generation_and_transport_has_the_same_bits,
    sums_in_f32_fit_the_workspace_at_any_width,
    a_call_of_any_form_may_have_no_tokens,
    #[ignore = "cannot fail: the CPU back end never overlaps the kernels of a stream"]
    operands_are_read_only_after_the_previous_kernel,
);
elsewhere!(rows_may_span_a_cluster, a_row_has_the_same_bits_in_any_batch_and_round);

#[test]
fn each_form_is_right_by_itself() {
    let cases = Format::ALL.map(|format| single_forms(format, 3, 2, 72)).concat();
    let group = connect(&Machine::cpu(false), &cases);
    cases.iter().for_each(|case| _ = run(&group, case));
}

fn each_model_is_right_in_every_plan(machine: &Machine) {
    let (tokens, hidden) = machine.size((2, 544), (21, 8352));
    let models = models(2, tokens, hidden);
    let group = connect(machine, &models);
    models.iter().for_each(|model| run_every_plan(&group, model));
}

fn each_model_is_right_beside_a_second_stream_and_communicator(machine: &Machine) {
    let models =
        [2, 3].map(|tokens| models(2, machine.size(tokens, 20 * tokens), machine.size(64, 4128)));
    let (devices, config) =
        (machine.devices(2), machine.configure(config(&models[0]).issue_order()));
    let groups = [(); 2].map(|()| Group::connect(&devices, &config));
    let stage = |which: usize| {
        models[which].iter().map(|it| Tensors::new(&groups[which], it)).collect_vec()
    };
    let tensors = [0, 1].map(stage);
    let call = |which: usize, rank: &Rank, step: usize| tensors[which][step].call(rank.index);
    Group::perform_crosswise(&groups, models[0].len(), call);
    tensors.iter().flatten().for_each(|tensors| _ = tensors.verify());
}

fn rows_may_span_a_cluster(machine: &Machine) {
    let (tokens, hidden) = machine.size((1, 2080), (5, 12_320));
    let models = models(2, tokens, hidden);
    let group = connect(machine, &models);
    for (turn, model) in models.iter().enumerate() {
        let spanning = plans(&group, model).into_iter().filter(|plan| plan.cluster_size() > 1);
        run_plans(&group, model, one_of_each_path(spanning, turn));
    }
}

/// A group with so few SMs that a few rows take several rounds.
fn on_few_sms(machine: &Machine, models: &[Placed]) -> Group {
    let narrow = config(models).max_hidden(models[0].fusion.problem.hidden);
    machine.connect(2, narrow.max_sms(machine.size(2, 32)))
}

fn a_row_has_the_same_bits_in_any_batch_and_round(machine: &Machine) {
    let (few, many, hidden) = machine.size((3, 19, 96), (3, 2500, 1056));
    let models = models(2, few, hidden);
    let group = on_few_sms(machine, &models);
    for (turn, model) in models.iter().enumerate() {
        let batch = repeated(&model.fusion, many).laid_out(model.layout);
        let has_rounds = |plan: &Plan| plan.blocks() / plan.cluster_size() * 2 < many;
        let plans = one_of_each_path(plans(&group, &batch).into_iter().filter(has_rounds), turn);
        let [alone, together] = [run(&group, model), run_plans(&group, &batch, plans)].map(rows);
        for (alone, together) in alone.iter().zip_eq(together) {
            assert!(together.iter().eq(alone.iter().cycle().take(together.len())), "model {turn}");
        }
    }
}

/// The same tokens over and over.
fn repeated(fusion: &Fusion, tokens: usize) -> Fusion {
    let (mut fusion, few, hidden) =
        (fusion.clone(), fusion.problem.tokens(), fusion.problem.hidden);
    let residual = fusion.problem.norm.iter_mut().flat_map(|norm| &mut norm.residual);
    let streams = fusion.streams.iter_mut().flat_map(|streams| {
        let Streams { residual, post, comb, pre, .. } = streams;
        [residual, post, comb].into_iter().chain(pre)
    });
    for tensor in fusion.problem.inputs.iter_mut().chain(residual).chain(streams) {
        let bits = (0..tensor.len() / few * tokens).map(|at| tensor.bits(at % tensor.len()));
        *tensor = Tensor::from_bits(tensor.format(), bits);
    }
    fusion.experts.iter_mut().for_each(|it| *it = it.repeated(few, hidden, tokens));
    fusion
}

/// The outputs that lie row by row.
fn rows((outputs, quantized): Results) -> Vec<Vec<u8>> {
    outputs.tensors().map(|tensor| tensor.bytes().to_vec()).chain([quantized.values]).collect()
}

fn outputs_may_replace_inputs_or_lie_in_their_gaps(machine: &Machine) {
    let (tokens, hidden) = machine.size((9, 64), (300, 544));
    let models = models(2, tokens, hidden);
    let group = on_few_sms(machine, &models);
    for (turn, model) in models.iter().enumerate() {
        let (apart, over) = (run(&group, model), model.placed(Place::Over));
        assert_eq!(run_plans(&group, &over, one_of_each_path(plans(&group, &over), turn)), apart);
        if model.layout.gaps.is_some() {
            assert_eq!(run(&group, &model.placed(Place::Between)), apart);
        }
    }
}

fn registered_inputs_have_the_same_bits(machine: &Machine) {
    let (tokens, hidden) = machine.size((4, 288), (300, 4128));
    let models = models(2, tokens, hidden);
    let config = config(&models).registered_bytes(32 << 20);
    let group = machine.demanding(Demands::PEER_ACCESS).connect(2, config);
    let without_experts = models.iter().filter(|model| model.fusion.experts.is_empty());
    for (turn, model) in without_experts.enumerate() {
        let (usual, layout) = (run(&group, model), Layout { registered: true, ..model.layout });
        let is_pull = |plan: &Plan| plan.strategy() == Strategy::Pull;
        let assert_same = |case: Placed, is_read_in_place: bool| {
            let plans = one_of_each_path(plans(&group, &case).into_iter().filter(is_pull), turn);
            assert_eq!(run_plans(&group, &case, plans), usual);
            let call = Tensors::new(&group, &case).call(0).strategy(Strategy::Pull);
            let chosen = group.communicator().plan(&call).unwrap();
            assert!(!is_read_in_place || path(chosen).ends_with("stage pull"), "{chosen}");
        };
        // Peers can read an input only if it has no gaps, whatever the other tensors have.
        let gaps = layout.gaps.map(|[_, b, c, d, e, f]| [0, b, c, d, e, f]);
        let place = [Place::Apart, Place::Over][turn % 2];
        assert_same(model.laid_out(Layout { gaps, place, ..layout }), true);
        if gaps.is_some() {
            assert_same(model.laid_out(layout), false);
        }
    }
}

fn every_generation_and_transport_has_the_same_bits(machine: &Machine) {
    let models = models(2, machine.size(1, 21), machine.size(1120, 7200));
    let results = |machine: &Machine| {
        let group = connect(machine, &models);
        models.iter().map(|model| run(&group, model)).collect_vec()
    };
    let usual = results(machine);
    for demands in [Demands::SM_80, Demands::HOST_MEMORY] {
        assert!(results(&machine.demanding(demands)) == usual);
    }
}

fn sums_in_f32_fit_the_workspace_at_any_width(machine: &Machine) {
    let widest = |ranks| random(Format::F16, ranks, 1, Shape::MAX_HIDDEN).f32_residual();
    for &ranks in machine.size(&[2, 3, 8][..], &[2]) {
        let group = connect(machine, &[widest(ranks)]);
        assert!(group.communicator().workspace_bytes() <= 64 << 20);
        for (tokens, hidden) in iproduct!([1, 5000], (8..=Shape::MAX_HIDDEN).rev().step_by(1032)) {
            // Nothing is launched, so the addresses need only lie apart.
            let norm = RmsNorm::new(2 << 40, 3 << 40).f32_residual();
            let call = Call::fused(Shape::new(tokens, hidden, DType::F16), 1 << 40, norm);
            for strategy in STRATEGIES.and_auto() {
                let plan = group.communicator().plan(&call.strategy(strategy));
                assert!(plan.is_ok(), "{ranks} ranks, {tokens} x {hidden}, {strategy}: {plan:?}");
            }
        }
        if ranks == 2 {
            run_plans(&group, &widest(2), one_of_each_path(plans(&group, &widest(2)), 0));
        }
    }
}

fn a_call_of_any_form_may_have_no_tokens(machine: &Machine) {
    let models = models(2, 0, 64);
    let group = connect(machine, &models);
    models.iter().for_each(|model| _ = run(&group, model));
}

fn operands_are_read_only_after_the_previous_kernel(machine: &Machine) {
    let models = models(2, 3, 576);
    let group = connect(machine, &models);
    let of_streams = ["post", "comb", "pre"];
    let others = ["weight", "pre_weight", "norm_bias", "residual", "valid_rows", "gate"];
    for name in others.into_iter().chain(of_streams) {
        let sets = models.iter().map(|model| (model, Tensors::new(&group, model)));
        for (model, source) in sets.filter(|(_, source)| source.has(name)) {
            for strategy in STRATEGIES {
                let mut tensors = Tensors::new(&group, model);
                tensors.poison(name);
                group.perform(Mode::Graph, 1, |rank, _| {
                    tensors.copy_late(&source, rank, name)?;
                    rank.launch(&tensors.call(rank.index).strategy(strategy))
                });
                tensors.verify();
            }
        }
    }
}
