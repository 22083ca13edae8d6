//! The numerics contract, on values where a shortcut gives another answer.

use allfuse_reference::Format::{self, Bf16, F16, F32};
use allfuse_reference::{Outputs, Tensor};
use itertools::Itertools;

use crate::rig::{Group, Job, Machine, Mode};

everywhere!(
    ranks_are_summed_in_f32,
    ranks_are_summed_in_ascending_order,
    the_sum_is_rounded_before_the_residual_is_added,
    zeros_keep_their_sign,
    subnormals_are_not_flushed,
    squares_are_taken_in_f32,
    eps_and_weight_bias_are_honoured,
    a_row_that_is_not_finite_spoils_no_other,
    a_row_has_the_same_bits_anywhere_in_any_batch,
);

/// Runs a job on each path, which must agree.
fn run_each(group: &Group, job: &Job) -> Outputs {
    let mut outputs = group.run_all(Mode::Eager, &group.on_each_path(job));
    assert!(outputs.iter().all(|each| each.same_bits(&outputs[0])), "{job:?}: the paths differ");
    outputs.remove(0)
}

/// Every element of the job's sum or residual must have the bits of `value`.
fn assert_total(machine: &Machine, job: &Job, value: f32) {
    let outputs = machine.with_group(job.problem.inputs.len(), |group| run_each(group, job));
    let total = outputs.total.unwrap();
    assert_eq!(total, Tensor::from_values(total.format(), vec![value; total.len()]), "{job:?}");
}

/// A fused job of three rows in which every element is the same.
fn with_residual(format: Format, inputs: &[f32], residual: f32) -> Job {
    let residual = Tensor::from_values(format, [residual; 3 * 64]);
    let job = Job::of_constants(format, 3, 64, inputs).with_unit_norm();
    job.with_norm(|norm| norm.residual = Some(residual))
}

/// A bf16 accumulator would stay at 256.
fn ranks_are_summed_in_f32(machine: &Machine) {
    let inputs = [256.0, 1.0, 1.0, 1.0, 1.0, 0.0, 0.0, 0.0];
    assert_total(machine, &Job::of_constants(Bf16, 3, 64, &inputs), 260.0);
    assert_total(machine, &with_residual(Bf16, &inputs, 0.0), 260.0);
}

/// Starting from another rank would give 0 or 2.
fn ranks_are_summed_in_ascending_order(machine: &Machine) {
    let inputs = [16_777_216.0, 1.0, -16_777_216.0, 1.0];
    for format in [Bf16, F32] {
        assert_total(machine, &Job::of_constants(format, 5, 1024, &inputs), 1.0);
        assert_total(machine, &with_residual(format, &inputs, 0.0), 1.0);
    }
}

/// Rounding once would give 258 and 2050.
fn the_sum_is_rounded_before_the_residual_is_added(machine: &Machine) {
    assert_total(machine, &with_residual(Bf16, &[256.0, 1.0], 1.0), 256.0);
    assert_total(machine, &with_residual(F16, &[2048.0, 1.0], 1.0), 2048.0);
}

fn zeros_keep_their_sign(machine: &Machine) {
    for format in Format::ALL {
        for inputs in [&[-0.0][..], &[-0.0; 3]] {
            let plain = Job::of_constants(format, 3, 64, inputs);
            assert_total(machine, &plain, -0.0);
            assert_total(machine, &plain.with_unit_norm(), -0.0);
            assert_total(machine, &with_residual(format, inputs, -0.0), -0.0);
            assert_total(machine, &with_residual(format, inputs, 0.0), 0.0);
        }
        assert_total(machine, &Job::of_constants(format, 3, 64, &[-0.0, 0.0, -0.0]), 0.0);
    }
}

fn subnormals_are_not_flushed(machine: &Machine) {
    for format in Format::ALL {
        let least = Tensor::from_bits(format, [1]).value(0);
        assert_total(machine, &with_residual(format, &[least, least], least), 3.0 * least);
    }
}

/// In f16, the square of 300 is infinite and the row would come out as zeros.
fn squares_are_taken_in_f32(machine: &Machine) {
    let mut job = Job::of_constants(F16, 1, 4096, &[0.0; 2]).with_unit_norm();
    let spike = (0..4096).map(|at| if at == 77 { 300.0 } else { 0.0 });
    job.problem.inputs[1] = Tensor::from_values(F16, spike);
    let normed = machine.with_group(2, |group| run_each(group, &job)).normed.unwrap();
    assert_eq!(normed.value(77), 64.0);
}

fn eps_and_weight_bias_are_honoured(machine: &Machine) {
    machine.with_group(2, |group| {
        for format in Format::ALL {
            // Every residual is 3, so the result is 3 / sqrt(9 + eps) * (bias + 1).
            for (eps, bias, value) in [(0.0, 0.0, 1.0), (7.0, 0.0, 0.75), (7.0, 1.0, 1.5)] {
                let job = with_residual(format, &[1.0, 1.0], 1.0)
                    .with_norm(|norm| (norm.eps, norm.weight_bias) = (eps, bias));
                let normed = run_each(group, &job).normed.unwrap();
                assert!(normed.values().all(|found| found == value), "{job:?}: {normed:?}");
            }
        }
    });
}

fn a_row_that_is_not_finite_spoils_no_other(machine: &Machine) {
    let (tokens, hidden) = (40, 264);
    machine.with_group(3, |group| {
        for format in Format::ALL {
            let mut job = group.job(format, tokens, hidden, 0);
            let mut values: Vec<_> = job.problem.inputs[1].values().collect();
            (values[5], values[2 * hidden - 1]) = (f32::NAN, f32::NEG_INFINITY);
            job.problem.inputs[1] = Tensor::from_values(format, values);
            let normed = run_each(group, &job).normed.unwrap();
            assert!(normed.values().take(hidden).all(f32::is_nan));
            assert!(normed.values().skip(2 * hidden).all(f32::is_finite));
        }
    });
}

/// The test uses f32, whose last bits show any change in the order in which the squares are added.
fn a_row_has_the_same_bits_anywhere_in_any_batch(machine: &Machine) {
    let hidden = machine.size(260, 2056);
    let row_bytes = hidden * F32.bytes();
    machine.with_group(2, |group| {
        let seven = group.job(F32, 7, hidden, 0);
        let alone = run_each(group, &seven).normed.unwrap();
        for tokens in [1, 7, 255, 256, 2048] {
            // The seven rows over and over, starting with the fourth.
            let deal = |rows: &Tensor| {
                let rows = rows.bytes().chunks(row_bytes).cycle().skip(3).take(tokens);
                Tensor::from_bytes(F32, rows.collect::<Vec<_>>().concat())
            };
            let mut job = seven.clone().with_norm(|n| n.residual = n.residual.as_ref().map(deal));
            job.problem.inputs = seven.problem.inputs.iter().map(deal).collect();
            for outputs in group.run_all(Mode::Eager, &group.on_each_strategy(&job)) {
                assert_eq!(outputs.normed.unwrap(), deal(&alone), "{tokens} tokens");
            }
        }
    });
}

mod the_emulator_has_the_same_bits {
    use super::*;

    #[gpu_test::gpu_test]
    fn gpu() {
        let (gpu, cpu) = (Machine::gpu(), Machine::cpu(true));
        gpu.for_each_world(|group| {
            let shapes = [(5, 8), (3, 1272), (1, 8192)];
            let jobs = Format::ALL.into_iter().flat_map(|format| {
                shapes.map(|(tokens, hidden)| group.job(format, tokens, hidden, 0))
            });
            let jobs: Vec<_> = jobs.collect();
            let real = group.run_all(Mode::Eager, &jobs);
            let emulated = cpu.with_group(group.size(), |group| group.run_all(Mode::Eager, &jobs));
            for ((job, real), emulated) in jobs.iter().zip_eq(real).zip_eq(emulated) {
                assert_eq!(real, emulated, "{job:?}");
            }
        });
    }
}
