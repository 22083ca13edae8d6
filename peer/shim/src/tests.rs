//! The shim on one emulated rank.

use allfuse::bf16;

use super::control::allfuse_tune;
use super::*;

const HIDDEN: usize = 128;
const UNWRITTEN: u8 = 0xFF;

/// The first element of each output, and the scales that were written.
struct Outputs {
    residual: f32,
    normed: f32,
    value: u8,
    scales: Vec<u8>,
}

/// Makes one call on a row of ones, with a residual and weights of ones. The tensors that only the
/// forms read hold other numbers, so the outputs show which were used.
fn run(pattern: Pattern, tunes: bool) -> Outputs {
    let devices = Devices::new(Backend::Cpu, 1).unwrap();
    // SAFETY: there is one pattern.
    let mut group = unsafe { allfuse_connect(&devices, &pattern, 1) }.unwrap();
    assert!(!tunes || allfuse_tune(&mut group, pattern, HIDDEN as u32, 1, true));
    let stream = &devices.streams[0];
    let ones = stream.upload(&[bf16::ONE; 8 * HIDDEN]).unwrap();
    let [total, normed, gate] = [(); 3].map(|()| stream.zeros::<bf16>(4 * HIDDEN).unwrap());
    let [values, scales] = [0, UNWRITTEN].map(|byte| stream.upload(&[byte; 16 * HIDDEN]).unwrap());
    let (scale, indices) = (stream.upload(&[0.5_f32]).unwrap(), stream.zeros::<i32>(8).unwrap());
    let twos = stream.upload(&[bf16::from_f32(2.0); HIDDEN]).unwrap();
    let [f32_total, threes] = [0.0_f32, 3.0].map(|value| stream.upload(&[value; HIDDEN]).unwrap());
    let call = HarnessCall {
        pattern,
        pdl: Pdl::Early,
        rank: 0,
        hidden: HIDDEN as u32,
        tokens: 1,
        stream: stream.raw().as_ptr().expose_provenance(),
        input: ones.address(),
        sum: total.address(),
        residual_in: ones.address(),
        residual_out: total.address(),
        weight: ones.address(),
        normed: normed.address(),
        values: values.address(),
        scales: scales.address(),
        given_scale: scale.address(),
        expert_rows: ones.address(),
        expert_weights: ones.address(),
        expert_indices: indices.address(),
        valid_rows: indices.address(),
        gate: gate.address(),
        second_row: twos.address(),
        f32_weight: threes.address(),
        f32_residual_in: threes.address(),
        f32_residual_out: f32_total.address(),
        amax_bound: scale.address(),
        streams_in: ones.address(),
        streams_out: total.address(),
        post: threes.address(),
        comb: threes.address(),
        pre: threes.address(),
    };
    // SAFETY: the buffers have the call's shape, and reading them waits for it.
    assert!(unsafe { allfuse_launch(&group, &call) });
    Outputs {
        // A call writes only one of the two residuals, and the other stays zero.
        residual: total.read().unwrap()[0].to_f32() + f32_total.read().unwrap()[0],
        normed: normed.read().unwrap()[0].to_f32(),
        value: values.read().unwrap()[0],
        scales: scales.read().unwrap().into_iter().take_while(|&byte| byte != UNWRITTEN).collect(),
    }
}

#[test]
fn each_pattern_makes_its_own_call() {
    for (pattern, expected) in [
        (Pattern::Plain, (1.0, 0)),
        (Pattern::Fused, (2.0, 0)),
        (Pattern::MoeFinalize, (10.0, 0)),
        // In E4M3: 2, 448 and 256. In E2M1: a pair of 6.
        (Pattern::Fp8Static, (2.0, 0x40)),
        (Pattern::Fp8Token, (2.0, 0x7E)),
        (Pattern::Fp8Group, (2.0, 0x7E)),
        (Pattern::Fp8GroupPacked, (2.0, 0x78)),
        (Pattern::Nvfp4, (2.0, 0x77)),
    ] {
        let Outputs { residual, value, .. } = run(pattern, true);
        assert_eq!((residual, value), expected, "{pattern:?}");
    }
}

/// Runs a form, after checking that the harness's enumeration gives it the same number.
fn run_form(form: Pattern) -> Outputs {
    let lines = include_str!("../../harness/side.h").lines().filter(|line| !line.contains("//"));
    let words = lines.flat_map(|line| line.split([' ', ','])).filter(|word| !word.is_empty());
    let name = words.skip_while(|&word| word != "Fused").nth(form as usize);
    assert_eq!(name, Some(&*format!("{form:?}")));
    run(form, false)
}

#[test]
fn each_form_before_the_quantiser_makes_its_own_call() {
    let fused = allfuse::Pattern::fused();
    for (form, stages, expected) in [
        (Pattern::ValidRows, fused.moe_finalize_with_valid_rows(), (2.0, 1.0)),
        (Pattern::SharedGate, fused.moe_finalize().shared_gate(), (9.5, 1.0)),
        (Pattern::F32Weights, fused.f32_weights(), (2.0, 3.0)),
        (Pattern::F32Residual, fused.f32_residual(), (4.0, 1.0)),
        (Pattern::PreNorm, fused.pre_norm(), (3.0, 1.0)),
        (Pattern::Multiplier, fused.multiplier(), (1.21875, 1.0)),
        (Pattern::LayerNorm, fused.layer_norm(), (2.0, 2.0)),
        (Pattern::RoundBeforeWeight, fused.round_before_weight(), (2.0, 1.0)),
        (Pattern::Bias, fused.bias(), (4.0, 1.0)),
        (Pattern::HyperConnections, fused.hyper_connections(), (15.0, 1.0)),
        (Pattern::Strides, fused.strides(), (2.0, 1.0)),
    ] {
        let Outputs { residual, normed, .. } = run_form(form);
        assert_eq!((example(form).pattern(), (residual, normed)), (stages, expected), "{form:?}");
    }
}

#[test]
fn each_quantised_form_writes_its_own_values_and_layout() {
    for (form, expected) in [
        (Pattern::Fp8GroupColumns, (0x7E, 16)),
        (Pattern::Fp8GroupPowerOfTwo, (0x78, 4)),
        (Pattern::Nvfp4Swizzled, (0x77, 128 * 8)),
        (Pattern::Nvfp4Swizzled8x4, (0x77, 8 * 8)),
        (Pattern::Mxfp8, (0x78, 4)),
        (Pattern::Mxfp8Swizzled, (0x78, 128 * 4)),
        (Pattern::Mxfp4, (0x66, 4)),
        (Pattern::Mxfp4Swizzled, (0x66, 128 * 4)),
        (Pattern::Int8Token, (127, 4)),
    ] {
        let Outputs { value, scales, .. } = run_form(form);
        assert_eq!((value, scales.len()), expected, "{form:?}");
    }
    assert_eq!(run_form(Pattern::Fp8TokenBounded).scales, (0.5_f32 / 448.0).to_le_bytes());
}

#[test]
fn each_other_collective_makes_its_own_call() {
    for (pattern, expected) in [
        (Pattern::AllGather, 1.0),
        (Pattern::ReduceScatter, 1.0),
        (Pattern::Broadcast, 1.0),
        (Pattern::ShardedNorm, 2.0),
        (Pattern::Argmax, 1.0),
    ] {
        assert_eq!(example(pattern).collective().to_string(), pattern.to_string());
        assert_eq!(run_form(pattern).residual, expected, "{pattern}");
    }
}

#[test]
fn a_reset_revives_all_ranks_after_an_abort() {
    let devices = Devices::new(Backend::Cpu, 2).unwrap();
    // SAFETY: there is one pattern.
    let mut group = unsafe { allfuse_connect(&devices, &Pattern::Plain, 1) }.unwrap();
    for _ in 0..2 {
        assert!(control::allfuse_abort(&group) && group.ranks[0].status().is_err());
        assert!(!control::allfuse_abort(&group), "no call would be waiting");
        assert!(control::allfuse_reset(&mut group));
        assert!(group.ranks.iter().all(|rank| rank.status().is_ok()));
    }
}
