//! The safe layer's calls for these collectives.

use allfuse::typed::{AllReduce, Argmax, MoeReduction, Movement, Reduction, SplitNorm};
use allfuse::{Buffer, Communicator, DType, Op, Result, Stream};
use allfuse_reference::collectives::{self as reference, rows_of, share};
use allfuse_reference::{Format, Norm, Problem, Tensor};
use bytemuck::Pod;
use itertools::Itertools;

use super::config;
use crate::rig::{Group, Job, Machine};

everywhere!(
    every_typed_reduction_is_right,
    every_typed_movement_is_right,
    every_typed_norm_is_right
);
on_both_back_ends!(typed_mistakes_are_named);

/// Gives each rank its tensors, launches on all, and returns what the tensors hold then.
fn run<T: Pod, const N: usize>(
    group: &Group,
    tensors: impl Fn(usize) -> [Vec<T>; N],
    launch: impl Fn(&mut [Buffer<T>; N], &Communicator, &Stream) -> Result<()>,
) -> Vec<[Vec<T>; N]> {
    let ranks = group.ranks.iter();
    let staged = ranks.map(|rank| tensors(rank.index).map(|it| rank.stream.upload(&it).unwrap()));
    let mut staged = staged.collect_vec();
    for (tensors, rank) in staged.iter_mut().zip_eq(&group.ranks) {
        launch(tensors, &rank.communicator, &rank.stream).unwrap();
    }
    group.finish();
    staged.iter().map(|tensors| tensors.each_ref().map(|it| it.read().unwrap())).collect()
}

fn every_typed_reduction_is_right(machine: &Machine) {
    let group = machine.connect(2, config(DType::F32));
    let input = |rank: usize| [vec![1.0_f32, 2.0, 9.0], vec![3.0, 6.0, 5.0]][rank].clone();
    let with_output = |lengths: [usize; 2]| move |rank| [input(rank), vec![0.0; lengths[rank]]];
    let outputs = |all: Vec<[Vec<f32>; 2]>| all.into_iter().map(|[_, it]| it).collect_vec();

    let all = run(&group, with_output([3, 3]), |[x, y], rank, stream| {
        Reduction::all(x, y).op(Op::Mean).label(7).launch(rank, stream)
    });
    assert_eq!(outputs(all), [[2.0, 4.0, 7.0]; 2]);
    let rooted = run(&group, with_output([0, 3]), |[x, y], rank, stream| {
        Reduction::to_root(x, 1, y).op(Op::Max).launch(rank, stream)
    });
    assert_eq!(outputs(rooted), [vec![], vec![3.0, 6.0, 9.0]]);
    let scattered = run(&group, with_output([2, 1]), |[x, y], rank, stream| {
        Reduction::scatter(x, 1, y).op(Op::Min).launch(rank, stream)
    });
    assert_eq!(outputs(scattered), [vec![1.0, 2.0], vec![5.0]]);
    let square = |rank| [vec![1.0_f32, 2.0, 3.0, rank as f32], vec![0.0; 2]];
    let columns = run(&group, square, |[x, y], rank, stream| {
        Reduction::scatter_columns(x, 2, y).launch(rank, stream)
    });
    assert_eq!(outputs(columns), [[2.0, 6.0], [4.0, 1.0]]);

    let in_place = |call: fn(&mut Buffer<f32>) -> Reduction<f32>| {
        run(&group, |rank| [input(rank)], |[x], rank, stream| call(x).launch(rank, stream)).concat()
    };
    let first_two = in_place(|x| Reduction::all_in_place(x).tokens(2));
    assert_eq!(first_two, [[4.0, 8.0, 9.0], [4.0, 8.0, 5.0]]);
    assert_eq!(
        in_place(|x| Reduction::to_root_in_place(x, 0)),
        [[4.0, 8.0, 14.0], [3.0, 6.0, 5.0]]
    );
    assert_eq!(
        in_place(|x| Reduction::scatter_in_place(x, 1)),
        [[4.0, 8.0, 9.0], [3.0, 6.0, 14.0]]
    );
    assert_eq!(
        in_place(|x| Reduction::scatter_in_place(x, 3)),
        [[4.0, 8.0, 14.0], [3.0, 6.0, 5.0]]
    );

    // The indices lie in a buffer of their own type, and a rank may have no column.
    for (widths, winner) in [([1, 3], (2, 6.0)), ([3, 0], (2, 9.0)), ([2, 1], (2, 3.0))] {
        let stage = |rank: &crate::rig::Rank| {
            let mut logits = input(rank.index);
            logits.extend_from_within(..widths[rank.index]);
            let stream = &rank.stream;
            (stream.upload(&logits).unwrap(), stream.zeros(2).unwrap(), stream.zeros(2).unwrap())
        };
        let mut staged = group.ranks.iter().map(stage).collect_vec();
        for ((logits, index, value), rank) in staged.iter_mut().zip_eq(&group.ranks) {
            let first = widths[0] * rank.index;
            let call = Argmax::new(logits, first..first + widths[rank.index], index, value);
            call.stride(3).launch(&rank.communicator, &rank.stream).unwrap();
        }
        for (_, index, value) in &staged {
            assert_eq!(index.read().unwrap(), [winner.0; 2]);
            assert_eq!(value.read().unwrap(), [winner.1; 2]);
        }
    }
}

fn every_typed_movement_is_right(machine: &Machine) {
    let group = machine.connect(2, config(DType::Bf16));
    let input = |rank: usize| [vec![-1_i64, 2, 3, 4], vec![5, 6, 7, -1]][rank].clone();
    type Pair = [Buffer<i64>; 2];
    let gives = |call: fn(&mut Pair) -> Movement<i64>, expected: &[i64]| {
        let tensors = |rank| [input(rank), vec![0; expected.len()]];
        for [_, found] in run(&group, tensors, |pair, rank, stream| call(pair).launch(rank, stream))
        {
            assert_eq!(found, expected);
        }
    };
    gives(|[x, y]| Movement::all_gather(x, y), &[-1, 2, 3, 4, 5, 6, 7, -1]);
    gives(|[x, y]| Movement::all_gather_columns(x, 2, y), &[-1, 2, 5, 6, 3, 4, 7, -1]);
    gives(|[x, y]| Movement::all_gather_columns(x, 2, y).tokens(1), &[-1, 2, 5, 6, 0]);
    gives(|[x, y]| Movement::broadcast(x, 1, y), &[5, 6, 7, -1]);

    let in_place = |call: fn(&mut Buffer<i64>) -> Movement<i64>| {
        run(&group, |rank| [input(rank)], |[x], rank, stream| call(x).launch(rank, stream)).concat()
    };
    assert_eq!(in_place(|x| Movement::all_gather_in_place(x)), [[-1, 2, 7, -1]; 2]);
    assert_eq!(in_place(|x| Movement::broadcast_in_place(x, 0)), [[-1, 2, 3, 4]; 2]);
}

fn every_typed_norm_is_right(machine: &Machine) {
    const TOKENS: usize = 3;
    const HIDDEN: usize = 12;
    let group = machine.connect(2, config(DType::F32));
    let problem = Problem::random(Format::F32, 2, TOKENS, HIDDEN, 1);
    let (inputs, norm) = (problem.inputs.clone(), problem.norm.clone().unwrap());
    let fused = group.run(&Job::new(problem));
    let (total, normed) = (fused.total.unwrap(), fused.normed.unwrap());
    let all = |tensor: &Tensor| tensor.values().collect_vec();
    let own = |tensor, rank| all(&rows_of(tensor, HIDDEN, share(TOKENS, 2, rank)));
    let tensors = |rank| {
        let residual = own(norm.residual.as_ref().unwrap(), rank);
        [all(&inputs[rank]), all(&norm.weight), vec![0.0; residual.len()], residual]
    };

    let sharded = run(&group, tensors, |[x, weight, _, residual], rank, stream| {
        AllReduce::rms_norm_in_place(x, weight).residual(residual).sharded().launch(rank, stream)
    });
    let scattered = run(&group, tensors, |[x, weight, y, residual], rank, stream| {
        AllReduce::rms_norm(&*x, weight, y).residual(residual).scattered().launch(rank, stream)
    });
    let in_place = run(&group, tensors, |[x, weight, _, residual], rank, stream| {
        let call = AllReduce::rms_norm_in_place(x, weight).residual_in(residual);
        call.scattered().launch(rank, stream)
    });
    for rank in 0..2 {
        assert_eq!([&sharded[rank][0], &sharded[rank][3]], [&all(&normed), &own(&total, rank)]);
        assert_eq!(scattered[rank][2..], [own(&normed, rank), own(&total, rank)]);
        let mut expected = all(&inputs[rank]);
        let rows = share(TOKENS, 2, rank);
        expected[rows.start * HIDDEN..rows.end * HIDDEN].copy_from_slice(&own(&normed, rank));
        assert_eq!(in_place[rank][0], expected);
    }

    let weights = Tensor::from_bytes(Format::F32, norm.weight.bytes().repeat(2));
    let split = Norm { eps: 0.5, weight_bias: 1.0, ..Norm::new(weights) };
    let expected = reference::SplitNorm::solve(&inputs, &split);
    let tensors = |rank| [all(&inputs[rank]), all(&norm.weight), vec![0.0; TOKENS * HIDDEN]];
    let found = run(&group, tensors, |[x, weight, y], rank, stream| {
        SplitNorm::new(x, weight, y).eps(0.5).weight_bias(1.0).launch(rank, stream)?;
        SplitNorm::in_place(x, weight).eps(0.5).weight_bias(1.0).launch(rank, stream)
    });
    for (rank, [x, _, y]) in found.into_iter().enumerate() {
        assert_eq!(x, y);
        expected.check(rank, &Tensor::from_values(Format::F32, y)).unwrap();
    }

    let alone = |tensor: &Tensor| [tensor.clone(), Tensor::from_values(Format::F32, [])];
    let [inputs, gates] = [&inputs[0], &inputs[1]].map(alone);
    let weights = alone(&norm.weight);
    let tensors = |rank: usize| [&inputs, &gates, &weights].map(|of_ranks| all(&of_ranks[rank]));
    let found = run(&group, tensors, |[x, z, weight], rank, stream| {
        let call = SplitNorm::in_place(x, weight).eps(0.5).gate(z);
        call.widest(HIDDEN).tokens(TOKENS).launch(rank, stream)
    });
    let gated = Norm { eps: 0.5, ..Norm::new(norm.weight.clone()) };
    let expected = reference::SplitNorm::solve_gated(&inputs, &gates, &gated);
    expected.check(0, &Tensor::from_values(Format::F32, found[0][0].clone())).unwrap();
}

fn typed_mistakes_are_named(machine: &Machine) {
    let group = machine.connect(2, config(DType::F32));
    let (rank, stream) = (&group.ranks[1].communicator, &group.ranks[1].stream);
    let [mut x, mut y, mut short, weight, two] =
        [12, 12, 5, 4, 2].map(|len| stream.zeros::<f32>(len).unwrap());
    let mut indices = stream.zeros::<u32>(5).unwrap();
    let mut foreign = rank.device().stream().unwrap().zeros::<f32>(12).unwrap();
    let refused = |result: Result<()>, words: &str| {
        let message = result.expect_err(words).to_string();
        assert!(message.contains(words), "{words:?} not in: {message}");
    };
    for (call, words) in [
        (Reduction::all(&x, &mut short), "`output` has 5 elements, not 12"),
        (Reduction::scatter(&x, 4, &mut y), "`share` has 12 elements, not 4"),
        (Reduction::to_root(&x, 1, &mut foreign), "`output` belongs to another stream"),
    ] {
        refused(call.launch(rank, stream), words);
    }
    for (call, words) in [
        (Reduction::scatter_in_place(&mut x, 5), "`input` has 12 elements, not 15"),
        (Reduction::scatter_in_place(&mut y, 4).tokens(usize::MAX), "smaller than 16 GiB"),
        (Reduction::to_root_in_place(&mut short, 2), "the root is 2"),
    ] {
        refused(call.launch(rank, stream), words);
    }
    for (call, words) in [
        (Movement::all_gather(&x, &mut y), "`gathered` has 12 elements, not 24"),
        (Movement::all_gather_in_place(&mut short), "`gathered` has 5 elements, not 6"),
        (Movement::broadcast_in_place(&mut foreign, 0), "`output` belongs to another stream"),
    ] {
        refused(call.launch(rank, stream), words);
    }
    let call = Movement::broadcast(&short, 1, &mut y);
    refused(call.launch(rank, stream), "`input` has 5 elements, not 12");
    let call = Argmax::new(&x, 0..3, &mut indices, &mut short);
    refused(call.launch(rank, stream), "`input` has 12 elements, not 15");
    let call = Argmax::new(&short, 0..1, &mut indices, &mut y);
    refused(call.launch(rank, stream), "`values` has 12 elements, not 5");
    let call = SplitNorm::new(&x, &weight, &mut short);
    refused(call.launch(rank, stream), "`normed` has 5 elements, not 12");
    let call = AllReduce::rms_norm_in_place(&mut x, &weight).residual(&mut y).sharded();
    refused(call.launch(rank, stream), "`residual_in` has 12 elements, not 4");
    let call = AllReduce::rms_norm(&x, &weight, &mut y).scattered();
    refused(call.launch(rank, stream), "`normed` has 12 elements, not 4");
    let (experts, mut none) = (stream.zeros(8).unwrap(), stream.zeros(0).unwrap());
    let call = AllReduce::rms_norm(MoeReduction::new(&experts, &two, 2), &weight, &mut none);
    refused(call.scattered().launch(rank, stream), "it takes no MoE reduction");
}
