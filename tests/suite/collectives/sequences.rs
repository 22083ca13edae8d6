//! Calls of any kind, size and option after one another, with all-reduces among them.

use std::time::Duration;

use allfuse::{DType, Op};
use allfuse_reference::Format;
use fastrand::Rng;
use itertools::{Itertools, iproduct};

use super::{Case, Kind, Sketch, WORLDS, config, full_config};
use crate::rig::{Group, Machine, Mode, Rank, Staged};

everywhere!(
    any_sequence_of_collectives_is_right,
    a_graph_of_every_kind_can_be_replayed,
    every_kind_is_right_beside_a_second_stream_and_communicator,
    #[ignore = "cannot fail: the CPU back end never overlaps the kernels of a stream"]
    no_kind_touches_a_tensor_before_the_previous_kernel_ends,
);
elsewhere!(any_sequence_of_collectives_is_right);

fn any_sketch(machine: &Machine, group: &Group, kind: Kind, rng: &mut Rng) -> Sketch {
    let (most_rows, widest) = machine.size((12, 600), (300, 9000));
    let mut size = |most: usize| {
        let bound = most >> rng.u32(..=most.ilog2() / 2);
        rng.usize(..=bound)
    };
    let sketch = Sketch::new(kind, size(most_rows), size(widest));
    let sketch = Sketch {
        format: rng.choice(Format::ALL).unwrap(),
        op: *rng.choice(Op::ALL).unwrap(),
        root: rng.usize(..group.size()),
        in_place: rng.bool(),
        skewed: rng.bool(),
        seed: rng.u64(..),
        ..sketch
    };
    let plan = rng.bool().then(|| rng.choice(Case::new(group, sketch).plans(group)).unwrap());
    Sketch { plan, ..sketch }
}

fn any_sequence_of_collectives_is_right(machine: &Machine) {
    for ranks in WORLDS {
        let (group, mut rng) =
            (machine.connect(ranks, full_config()), Rng::with_seed(ranks as u64));
        let strategies = group.strategies();
        for mode in Mode::ALL.repeat(machine.size(1, 4)) {
            let mut kinds = Kind::all().collect_vec();
            rng.shuffle(&mut kinds);
            let mut step = |(index, kind)| {
                let case = Case::new(&group, any_sketch(machine, &group, kind, &mut rng));
                let job = group.job(Format::Bf16, rng.usize(..5), 8 * rng.usize(1..70), index);
                let job = job.using(strategies[index / 2 % strategies.len()]);
                (case, (index % 2 == 0).then(|| Staged::new(&group, &job)))
            };
            let steps = kinds.into_iter().enumerate().map(&mut step).collect_vec();
            group.perform(mode, steps.len(), |rank, step| {
                let (case, all_reduce) = &steps[step];
                case.launch(rank)?;
                all_reduce.iter().try_for_each(|staged| staged.launch(rank))
            });
            for (case, all_reduce) in &steps {
                case.verify();
                all_reduce.iter().for_each(|staged| _ = staged.verify());
            }
        }
    }
}

/// The graph has an odd number of calls, so that each replay starts in the other buffer.
fn a_graph_of_every_kind_can_be_replayed(machine: &Machine) {
    let group = machine.connect(3, config(DType::Bf16));
    let stage = |kind| Case::new(&group, Sketch { in_place: true, ..Sketch::new(kind, 4, 77) });
    let mut cases = Kind::all().chain([Kind::Broadcast]).map(stage).collect_vec();
    let graphs = group.capture(|rank| cases.iter().try_for_each(|case| case.launch(rank)));
    for _ in 0..3 {
        cases.iter_mut().for_each(Case::reload);
        group.replay(&graphs);
        group.finish();
        cases.iter().for_each(Case::verify);
    }
}

fn every_kind_is_right_beside_a_second_stream_and_communicator(machine: &Machine) {
    let (devices, config) =
        (machine.devices(2), machine.configure(config(DType::Bf16).issue_order()));
    let groups = [(); 2].map(|()| Group::connect(&devices, &config));
    let cases = [0, 1].map(|which| {
        let sketch = |kind| Sketch::new(kind, machine.size(3, 90) + which, machine.size(77, 4100));
        Kind::all().map(|kind| Case::new(&groups[which], sketch(kind))).collect_vec()
    });
    let call = |which: usize, rank: &Rank, step: usize| cases[which][step].call(rank.index);
    Group::perform_crosswise(&groups, cases[0].len(), call);
    cases.iter().flatten().for_each(Case::verify);
}

/// An input read too soon is NaN, and an output written too soon is overwritten.
fn no_kind_touches_a_tensor_before_the_previous_kernel_ends(machine: &Machine) {
    let group = machine.connect(2, config(DType::Bf16));
    for (kind, mode) in iproduct!(Kind::all(), Mode::ALL) {
        let [twin, mut case] = [(); 2].map(|()| Case::new(&group, Sketch::new(kind, 4, 77)));
        case.poison();
        group.perform(mode, 1, |rank, _| {
            case.copy_late(&twin, rank, Duration::from_millis(1))?;
            case.launch(rank)
        });
        case.verify();
    }
}
