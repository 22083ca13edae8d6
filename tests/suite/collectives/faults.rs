//! Ranks that disagree or are missing. Numbers are then NaN, and other bytes 0xFF.

use std::time::Duration;

use allfuse::{CallInfo, DType, Fault, Op};
use allfuse_reference::Format::Bf16;
use itertools::Itertools;

use super::{Case, Kind, Sketch, config, run};
use crate::faults::{fault_of, in_place, reset};
use crate::rig::{Group, Machine, Staged};

everywhere!(
    ranks_that_differ_in_collective_operation_or_root_are_told,
    an_all_reduce_is_no_other_collective,
    a_missing_rank_spoils_every_output,
);
elsewhere!(a_missing_rank_spoils_every_output);

fn small(kind: Kind) -> Sketch {
    Sketch::new(kind, 5, 40)
}

fn ranks_that_differ_in_collective_operation_or_root_are_told(machine: &Machine) {
    use Kind::*;
    let mut group = machine.connect(3, config(DType::Bf16));
    let pairs = [
        [small(FlatAllReduce), Sketch { op: Op::Max, ..small(FlatAllReduce) }],
        [small(ReduceScatter), Sketch { op: Op::Mean, ..small(ReduceScatter) }],
        [small(Reduce), Sketch { root: 1, ..small(Reduce) }],
        [small(Broadcast), Sketch { root: 2, ..small(Broadcast) }],
        [small(AllGather), Sketch { width: 41, ..small(AllGather) }],
        [small(AllGather), small(Broadcast)],
        [small(Reduce), small(FlatAllReduce)],
        [small(ShardedNorm), small(ReduceScatterNorm)],
        [small(SplitNorm), small(Argmax)],
        [small(SplitNorm), small(GatedSplitNorm)],
        [ReduceScatter, ReduceScatterColumns].map(|kind| Sketch::new(kind, 6, 48)),
    ];
    for (turn, sketches) in pairs.into_iter().enumerate() {
        let cases = sketches.map(|sketch| Case::new(&group, sketch));
        let side = |rank| usize::from(rank == turn % 3);
        let made = |rank, call: &CallInfo| {
            let Sketch { kind, op, root, .. } = sketches[side(rank)];
            let root = matches!(kind, Reduce | Broadcast).then_some(root);
            (call.collective, call.op, call.root) == (kind.collective(), op, root)
        };
        group.on_each(|rank| cases[side(rank.index)].launch(rank));
        for reporter in 0..3 {
            let fault = fault_of(&group, reporter);
            let Fault::Mismatch { rank, call, peer, peer_call, .. } = &fault else {
                panic!("{sketches:?}: {fault}")
            };
            assert!(side(*rank) != side(*peer), "{fault}");
            assert!(made(*rank, call) && made(*peer, peer_call), "{sketches:?}: {fault}");
            assert_ne!(call.to_string(), peer_call.to_string());
        }
        (0..3).for_each(|rank| cases[side(rank)].assert_spoiled(rank));
        reset(&mut group);
        run(&group, sketches[0]);
    }
}

/// The all-reduce's kernels send a shorter header, and each of its paths has a handshake of its own.
fn an_all_reduce_is_no_other_collective(machine: &Machine) {
    let mut group = machine.connect(2, config(DType::Bf16));
    let jobs = group.on_each_path(&in_place(group.job(Bf16, 5, 40, 0)));
    for (job, kind) in jobs.iter().cartesian_product([Kind::ShardedNorm, Kind::AllGather]) {
        let (staged, case) = (Staged::new(&group, job), Case::new(&group, small(kind)));
        staged.launch(&group.ranks[0]).and(case.launch(&group.ranks[1])).unwrap();
        for reporter in 0..2 {
            let fault = fault_of(&group, reporter);
            let Fault::Mismatch { rank, call, peer_call, .. } = &fault else { panic!("{fault}") };
            let mut found = [call.collective, peer_call.collective];
            found.rotate_left(*rank);
            assert_eq!(found, [allfuse::Collective::AllReduce, kind.collective()], "{fault}");
        }
        assert!(staged.read(0).are_all_nan());
        case.assert_spoiled(1);
        reset(&mut group);
    }
}

fn a_missing_rank_spoils_every_output(machine: &Machine) {
    let config = config(DType::Bf16).max_sms(2).max_hidden(2048);
    let config = machine.configure(config).timeout(Duration::from_millis(50));
    let mut group = Group::connect(&machine.devices(3), &config);
    let from_the_missing = Sketch { root: 1, ..small(Kind::Broadcast) };
    // Staging a norm runs an all-reduce, which could miss so short a deadline on a busy machine.
    let patient = machine.connect(3, super::config(DType::Bf16));
    for sketch in Kind::all().map(small).chain([from_the_missing]) {
        // The long call has several rounds in each block.
        let long = Sketch { rows: 24, width: 1500, ..sketch };
        // In a graph, the second call starts after the fault and is not refused.
        let cases = [long, sketch].map(|it| Case::of_parts(&group, it, it.parts(&patient)));
        let graphs = group.capture(|rank| cases.iter().try_for_each(|case| case.launch(rank)));
        for rank in [0, 2] {
            // SAFETY: the cases outlive the wait below.
            unsafe { graphs[rank].launch(&group.ranks[rank].stream) }.unwrap();
        }
        for rank in [0, 2] {
            let fault = fault_of(&group, rank);
            let Fault::Timeout { call, missing, .. } = &fault else { panic!("{fault}") };
            assert!(call.collective == sketch.kind.collective() && missing.contains(&1), "{fault}");
        }
        [0, 2].into_iter().for_each(|rank| cases.iter().for_each(|case| case.assert_spoiled(rank)));
        reset(&mut group);
    }
}
