//! Reductions of every element type, products and factors.

use allfuse::typed::Reduction;
use allfuse::{Call, Collective, Config, DType, Factor, Fault, Op, Shape};
use allfuse_reference::collectives::share;
use allfuse_reference::numbers::Type;
use fastrand::Rng;
use itertools::{Itertools, iproduct};

use super::sketch::reference_op;
use crate::faults::fault_of;
use crate::rig::{Group, Machine, Mode, Rank};

on_both_back_ends!(
    every_type_and_operation_has_the_references_bits,
    a_factor_multiplies_its_own_ranks_input,
    ranks_that_differ_in_the_type_are_told_both,
    integers_keep_the_sentinel,
    typed_bytes_may_be_fp8,
);
elsewhere!(every_type_and_operation_has_the_references_bits);

const REDUCTIONS: [Collective; 3] =
    [Collective::FlatAllReduce, Collective::Reduce, Collective::ReduceScatter];

fn config() -> Config {
    let config = Config::new(DType::F32).plain_only().max_hidden(64);
    REDUCTIONS.into_iter().fold(config, Config::collective)
}

#[derive(Clone, Copy, Debug)]
struct Case {
    collective: Collective,
    dtype: DType,
    op: Op,
    count: usize,
    /// Whether each rank has a factor: the odd ranks in memory, and the others in the call.
    has_factor: bool,
}

/// Any bits, but many elements have extreme bytes: zeros, NaNs, infinities, subnormals and the largest numbers.
fn draw(bytes: usize, rng: &mut Rng) -> Vec<u8> {
    let special = [0, 0, 0, 0x80, 0xFF, 0xFF, 0x7F, 0x7E, 0x7C, 0xF0, 0xEF, 0x3F, 0x40, 1];
    (0..bytes).map(|_| if rng.bool() { rng.u8(..) } else { rng.choice(special).unwrap() }).collect()
}

/// Runs the case in place, one element off the alignment of a pack, with a plan that `rng` picks.
fn run(group: &Group, case: Case, rng: &mut Rng) {
    let Case { collective, dtype, op, count, has_factor } = case;
    let (of, size, root) =
        (dtype.to_string().parse::<Type>().unwrap(), dtype.bytes(), group.size() - 1);
    // The first element is the factor, and the last guards the end.
    let images = group.ranks.iter().map(|_| draw((count + 2) * size, rng)).collect_vec();
    let tensors = group.ranks.iter().map(|rank| rank.stream.upload(&images[rank.index]).unwrap());
    let tensors = tensors.collect_vec();
    let own = |rank: usize| match collective {
        Collective::Reduce if rank != root => 0..0,
        Collective::ReduceScatter => share(count, group.size(), rank),
        _ => 0..count,
    };
    let call = |rank: usize| {
        let input = tensors[rank].address() + size as u64;
        let output = input + (own(rank).start * size) as u64;
        let call = match collective {
            Collective::Reduce => Call::reduce(count, dtype, op, root, input, output),
            Collective::ReduceScatter => {
                Call::reduce_scatter(Shape::new(count, 1, dtype), op, input, output)
            }
            _ => Call::flat_all_reduce(count, dtype, op, input, output),
        };
        match has_factor {
            true if rank % 2 == 1 => call.factor(Factor::At(tensors[rank].address())),
            true => {
                call.factor(Factor::Bits(u64::from_le_bytes(images[rank][..8].try_into().unwrap())))
            }
            false => call,
        }
    };
    let mut plans = group.communicator().plans(&call(0)).unwrap();
    plans.retain(|&plan| group.is_worth_running(plan));
    let (plan, mode) = (rng.choice(plans).unwrap(), rng.choice(Mode::ALL).unwrap());
    group.perform(mode, 1, |rank, _| rank.launch(&call(rank.index).plan(plan)));

    let addend = |image: &Vec<u8>| match &image[size..][..count * size] {
        input if has_factor => of.scale(input, &image[..size]),
        input => input.to_vec(),
    };
    let result = of.reduce(reference_op(op), &images.iter().map(addend).collect_vec());
    for (rank, mut expected) in images.into_iter().enumerate() {
        let bytes = own(rank).start * size..own(rank).end * size;
        expected[size..][bytes.clone()].copy_from_slice(&result[bytes]);
        let [found, expected] =
            [tensors[rank].read().unwrap(), expected].map(|it| of.comparable(&it));
        let wrong = (0..found.len()).find(|&index| found[index] != expected[index]);
        let wrong = wrong.map(|index| (index, found[index], expected[index]));
        assert_eq!(wrong, None, "{case:?}, {plan}, rank {rank}");
    }
}

fn every_type_and_operation_has_the_references_bits(machine: &Machine) {
    let rng = &mut Rng::with_seed(0);
    let groups = machine.size([3, 6], [2, 5]).map(|ranks| machine.connect(ranks, config()));
    for (&dtype, &op) in iproduct!(DType::REDUCIBLE, Op::ALL) {
        if op == Op::Product || !DType::ALL.contains(&dtype) {
            let (collective, count) =
                (rng.choice(REDUCTIONS).unwrap(), rng.usize(machine.size(40..200, 5000..20_000)));
            let group = &groups[usize::from(rng.u8(..4) == 0)];
            run(group, Case { collective, dtype, op, count, has_factor: false }, rng);
        }
    }
}

fn a_factor_multiplies_its_own_ranks_input(machine: &Machine) {
    let (group, rng) = (machine.connect(2, config()), &mut Rng::with_seed(1));
    for (&dtype, collective) in iproduct!(DType::REDUCIBLE, REDUCTIONS) {
        run(&group, Case { collective, dtype, op: Op::Sum, count: 64, has_factor: true }, rng);
    }
    let (communicator, factor) = (group.communicator(), Factor::Bits(0));
    let rows = |dtype| Call::all_reduce(Shape::new(1, 16, dtype), 16, 16);
    for (call, cause) in [
        (
            Call::flat_all_reduce(4, DType::F32, Op::Max, 16, 16).factor(factor),
            "a factor is for a sum",
        ),
        (rows(DType::F32).factor(factor), "a factor is for a sum"),
        (
            Call::flat_all_reduce(4, DType::U8, Op::Sum, 16, 16).factor(Factor::At(0)),
            "`factor` is null",
        ),
        (rows(DType::I32), "reduce-scatter take i32"),
    ] {
        let error = communicator.check(&call).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

fn ranks_that_differ_in_the_type_are_told_both(machine: &Machine) {
    let group = machine.connect(2, config());
    let tensors = group.ranks.iter().map(|rank| rank.stream.zeros::<u32>(4).unwrap()).collect_vec();
    group.on_each(|rank| {
        let (dtype, at) = ([DType::I32, DType::U32][rank.index], tensors[rank.index].address());
        rank.launch(&Call::flat_all_reduce(4, dtype, Op::Max, at, at))
    });
    let fault @ Fault::Mismatch { .. } = fault_of(&group, 0) else { panic!("no mismatch") };
    assert!(
        ["max of 4 i32", "max of 4 u32"].iter().all(|it| fault.to_string().contains(it)),
        "{fault}"
    );
    assert_eq!(tensors[0].read().unwrap(), [u32::MAX; 4]);
}

fn integers_keep_the_sentinel(machine: &Machine) {
    let group = machine.connect(2, config());
    let upload =
        |rank: &Rank| rank.stream.upload(&[-1, -1, -2, i32::MAX].map(|it| it * rank.index as i32));
    let mut tensors: Vec<_> = group.ranks.iter().map(upload).try_collect().unwrap();
    for (Rank { communicator, stream, .. }, tensor) in group.ranks.iter().zip_eq(&mut tensors) {
        Reduction::all_in_place(tensor).launch(communicator, stream).unwrap();
        Reduction::all_in_place(tensor).factor(3).launch(communicator, stream).unwrap();
        Reduction::all_in_place(tensor).op(Op::Mean).launch(communicator, stream).unwrap();
    }
    group.finish();
    tensors.iter().for_each(|tensor| assert_eq!(tensor.read().unwrap(), [-6, -6, -12, -6]));
}

fn typed_bytes_may_be_fp8(machine: &Machine) {
    let group = machine.connect(2, config());
    // The byte is 1.5 in E4M3, and 1 in E5M2.
    let upload = |rank: &Rank| [(); 2].map(|()| rank.stream.upload(&[0x3C_u8]).unwrap());
    let mut tensors = group.ranks.iter().map(upload).collect_vec();
    for (Rank { communicator, stream, .. }, [a, b]) in group.ranks.iter().zip_eq(&mut tensors) {
        Reduction::all_in_place(a).e4m3().launch(communicator, stream).unwrap();
        Reduction::all_in_place(b).e5m2().launch(communicator, stream).unwrap();
    }
    group.finish();
    assert_eq!(tensors[0].each_ref().map(|tensor| tensor.read().unwrap()[0]), [0x44, 0x40]);
}
