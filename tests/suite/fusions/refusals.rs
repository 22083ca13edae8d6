//! Impossible stages and bad tensors are named before anything is launched.

use std::thread;

use allfuse::bootstrap::Threads;
use allfuse::{
    Call, Collective, Communicator, Config, DType, HyperConnections, MoeFinalize, MoeReduction, Op,
    Pattern, Quantization, Quantized, RmsNorm, Shape, Strides,
};
use allfuse_reference::Format::Bf16;
use allfuse_reference::Quantizer;
use itertools::Itertools;

use super::models::models;
use super::{Case, Tensors, With, config, connect, random, run};
use crate::rig::{Group, Machine};

on_both_back_ends!(
    impossible_stages_are_refused,
    impossible_forms_are_refused,
    bad_tensors_are_refused,
    bad_tensors_of_the_forms_are_refused,
    ranks_must_configure_the_same_patterns
);

/// Nothing is launched, so the addresses need only lie apart.
const PLACES: [u64; 5] = [1 << 40, 2 << 40, 3 << 40, 4 << 40, 5 << 40];

#[track_caller]
fn assert_refused(group: &Group, call: Call, words: &str) {
    let message = group.ranks[0].launch(&call).unwrap_err().to_string();
    group.skip_beside(0);
    assert!(message.contains(words), "{words:?} not in: {message}");
}

fn impossible_stages_are_refused(machine: &Machine) {
    let fusion = random(Bf16, 2, 2, 64).finalize(2);
    let group = machine.connect(2, config(std::slice::from_ref(&fusion)).dtype(DType::F32));
    let [a, b, c, d, e] = PLACES;
    let (bf16, f32) = (Shape::new(2, 72, DType::Bf16), Shape::new(2, 64, DType::F32));
    let quantized = |shape, to| Call::fused(shape, a, RmsNorm::quantized(b, to));
    let finalize = |input: MoeFinalize| Call::fused(bf16, input, RmsNorm::new(d, e));
    for (call, words) in [
        (
            quantized(bf16, Quantized::fp8_per_group(c, d, 16)),
            "group size 16 does not divide the hidden size 72",
        ),
        (quantized(bf16, Quantized::fp8_per_group(c, d, 0)), "group size 0 does not divide"),
        (quantized(bf16, Quantized::fp8_per_group_packed(c, d, usize::MAX)), "does not divide"),
        (quantized(bf16, Quantized::fp8_per_group_packed(c, d, 36)), "not a multiple of 8"),
        (quantized(bf16, Quantized::nvfp4(c, d, e)), "group size 16 does not divide"),
        (quantized(f32, Quantized::nvfp4_swizzled(c, d, e)), "NVFP4 takes f16 or bf16, not f32"),
        (
            quantized(bf16, Quantized::fp8_per_token(c, d)),
            "not configured for bf16 `fused + per-token FP8`",
        ),
        (Call::all_reduce(bf16, a, b).bias(c), "not configured for bf16 `plain + bias`"),
        (
            Call::fused(f32, MoeFinalize::new(a, 4, b, 2), RmsNorm::new(d, e)),
            "not configured for f32",
        ),
        (finalize(MoeFinalize::new(a, 4, b, 2).weights(c, DType::F16)), "weights are f16"),
        (finalize(MoeFinalize::new(a, 4, b, 2).routed_scale(f32::NAN)), "routed_scale is NaN"),
        (finalize(MoeFinalize::new(a, 1 << 31, b, 2)), "the most is 2147483647"),
        (finalize(MoeFinalize::new(a, 4, b, usize::MAX)), "the most is 2147483647"),
        (Call::all_reduce(bf16, MoeReduction::new(a, b, 1 << 30), c), "the most is 2147483647"),
    ] {
        assert_refused(&group, call, words);
    }
    run(&group, &fusion);

    let config =
        Config::new(DType::F32).pattern(DType::F32, Pattern::quantized(Quantization::Nvfp4));
    let error = Communicator::connect_all(&config, &machine.devices(1)).unwrap_err();
    assert!(error.to_string().contains("NVFP4 takes f16 or bf16"), "{error}");
}

fn impossible_forms_are_refused(machine: &Machine) {
    let config = Config::new(DType::Bf16).collective(Collective::SplitNorm);
    let config = config.collective(Collective::ShardedNorm);
    let group = machine.connect(2, config.collective(Collective::FlatAllReduce));
    let ([a, b, c, d, e], shape) = (PLACES, Shape::new(2, 48, DType::Bf16));
    let (norm, moe) = (RmsNorm::new(b, c), MoeFinalize::new(a, 4, d, 2));
    let fused = |norm| Call::fused(shape, a, norm);
    let split = |norm| Call::split_norm(shape, a, norm);
    let quantized = |to| fused(RmsNorm::quantized(b, to));
    let (strides, flat) =
        (Strides::default(), Call::flat_all_reduce(8, DType::Bf16, Op::Sum, a, b));
    let streams = |count| HyperConnections::new(count, d, d, e, e);
    let mixed = norm.hyper_connections(streams(4), e);
    let (for_groups, for_tokens) = ("`power_of_two_scales` is for", "`amax_bound` is for");
    for (call, words) in [
        (fused(norm.layer_norm(None).round_before_weight()), "is for RMSNorm, not LayerNorm"),
        (quantized(Quantized::fp8_per_token(c, d).power_of_two_scales()), for_groups),
        (quantized(Quantized::fp8_per_group_packed(c, d, 16).power_of_two_scales()), for_groups),
        (quantized(Quantized::int8_per_token(c, d).amax_bound(e)), for_tokens),
        (quantized(Quantized::fp8_static(c, d).amax_bound(e)), for_tokens),
        (quantized(Quantized::mxfp8(c, d)), "group size 32 does not divide the hidden size 48"),
        (quantized(Quantized::mxfp4_swizzled(c, d)), "group size 32 does not divide"),
        (quantized(Quantized::fp8_per_group_columns(c, d, 12)), "not a multiple of 8"),
        (quantized(Quantized::int8_per_token(c, d)), "for bf16 `fused + per-token INT8`"),
        (fused(norm.f32_weights()), "not configured for bf16 `fused + f32 weights`"),
        (fused(norm.f32_residual()), "not configured for bf16 `fused + f32 residual`"),
        (fused(norm.pre_norm(d)), "not configured for bf16 `fused + norm before the add`"),
        (fused(norm.multiplier(1.0)), "not configured for bf16 `fused + multiplier`"),
        (fused(norm.layer_norm(None)), "not configured for bf16 `fused + LayerNorm`"),
        (fused(norm.round_before_weight()), "`fused + rounding before the weight`"),
        (fused(norm).strides(strides), "not configured for bf16 `fused + strides`"),
        (Call::fused(shape, moe.valid_rows(e), norm), "`fused + MoE finalize + valid rows`"),
        (Call::fused(shape, moe.gated_shared_expert(e, e), norm), "MoE finalize + shared gate`"),
        (split(norm.f32_weights()), "not configured for bf16 `fused + f32 weights`"),
        (split(norm.f32_residual()), "it takes no f32 residual"),
        (split(norm.pre_norm(d)), "it takes no norm before the add"),
        (split(norm.multiplier(2.0)), "it takes no multiplier"),
        (split(norm.layer_norm(None)), "it takes no LayerNorm"),
        (split(norm.residual_scale(2.0)), "it takes no residual scale"),
        (split(mixed), "it takes no hyper-connections"),
        (split(norm).norm_gate(d), "not configured for bf16 `fused + norm gate`"),
        (split(norm).widest(40), "at most the widest, 40"),
        (fused(norm).norm_gate(d), "it takes no norm gate"),
        (fused(norm).widest(48), "`widest` is for a split norm"),
        (fused(mixed), "not configured for bf16 `fused + hyper-connections`"),
        (fused(mixed.pre_norm(d)), "hyper-connections take no norm before the add"),
        (Call::sharded_norm(shape, a, mixed), "it takes no hyper-connections"),
        (Call::hyper_connected(shape, a, streams(0)), "has 0 streams; it must have 1 to 4"),
        (Call::hyper_connected(shape, a, streams(5)), "has 5 streams; it must have 1 to 4"),
        (flat.strides(strides), "it takes no strides"),
    ] {
        assert_refused(&group, call, words);
    }

    for (pattern, words) in [
        (Pattern::fused().shared_gate(), "a shared gate needs an MoE input"),
        (Pattern::fused().layer_norm().round_before_weight(), "is for RMSNorm, not LayerNorm"),
    ] {
        let config = Config::new(DType::Bf16).pattern(DType::Bf16, pattern);
        let error = Communicator::connect_all(&config, &machine.devices(1)).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn bad_strides_numbers_and_overlaps_are_refused() {
    let ([a, b, c, d, e], shape) = (PLACES, Shape::new(3, 64, DType::Bf16));
    let (norm, none) = (RmsNorm::new(b, c), Strides::default());
    let fused = |norm| Call::fused(shape, a, norm);
    let strided = |strides| fused(norm.residual_in(d).residual_out(e)).strides(strides);
    let normed_at = |at, strides| fused(RmsNorm::new(b, at)).strides(strides);
    let (wide, alike) = (norm.f32_residual(), none.input(192).output(192));
    let fp4 = fused(RmsNorm::quantized(b, Quantized::mxfp4(c, d)));
    let gated = MoeReduction::new(a, d, 2).gated_shared_expert(e, e);
    let mixed =
        |from, to| Call::hyper_connected(shape, a, HyperConnections::new(2, from, to, e, e));
    let beside_streams =
        norm.hyper_connections(HyperConnections::new(2, d, d, e, e), e).residual_out(a);
    let overlap = "`input` and `normed` overlap";
    let refused = [
        (strided(none.input(56)), "`input` is 112 bytes; it must be at least a row, which is 128"),
        (strided(none.residual_in(0)), "`residual_in` is 0 bytes; it must be at least a row"),
        (
            strided(none.residual_out(68)),
            "`residual_out` is 136 bytes; it must be a multiple of 16",
        ),
        (strided(none.output(1 << 31)), "`output` is 4294967296 bytes; it must be under 4 GiB"),
        (strided(none.input(usize::MAX)), "it must be under 4 GiB"),
        (fp4.strides(none.quantized(40)), "`quantized` is 40 bytes; it must be a multiple of 16"),
        (Call::all_reduce(shape, gated, c).strides(none.shared_expert(8)), "`shared_expert` is 16"),
        (normed_at(a, none.input(192)), overlap),
        (normed_at(a + 112, alike), overlap),
        (normed_at(a + 272, alike), overlap),
        (normed_at(a + 384, alike), overlap),
        (normed_at(a + 128, alike.output(184)), overlap),
        (normed_at(a + 880, none.input(192)), overlap),
        (fused(wide.residual_out(a)), "`input` and `residual_out` overlap"),
        (fused(wide.residual_in(c)), "`residual_in` and `normed` overlap"),
        (
            fused(wide.residual_out(a)).strides(none.input(128)),
            "`input` and `residual_out` overlap",
        ),
        (fused(wide.residual_in(d).residual_out(d + 384)), "and `residual_out` overlap"),
        (fused(RmsNorm::new(b, b + 128).f32_weights()), "`weight` and `normed` overlap"),
        (fused(norm.residual_scale(f32::INFINITY)), "residual_scale is inf"),
        (mixed(d, d + 384), "`residual_in` and `residual_out` overlap"),
        (fused(beside_streams), "hyper-connections take no residual beside their streams"),
        (mixed(d, a), "`input` and `residual_out` overlap"),
        (mixed(d, d).strides(none.residual(64)), "it must be at least a row, which is 256"),
        (fused(norm.multiplier(f32::NAN)), "multiplier is NaN"),
        (fused(norm.multiplier(f32::NEG_INFINITY)), "multiplier is -inf"),
    ];
    let allow = |config: Config, (call, _): &(Call, _)| config.pattern(DType::Bf16, call.pattern());
    let group =
        Machine::cpu(false).connect(1, refused.iter().fold(Config::new(DType::Bf16), allow));
    refused.into_iter().for_each(|(call, words)| assert_refused(&group, call, words));
}

fn bad_tensors_of_the_forms_are_refused(machine: &Machine) {
    let mut cases = models(2, 3, 64);
    cases.push(random(Bf16, 2, 3, 64).quantizer(Quantizer::Bounded(1.0)).contiguous());
    let group = connect(machine, &cases);
    let sets = cases.iter().map(|case| Tensors::new(&group, case)).collect_vec();
    for (name, known_as, alignment) in [
        ("pre_weight", "pre_norm weight", 16),
        ("norm_bias", "layer_norm bias", 16),
        ("valid_rows", "valid_rows", 4),
        ("gate", "gate", 2),
        ("scale", "amax_bound", 4),
        ("post", "post", 4),
        ("comb", "comb", 4),
        ("pre", "pre", 4),
    ] {
        let tensors = sets.iter().find(|tensors| tensors.has(name)).unwrap();
        let at = |address| tensors.call_with(0, &[(name, address)]);
        assert_refused(&group, at(0), &format!("`{known_as}` is null"));
        let words = format!("not aligned to {alignment} bytes");
        assert_refused(&group, at(tensors.address(0, name) + alignment / 2), &words);
        assert_refused(&group, at(tensors.address(0, "normed")), "overlap");
    }
}

fn bad_tensors_are_refused(machine: &Machine) {
    let fusions = [
        random(Bf16, 2, 3, 64).finalize(2).bias().quantizer(Quantizer::Static(0.02)),
        random(Bf16, 2, 3, 64).quantizer(Quantizer::Nvfp4(1.0)),
    ];
    let group = connect(machine, &fusions);
    let [experts, nvfp4] = fusions.each_ref().map(|fusion| Tensors::new(&group, fusion));
    for (tensors, name, known_as, alignment) in [
        (&experts, "input", "expert rows", 16),
        (&experts, "indices", "expert indices", 4),
        (&experts, "weights", "expert weights", 4),
        (&experts, "shared", "shared_expert", 16),
        (&experts, "bias", "bias", 16),
        (&experts, "scale", "scale", 4),
        (&nvfp4, "quantized", "quantized", 16),
        (&nvfp4, "scales", "scales", 4),
    ] {
        let at = |address| tensors.call_with(0, &[(name, address)]);
        assert_refused(&group, at(0), &format!("`{known_as}` is null"));
        let words = format!("not aligned to {alignment} bytes");
        assert_refused(&group, at(tensors.address(0, name) + alignment / 2), &words);
    }
    for (tensors, output, over) in [
        (&experts, "normed", "input"),
        (&experts, "total", "indices"),
        (&experts, "total", "bias"),
        (&experts, "quantized", "shared"),
        (&nvfp4, "quantized", "input"),
        (&nvfp4, "scales", "quantized"),
        (&nvfp4, "scales", "scale"),
    ] {
        assert_refused(
            &group,
            tensors.call_with(0, &[(output, tensors.address(0, over))]),
            "overlap",
        );
    }
    run(&group, &fusions[0]);
}

fn ranks_must_configure_the_same_patterns(machine: &Machine) {
    let basic = Config::new(DType::Bf16);
    let configs = [basic.clone(), basic.pattern(DType::Bf16, Pattern::fused().bias())];
    let devices = machine.devices(2);
    thread::scope(|scope| {
        for ((config, device), mut rank) in
            configs.iter().zip_eq(&devices).zip_eq(Threads::group(2))
        {
            scope.spawn(move || {
                let message =
                    Communicator::connect(config, device, &mut rank).unwrap_err().to_string();
                assert!(
                    message.contains("the patterns") && message.contains("bf16 fused + bias"),
                    "{message}"
                );
            });
        }
    });
}
