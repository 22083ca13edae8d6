//! Sizes from nothing to the widest row, in every plan and over many rounds.

use allfuse::{Config, DType, Plan, Shape, TransportKind};
use allfuse_reference::Format::F32;
use itertools::{Itertools, iproduct};

use super::{Case, Kind, Sketch, WORLDS, config, run, run_all};
use crate::rig::{Machine, Mode, path};

everywhere!(
    the_smallest_calls_work_at_any_world_size,
    a_plain_sum_may_have_any_length,
    a_sum_may_end_within_a_pack_in_any_plan,
    a_scatter_through_slots_takes_bands_and_rounds,
    rows_of_any_length_move_between_any_addresses,
    every_plan_is_right,
    max_sms_caps_every_plan_and_blocks_take_many_rounds,
    the_widest_rows_work,
);
elsewhere!(
    a_sum_may_end_within_a_pack_in_any_plan,
    every_plan_is_right,
    max_sms_caps_every_plan_and_blocks_take_many_rounds
);

/// The lengths are two vocabularies' logits and a single number. A norm would refuse such rows.
fn a_plain_sum_may_have_any_length(machine: &Machine) {
    let sums = [50_257, 131_072, 1].map(|width| Sketch::new(Kind::FlatAllReduce, 1, width));
    run_all(&machine.connect(2, config(DType::Bf16)), Mode::Eager, sums);
}

/// The ends lie in a tile's first pack, in a warp's last and after several tiles. The copy engines would
/// read past them.
fn a_sum_may_end_within_a_pack_in_any_plan(machine: &Machine) {
    let group = machine.connect(3, config(DType::Bf16).copy_engines());
    for (count, skewed) in iproduct!([3, 1023, 4097, machine.size(5005, 700_001)], [false, true]) {
        let sketch =
            Sketch { skewed, in_place: skewed, ..Sketch::new(Kind::FlatAllReduce, 1, count) };
        let plans = Case::new(&group, sketch).plans(&group).into_iter();
        let plans = plans.unique_by(|&plan| (path(plan), plan.packs_per_thread())).collect_vec();
        assert!(!plans.iter().any(Plan::uses_copy_engines));
        run_all(
            &group,
            Mode::Eager,
            plans.into_iter().map(|plan| Sketch { plan: Some(plan), ..sketch }),
        );
    }
}

/// As the rows double, a block takes a tile of one share, then of several, and then several rounds.
fn a_scatter_through_slots_takes_bands_and_rounds(machine: &Machine) {
    let group = machine.connect(5, config(DType::Bf16).max_sms(6).max_hidden(2048));
    for kind in [Kind::ReduceScatter, Kind::ReduceScatterColumns, Kind::Reduce, Kind::ShardedNorm] {
        let sketches = [3, 7, 14, 29].into_iter().flat_map(|rows| {
            let sketch = Sketch { root: 3, skewed: rows % 2 == 1, ..Sketch::new(kind, rows, 1040) };
            let plans = Case::new(&group, sketch).plans(&group).into_iter();
            let pushed = plans.filter(|&plan| path(plan).starts_with("pushed scatter"));
            pushed
                .unique_by(Plan::packs_per_thread)
                .map(move |plan| Sketch { plan: Some(plan), ..sketch })
        });
        let sketches = sketches.collect_vec();
        assert!(
            sketches.len() >= 4 || group.communicator().transport().kind == TransportKind::Host,
            "{kind:?}"
        );
        run_all(&group, Mode::Graph, sketches);
    }
}

/// A warp holds 512 or 2048 bytes, so these rows end within its packs and on both sides of their end.
fn rows_of_any_length_move_between_any_addresses(machine: &Machine) {
    let group = machine.connect(2, config(DType::Bf16));
    let widths = [3, 497, 511, 512, 513, 1000, 2033, 2047, 2048, 2049, 4111];
    for width in widths {
        let sketch = Sketch::new(Kind::AllGatherColumns, 3, width);
        let plans = Case::new(&group, sketch).plans(&group).into_iter();
        let plans = plans.unique_by(Plan::packs_per_thread);
        run_all(&group, Mode::Eager, plans.map(|plan| Sketch { plan: Some(plan), ..sketch }));
    }
}

/// No rows, fewer rows than ranks, and a count that leaves the last shares short or empty.
fn the_smallest_calls_work_at_any_world_size(machine: &Machine) {
    for ranks in WORLDS {
        let group = machine.connect(ranks, config(DType::Bf16));
        let sizes = [(0, 5), (2, 0), (1, 1), (ranks + 1, 11)];
        for (in_place, mode) in [(false, Mode::Eager), (true, Mode::Graph)] {
            let sketch = |(kind, (rows, width))| Sketch {
                in_place,
                root: rows % ranks,
                ..Sketch::new(kind, rows, width)
            };
            run_all(&group, mode, iproduct!(Kind::all(), sizes).map(sketch));
        }
    }
}

fn every_plan_is_right(machine: &Machine) {
    let group = machine.connect(3, config(DType::Bf16));
    let (rows, width) = machine.size((4, 1035), (70, 7177));
    for kind in Kind::all() {
        let sketch = Sketch { root: 1, ..Sketch::new(kind, rows, width) };
        let mut case = run(&group, sketch);
        for plan in case.plans(&group).into_iter().filter(|&plan| group.is_worth_running(plan)) {
            case.reload();
            group.perform(Mode::Eager, 1, |rank, _| rank.launch(&case.call(rank.index).plan(plan)));
            case.verify();
        }
    }
}

fn max_sms_caps_every_plan_and_blocks_take_many_rounds(machine: &Machine) {
    let limited = |config: Config| config.max_sms(2).max_hidden(2048);
    let group = machine.connect(3, limited(config(DType::Bf16)));
    let job = group.job(allfuse_reference::Format::Bf16, 9, 2048, 0);
    assert!(group.plans(&job).iter().all(|plan| plan.blocks() <= 2));
    group.run_all(Mode::Eager, &group.on_each_path(&job));

    for (kind, in_place) in iproduct!(Kind::all(), [false, true]) {
        // At least four rounds for the smallest blocks. Aligned, so that whole packs are moved.
        let sketch = Sketch::new(kind, machine.size(10, 500), 528);
        let sketch = Sketch { in_place, skewed: in_place, root: 2, ..sketch };
        let plans = Case::new(&group, sketch).plans(&group);
        assert!(plans.iter().all(|plan| plan.blocks() <= 2), "{kind:?}: {plans:?}");
        let tile = |plan: &Plan| plan.threads_per_block() * plan.packs_per_thread();
        let narrowest = plans.into_iter().min_by_key(tile);
        run_all(&group, Mode::Eager, [sketch, Sketch { plan: narrowest, ..sketch }]);
    }
}

/// Only a norm is bound by `MAX_HIDDEN`.
fn the_widest_rows_work(machine: &Machine) {
    let group = machine.connect(2, config(DType::F32));
    let sketch = |kind| {
        let width = if Kind::NORMS.contains(&kind) { Shape::MAX_HIDDEN } else { 151_936 + 1 };
        Sketch { format: F32, ..Sketch::new(kind, machine.size(1, 5), width) }
    };
    run_all(&group, Mode::Eager, Kind::all().map(sketch));
}

/// Only the emulator can provide this many GPUs. Most ranks have no share.
#[test]
fn seventeen_ranks_work() {
    let ranks = 17;
    let group = Machine::cpu(false).connect(ranks, config(DType::Bf16).max_hidden(1024));
    let sketch = |kind| Sketch { root: ranks - 1, ..Sketch::new(kind, 2, 21) };
    run_all(&group, Mode::Eager, Kind::all().map(sketch));
}
