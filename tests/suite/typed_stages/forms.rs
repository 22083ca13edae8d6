//! The forms of the norm and of the experts, the quantisers' options, and strides.

use allfuse::typed::{self, AllReduce, SplitNorm, Weights};
use allfuse::{
    Call, Config, DType, HyperConnections, MoeFinalize, MoeReduction, Quantization, Quantized,
    Result, RmsNorm, Strides, bf16, f16,
};

use super::{GROUP, SHAPE, SLOTS, STRIDE, Tensors, assert_same};
use crate::rig::{Machine, Rank};

const UNUSED: Quantization = Quantization::Fp8Static;

fn norm(t: &Tensors) -> RmsNorm {
    RmsNorm::new(t.weight.address(), t.out.address())
}

fn fused(t: &Tensors, norm: RmsNorm) -> Call {
    Call::fused(SHAPE, t.x.address(), norm)
}

#[test]
fn every_kind_of_weights_is_passed_on() {
    assert_same(
        UNUSED,
        |t| fused(t, norm(t).pre_norm(t.bias.address()).round_before_weight()),
        |t, rank, stream| {
            let weights = Weights::rms(&t.weight).pre_norm(&t.bias);
            AllReduce::norm(&t.x, weights, &mut t.out).round_before_weight().launch(rank, stream)
        },
    );
    assert_same(
        UNUSED,
        |t| fused(t, norm(t).layer_norm(None).multiplier(0.001).residual_scale(0.5)),
        |t, rank, stream| {
            let call = AllReduce::norm(&t.x, Weights::layer(&t.weight), &mut t.out);
            call.multiplier(0.001).residual_scale(0.5).launch(rank, stream)
        },
    );
    assert_same(
        UNUSED,
        |t| {
            let [weight, bias, pre_weight] = t.f32_rows.each_ref().map(|row| row.address());
            let norm = RmsNorm::new(weight, t.out.address()).f32_weights();
            fused(t, norm.layer_norm(Some(bias)).pre_norm(pre_weight))
        },
        |t, rank, stream| {
            let [weight, bias, pre_weight] = &t.f32_rows;
            let weights = Weights::layer_with_bias(weight, bias).pre_norm(pre_weight);
            AllReduce::norm(&t.x, weights, &mut t.out).launch(rank, stream)
        },
    );
}

#[test]
fn an_f32_residual_is_passed_on() {
    let wide = |t: &Tensors| norm(t).f32_residual().residual_out(t.f32_out.address());
    assert_same(
        UNUSED,
        |t| fused(t, wide(t).residual_in(t.f32_out.address())),
        |t, rank, stream| {
            let call = AllReduce::rms_norm(&t.x, &t.weight, &mut t.out);
            call.f32_residual(&mut t.f32_out).launch(rank, stream)
        },
    );
    assert_same(
        UNUSED,
        |t| Call::sharded_norm(SHAPE, t.x.address(), wide(t).residual_in(t.f32_x.address())),
        |t, rank, stream| {
            let call = AllReduce::rms_norm(&t.x, &t.weight, &mut t.out).f32_residual_in(&t.f32_x);
            call.f32_residual_out(&mut t.f32_out).sharded().launch(rank, stream)
        },
    );
    assert_same(
        UNUSED,
        |t| Call::reduce_scatter_norm(SHAPE, t.x.address(), wide(t)),
        |t, rank, stream| {
            let call = AllReduce::rms_norm(&t.x, &t.weight, &mut t.out);
            call.f32_residual_out(&mut t.f32_out).scattered().launch(rank, stream)
        },
    );
}

#[test]
fn hyper_connections_are_passed_on() {
    let streams = |t: &Tensors, from| {
        let [post, comb, _] = t.mixing.each_ref().map(|it| it.address());
        HyperConnections::new(2, from, t.streams.address(), post, comb)
    };
    assert_same(
        UNUSED,
        |t| Call::hyper_connected(SHAPE, t.x.address(), streams(t, t.rows.address())),
        |t, rank, stream| {
            let [post, comb, _] = &t.mixing;
            let streams = typed::HyperConnections::new(2, &t.rows, &mut t.streams, post, comb);
            AllReduce::hyper_connected(&t.x, SHAPE.hidden, streams).launch(rank, stream)
        },
    );
    assert_same(
        UNUSED,
        |t| {
            fused(
                t,
                norm(t).hyper_connections(streams(t, t.streams.address()), t.mixing[2].address()),
            )
        },
        |t, rank, stream| {
            let [post, comb, pre] = &t.mixing;
            let streams = typed::HyperConnections::in_place(2, &mut t.streams, post, comb);
            let call = AllReduce::rms_norm(&t.x, &t.weight, &mut t.out);
            call.hyper_connections(streams, pre).launch(rank, stream)
        },
    );
}

#[test]
fn valid_rows_and_a_gate_are_passed_on() {
    assert_same(
        UNUSED,
        |t| {
            let moe = MoeFinalize::new(t.rows.address(), 6, t.indices.address(), SLOTS);
            let moe = moe.gated_shared_expert(t.x.address(), t.shared_gate.address());
            Call::all_reduce(SHAPE, moe.valid_rows(t.count.address()), t.out.address())
        },
        |t, rank, stream| {
            let moe = typed::MoeFinalize::new(&t.rows, &t.indices, SLOTS).valid_rows(&t.count);
            let moe = moe.gated_shared_expert(&t.x, &t.shared_gate);
            AllReduce::sum(moe, SHAPE.hidden, &mut t.out).launch(rank, stream)
        },
    );
    assert_same(
        UNUSED,
        |t| {
            let moe = MoeReduction::new(t.rows.address(), t.gates.address(), SLOTS);
            let moe = moe.gated_shared_expert(t.view.address(), t.shared_gate.address());
            Call::fused(SHAPE, moe, norm(t)).strides(Strides::default().shared_expert(STRIDE))
        },
        |t, rank, stream| {
            let moe = typed::MoeReduction::new(&t.rows, &t.gates, SLOTS);
            let moe = moe.gated_shared_expert(&t.view, &t.shared_gate);
            let call = AllReduce::rms_norm(moe, &t.weight, &mut t.out);
            call.strides(Strides::default().shared_expert(STRIDE)).launch(rank, stream)
        },
    );
}

#[test]
fn the_options_of_the_quantizers_are_passed_on() {
    assert_same(
        Quantization::Fp8PerToken,
        |t| {
            let to = Quantized::fp8_per_token(t.values.address(), t.float_scales.address());
            let norm =
                RmsNorm::quantized(t.f32_rows[0].address(), to.amax_bound(t.scale.address()));
            fused(t, norm.f32_weights())
        },
        |t, rank, stream| {
            let to = typed::Quantized::fp8_per_token(&mut t.values, &mut t.float_scales);
            let weights = Weights::rms(&t.f32_rows[0]);
            AllReduce::norm_quantized(&t.x, weights, to.amax_bound(&t.scale)).launch(rank, stream)
        },
    );
    assert_same(
        Quantization::Fp8PerGroup(GROUP),
        |t| {
            let to = Quantized::fp8_per_group(t.values.address(), t.float_scales.address(), GROUP);
            fused(t, RmsNorm::quantized(t.weight.address(), to.power_of_two_scales()))
        },
        |t, rank, stream| {
            let to = typed::Quantized::fp8_per_group(&mut t.values, &mut t.float_scales, GROUP);
            let call = AllReduce::rms_norm_quantized(&t.x, &t.weight, to.power_of_two_scales());
            call.launch(rank, stream)
        },
    );
}

#[test]
fn strides_are_passed_on() {
    let none = Strides::default();
    let both = none.input(STRIDE).output(STRIDE);
    assert_same(
        UNUSED,
        |t| Call::all_reduce(SHAPE, t.x.address(), t.view.address()).strides(none.output(STRIDE)),
        |t, rank, stream| {
            let call = AllReduce::sum(&t.x, SHAPE.hidden, &mut t.view);
            call.strides(none.output(STRIDE)).launch(rank, stream)
        },
    );
    assert_same(
        UNUSED,
        |t| {
            let norm = norm(t).residual_in(t.view.address()).residual_out(t.view.address());
            fused(t, norm).strides(none.residual_in(STRIDE).residual_out(STRIDE))
        },
        |t, rank, stream| {
            let call = AllReduce::rms_norm(&t.x, &t.weight, &mut t.out).residual(&mut t.view);
            call.strides(none.residual(STRIDE)).launch(rank, stream)
        },
    );
    assert_same(
        UNUSED,
        |t| {
            let norm = RmsNorm::new(t.weight.address(), t.view.address());
            Call::fused(SHAPE, t.view.address(), norm).strides(both)
        },
        |t, rank, stream| {
            let call = AllReduce::norm_in_place(&mut t.view, Weights::rms(&t.weight));
            call.strides(both).launch(rank, stream)
        },
    );
    assert_same(
        UNUSED,
        |t| {
            let norm = RmsNorm::new(t.f32_rows[0].address(), t.view.address()).f32_weights();
            Call::split_norm(SHAPE, t.view.address(), norm.round_before_weight()).strides(both)
        },
        |t, rank, stream| {
            let call = SplitNorm::in_place(&mut t.view, &t.f32_rows[0]).round_before_weight();
            call.strides(both).launch(rank, stream)
        },
    );
    // These bytes have room for rows of FP4 that lie twice their length apart.
    let apart = none.quantized(SHAPE.hidden);
    assert_same(
        Quantization::Mxfp8,
        |t| {
            let to = Quantized::mxfp4(t.values.address(), t.byte_scales.address());
            fused(t, RmsNorm::quantized(t.weight.address(), to)).strides(apart)
        },
        |t, rank, stream| {
            let to = typed::Quantized::mxfp4(&mut t.values, &mut t.byte_scales);
            AllReduce::rms_norm_quantized(&t.x, &t.weight, to).strides(apart).launch(rank, stream)
        },
    );
}

#[test]
fn wrong_lengths_and_types_are_named() {
    use typed::{MoeFinalize, Quantized};
    let group = Machine::cpu(false).connect(1, Config::new(DType::Bf16));
    let Rank { communicator, stream, .. } = &group.ranks[0];
    let mut t = Tensors::new(stream, Quantization::Fp8PerToken).unwrap();
    let refused = |result: Result<()>, cause: &str| {
        let message = result.expect_err(cause).to_string();
        assert!(message.contains(cause), "{cause:?} not in: {message}");
    };

    for (weights, cause) in [
        (Weights::rms(&t.weight).pre_norm(&t.x), "`pre_norm weight` has 192 elements, not 64"),
        (Weights::layer_with_bias(&t.weight, &t.x), "`layer_norm bias` has 192 elements, not 64"),
    ] {
        refused(AllReduce::norm(&t.x, weights, &mut t.out).launch(communicator, stream), cause);
    }
    let halves = stream.zeros::<f16>(SHAPE.hidden).unwrap();
    let call = AllReduce::norm(&t.x, Weights::rms(&halves), &mut t.out);
    refused(call.launch(communicator, stream), "the weights are f16");
    let call = AllReduce::rms_norm_in_place(&mut t.out, &t.weight).residual_in(&t.x);
    let call = call.f32_residual_out(&mut t.f32_out);
    refused(call.launch(communicator, stream), "`residual_in` is bf16, but `residual_out` is f32");
    let call = AllReduce::rms_norm_in_place(&mut t.out, &t.weight).f32_residual_in(&t.gates);
    refused(call.launch(communicator, stream), "`residual_in` has 6 elements, not 192");
    let to = Quantized::fp8_per_token(&mut t.values, &mut t.float_scales).amax_bound(&t.gates);
    let call = AllReduce::rms_norm_quantized(&t.x, &t.weight, to);
    refused(call.launch(communicator, stream), "`amax_bound` has 6 elements, not 1");

    let (moe, none) = (|| MoeFinalize::new(&t.rows, &t.indices, SLOTS), Strides::default());
    let cases: [(typed::Input<bf16>, _, _); _] = [
        (moe().valid_rows(&t.indices).into(), none, "`valid_rows` has 6 elements, not 1"),
        (moe().gated_shared_expert(&t.x, &t.bias).into(), none, "`gate` has 64 elements, not 3"),
        (moe().into(), none.input(STRIDE), "`expert rows` has 384 elements, not 352"),
        ((&t.x).into(), none.input(STRIDE), "`input` has 192 elements, not 240"),
        ((&t.x).into(), none.output(STRIDE), "`sum` has 192 elements, not 240"),
        ((&t.x).into(), none.output(usize::MAX), "stride"),
    ];
    for (input, strides, cause) in cases {
        let call = AllReduce::sum(input, SHAPE.hidden, &mut t.out).strides(strides);
        refused(call.launch(communicator, stream), cause);
    }
}
