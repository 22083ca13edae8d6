//! The values that a careless protocol or comparison would change.

use allfuse::{DType, Op};
use allfuse_reference::Format;
use itertools::iproduct;

use super::{Kind, Sketch, Values, config, full_config, run, run_all};
use crate::rig::{Machine, Mode};

everywhere!(
    every_operation_is_exact_on_special_values,
    the_sentinel_is_moved_unchanged,
    argmax_takes_the_first_nan_or_the_lowest_of_the_largest,
    a_split_norms_row_depends_on_no_batch_or_plan,
);
elsewhere!(every_operation_is_exact_on_special_values, the_sentinel_is_moved_unchanged);

const INFINITY: f32 = f32::INFINITY;
const ZEROS: Values = Values::Among(&[0.0, -0.0, -0.0]);
/// These include a subnormal number of each type, and numbers whose sum overflows but whose mean need not.
const EXTREMES: Values = Values::Among(&[
    0.0,
    -0.0,
    1.0,
    -1.0,
    1e-7,
    -1e-39,
    6e4,
    3e38,
    INFINITY,
    -INFINITY,
    f32::NAN,
    -f32::NAN,
]);

/// The sentinel, the word that it travels as in a Lamport slot, and numbers with either lowest bit.
const NEAR_SENTINEL: Values = Values::Among(&[
    f32::from_bits(u32::MAX),
    f32::from_bits(u32::MAX - 1),
    1.0,
    1.0 + f32::EPSILON,
]);

fn every_operation_is_exact_on_special_values(machine: &Machine) {
    let group = machine.connect(3, full_config());
    for (format, &op) in iproduct!(Format::ALL, Op::ALL) {
        let all = iproduct!(Kind::REDUCTIONS, [Values::Normal, ZEROS, EXTREMES, Values::Ones]);
        let sketch = |(kind, values)| Sketch { format, op, values, ..Sketch::new(kind, 4, 61) };
        run_all(&group, Mode::Eager, all.map(sketch));
    }
}

fn the_sentinel_is_moved_unchanged(machine: &Machine) {
    let group = machine.connect(3, config(DType::Bf16));
    let sketch = |(kind, skewed, values)| Sketch { skewed, values, ..Sketch::new(kind, 3, 176) };
    let all = iproduct!(Kind::MOVES, [false, true], [Values::Ones, EXTREMES]);
    run_all(&group, Mode::Eager, all.map(sketch));

    // The calls repeat often enough for every buffer to be used again.
    for kind in Kind::MOVES {
        let sketch =
            Sketch { format: Format::F32, values: NEAR_SENTINEL, ..Sketch::new(kind, 3, 176) };
        for plan in run(&group, sketch).plans(&group) {
            run_all(
                &group,
                Mode::Eager,
                (0..4).map(|seed| Sketch { seed, plan: Some(plan), ..sketch }),
            );
        }
    }
}

fn argmax_takes_the_first_nan_or_the_lowest_of_the_largest(machine: &Machine) {
    let group = machine.connect(3, full_config());
    let lowest = [Values::Among(&[-INFINITY]), Values::Among(&[-2.0, -1.0, -INFINITY])];
    let values = [ZEROS, EXTREMES, Values::Ones].into_iter().chain(lowest);
    // Short rows are won by any rank, and in long ones every thread has a tie.
    for (format, (rows, width)) in iproduct!(Format::ALL, [(6, 2), (1, 2500)]) {
        let sketch = |values| Sketch { format, values, ..Sketch::new(Kind::Argmax, rows, width) };
        run_all(&group, Mode::Eager, values.clone().map(sketch));
    }
}

/// The test uses f32, whose last bits show any change in the order of a sum.
fn a_split_norms_row_depends_on_no_batch_or_plan(machine: &Machine) {
    let group = machine.connect(3, config(DType::F32));
    let (rows, width) = machine.size((3, 1036), (200, 7172));
    let normed = |sketch| {
        let case = run(&group, sketch);
        [0, 1, 2].map(|rank| case.read(rank).remove(0).1)
    };
    for kind in [Kind::SplitNorm, Kind::GatedSplitNorm] {
        let batch = Sketch { format: Format::F32, ..Sketch::new(kind, rows, width) };
        let all = normed(batch);
        let in_plans = run(&group, batch).plans(&group).into_iter();
        let in_plans = in_plans.map(|plan| Sketch { plan: Some(plan), ..batch });
        for sketch in in_plans.chain([1, 2].map(|rows| Sketch { rows, ..batch })) {
            let found = normed(sketch);
            assert!((0..3).all(|rank| all[rank].starts_with(&found[rank])), "{sketch:?}");
        }
    }
}
