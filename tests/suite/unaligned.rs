//! Flat sums that run on the kernels of the all-reduce of rows, though aligned only to an element.

use allfuse::{Call, Collective, Config, DType, Op, bf16};
use itertools::{Itertools, iproduct};

use crate::rig::{Machine, Mode};

everywhere!(a_plain_sum_takes_any_even_address);
elsewhere!(a_plain_sum_takes_any_even_address);

const GUARD: f32 = -7.0;

/// Rank 0's tensors lie at each offset in turn, and rank 1's are aligned.
fn a_plain_sum_takes_any_even_address(machine: &Machine) {
    let group = machine
        .connect(2, Config::new(DType::Bf16).plain_only().collective(Collective::FlatAllReduce));
    let len = machine.size(3, 700) * 264;
    let sum = |input, output| Call::flat_all_reduce(len, DType::Bf16, Op::Sum, input, output);
    let image = |offset: usize, factor: f32| {
        let value = |at: usize| match at.checked_sub(offset) {
            Some(index) if index < len => factor * (index % 61) as f32,
            _ => GUARD,
        };
        Vec::from_iter((0..len + 8).map(value).map(bf16::from_f32))
    };
    let plans = group.communicator().plans(&sum(0, 0)).unwrap();
    let of_each_path = std::collections::BTreeMap::from_iter(
        plans.into_iter().map(|it| (crate::rig::path(it), it)),
    );
    for (plan, offsets) in iproduct!(of_each_path.into_values(), [[1, 0], [0, 3], [2, 6], [7, 4]]) {
        let offsets = [offsets, [0, 0]];
        let tensors = Vec::from_iter(group.ranks.iter().map(|rank| {
            let [from, to] = offsets[rank.index];
            [image(from, 1.0 + rank.index as f32), image(to, 0.0)]
                .map(|it| rank.stream.upload(&it).unwrap())
        }));
        group.perform(Mode::Eager, 1, |rank, _| {
            let at = |which: usize| {
                tensors[rank.index][which].address() + 2 * offsets[rank.index][which] as u64
            };
            rank.launch(&sum(at(0), at(1)).plan(plan))
        });
        for ([_, sum], [_, to]) in tensors.iter().zip_eq(offsets) {
            assert!(sum.read().unwrap() == image(to, 3.0), "{plan}, {offsets:?}");
        }
    }
}
