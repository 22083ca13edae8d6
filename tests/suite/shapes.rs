//! Token counts and hidden sizes at the edges.

use std::time::Duration;

use allfuse::{Call, Config, DType, RmsNorm, Shape};
use allfuse_reference::Format::{self, Bf16, F16};
use allfuse_reference::{Outputs, Tensor};
use itertools::iproduct;

use crate::rig::{Job, Machine, Mode, STRATEGIES, aside};

everywhere!(
    the_last_pack_of_a_row_counts,
    common_hidden_sizes_work_in_every_pattern,
    the_widest_rows_work,
    calls_without_tokens_need_no_tensors,
    long_inputs_stream_through_the_workspace,
    the_workspace_is_at_most_64_mib,
);
elsewhere!(the_widest_rows_work, calls_without_tokens_need_no_tensors);

/// All of each row's energy is in its last 8 elements, so a dropped partial warp ruins it.
fn the_last_pack_of_a_row_counts(machine: &Machine) {
    machine.with_group(2, |group| {
        for hidden in [8, 64, 1032, 1272, 1440, 2880] {
            for format in Format::ALL {
                let mut job = group.job(format, 2, hidden, 0).with_norm(|n| n.residual = None);
                for input in &mut job.problem.inputs {
                    let tail = |(at, value)| if at % hidden < hidden - 8 { 0.0 } else { value };
                    *input = Tensor::from_values(format, input.values().enumerate().map(tail));
                }
                group.run_all(Mode::Eager, &STRATEGIES.map(|strategy| job.using(strategy)));
            }
        }
    });
}

fn common_hidden_sizes_work_in_every_pattern(machine: &Machine) {
    machine.with_group(machine.size(2, 8), |group| {
        for hidden in [4096, 5120, 7168, 8192, 12_288] {
            for job in group.on_each_strategy(&group.job(Bf16, machine.size(2, 17), hidden, 0)) {
                group.run_all(Mode::Eager, &job.patterns());
            }
        }
    });
}

fn the_widest_rows_work(machine: &Machine) {
    machine.with_group(machine.size(2, 8), |group| {
        for format in Format::ALL {
            let job = |short| group.job(format, machine.size(1, 5), Shape::MAX_HIDDEN - short, 0);
            let widest = [0, format.per_pack()].map(job);
            for job in &widest {
                group.run_all(Mode::Eager, &group.on_each_strategy(job));
            }
            for (job, strategy) in STRATEGIES.cycle_with(&widest) {
                group.run(&job.using(strategy).plain());
            }
        }
    });
}

/// An idle data-parallel rank has no rows, and passes null pointers.
fn calls_without_tokens_need_no_tensors(machine: &Machine) {
    machine.for_each_world(|group| {
        for (mode, strategy) in iproduct!(Mode::ALL, STRATEGIES) {
            let job = |tokens, seed| group.job(Bf16, tokens, 64, seed).using(strategy);
            group.run_all(mode, &[job(4, 0), job(0, 1), job(0, 2).plain(), job(4, 3)]);
        }
        let idle = Call::fused(Shape::new(0, 64, DType::Bf16), 0, RmsNorm::new(0, 0));
        group.perform(Mode::Eager, 1, |rank, _| rank.launch(&idle));
        group.run(&group.job(Bf16, 4, 64, 4));
    });
}

/// What a rank receives in one shot is more than its whole workspace.
fn long_inputs_stream_through_the_workspace(machine: &Machine) {
    let (world_size, hidden) = machine.size((2, 1024), (8, 4096));
    let group = machine.connect(world_size, Config::new(DType::F16).max_hidden(hidden));
    let tokens = group.communicator().workspace_bytes() / (world_size * hidden * F16.bytes()) + 3;
    let straggler = Some((1, Duration::from_millis(1)));
    let long = Job { straggler, ..group.job(F16, tokens, hidden, 0) };
    let short = group.job(F16, 128, 64, 1);
    for long in group.on_each_strategy(&long) {
        let (plain, short) =
            (aside(tokens * hidden, || long.clone().plain()), short.using(long.strategy));
        group.run_all(Mode::Eager, &[long, short.clone(), plain, short]);
    }
}

fn the_workspace_is_at_most_64_mib(machine: &Machine) {
    machine.for_each_world(|group| {
        let communicator = group.communicator();
        assert!(communicator.workspace_bytes() <= 64 << 20);
        assert!(communicator.supports(Shape::new(1 << 24, 8192, DType::Bf16)));
    });
}

/// These tensors are too large for the emulator, so the test runs only on a GPU.
mod rows_beyond_4_gib_are_reached {
    use super::*;

    #[gpu_test::gpu_test]
    fn gpu() {
        let (hidden, skipped) = (8192, 1_usize << 32);
        Machine::gpu().with_group(1, |group| {
            let job = group.job(F16, 3, hidden, 0).with_norm(|norm| norm.residual = None);
            let (rank, last_rows) = (&group.ranks[0], job.problem.inputs[0].bytes());
            let upload = |bytes: &[u8]| rank.stream.upload(bytes).unwrap();
            let weight = upload(job.problem.norm.as_ref().unwrap().weight.bytes());
            let (window, bytes) = (upload(last_rows), last_rows.len());
            let tensor = rank.stream.zeros::<u8>(skipped + bytes).unwrap();

            let (start, tail) = (tensor.address(), tensor.address() + skipped as u64);
            let shape = Shape::new(tensor.len() / (hidden * F16.bytes()), hidden, DType::F16);
            group.perform(Mode::Eager, 1, |rank, _| {
                rank.copy_late(window.address(), tail, bytes, Duration::ZERO)?;
                rank.launch(&Call::fused(shape, start, RmsNorm::new(weight.address(), start)))?;
                rank.copy_late(tail, window.address(), bytes, Duration::ZERO)
            });
            let normed = Some(Tensor::from_bytes(F16, window.read().unwrap()));
            job.problem.solve().check(&Outputs { total: None, normed }).unwrap();
        });
    }
}
