//! Means whose sums are too large for f32.

use allfuse::{Call, DType, Op, bf16};

use super::config;
use crate::rig::{Machine, Mode};

everywhere!(a_finite_mean_comes_out_finite);

/// Each rank's value, and their mean.
type Case = ([f32; 3], f32);

fn a_finite_mean_comes_out_finite(machine: &Machine) {
    let (large, max, infinity) = (2_f32.powi(127), bf16::MAX.to_f32(), f32::INFINITY);
    let cases = [
        ([large, large, large], large),
        ([-max, -max, -max], -max),
        ([large, large, -large / 2.0], large / 2.0),
        ([max, infinity, 1.0], infinity),
        ([1.0, 2.0, 6.0], 3.0),
    ];
    let group = machine.connect(3, config(DType::Bf16));
    // A short tensor and a long one take different kernels.
    for count in [cases.len(), machine.size(2000, 3_000_000)] {
        let tensor = |value: &dyn Fn(&Case) -> f32| {
            Vec::from_iter(cases.iter().cycle().take(count).map(value).map(bf16::from_f32))
        };
        let upload = |rank: &crate::rig::Rank| rank.stream.upload(&tensor(&|it| it.0[rank.index]));
        let tensors = Vec::from_iter(group.ranks.iter().map(|rank| upload(rank).unwrap()));
        group.perform(Mode::Eager, 1, |rank, _| {
            let at = tensors[rank.index].address();
            rank.launch(&Call::flat_all_reduce(count, DType::Bf16, Op::Mean, at, at))
        });
        let expected = tensor(&|it| it.1);
        assert!(tensors.iter().all(|it| it.read().unwrap() == expected), "{count} elements");
    }
}
