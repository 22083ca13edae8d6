//! Groups of calls, whose short ones share a launch.

use allfuse::typed::{self, Movement, Reduction};
use allfuse::{
    Call, CallInfo, Collective, Config, DType, Error, Fault, Op, Result, Shape, Strategy,
};
use allfuse_reference::collectives::share;
use allfuse_reference::numbers::Type;
use fastrand::Rng;
use itertools::Itertools;

use super::sketch::reference_op;
use crate::faults::{fault_of, reset};
use crate::rig::{Machine, Mode, Rank};

everywhere!(a_group_has_the_results_of_its_calls_in_turn);
elsewhere!(a_group_has_the_results_of_its_calls_in_turn);
on_both_back_ends!(
    ranks_that_differ_in_a_group_get_a_mismatch_and_no_wrong_sum,
    a_refused_call_fails_its_whole_group,
    typed_calls_make_a_group,
    scatters_along_columns_share_a_launch,
);

const COLLECTIVES: [Collective; 5] = {
    use Collective::*;
    [FlatAllReduce, Reduce, ReduceScatter, AllGather, Broadcast]
};

fn config(dtype: DType) -> Config {
    let config = Config::new(dtype).plain_only().max_hidden(64).groups();
    COLLECTIVES.into_iter().fold(config, Config::collective)
}

fn launch(rank: &Rank, calls: &[Call]) -> Result<()> {
    // SAFETY: the tests' buffers hold the tensors, and their drop waits for the stream.
    unsafe { rank.communicator.launch_group(calls, rank.stream.raw()) }
}

/// A call on tensors that lie in one buffer for each rank.
#[derive(Debug)]
struct Step {
    collective: Collective,
    op: Op,
    root: usize,
    count: usize,
    /// For each rank, the offsets of its input and of its output.
    offsets: Vec<[usize; 2]>,
}

impl Step {
    fn call(&self, dtype: DType, rank: usize, buffer: u64) -> Call {
        let Self { op, root, count, .. } = *self;
        let bytes = count * dtype.bytes();
        let [from, to] = self.offsets[rank].map(|offset| buffer + offset as u64);
        match self.collective {
            Collective::FlatAllReduce => Call::flat_all_reduce(count, dtype, op, from, to),
            Collective::Reduce => Call::reduce(count, dtype, op, root, from, to),
            Collective::ReduceScatter => {
                Call::reduce_scatter(Shape::new(count, 1, dtype), op, from, to)
            }
            Collective::AllGather => Call::all_gather(bytes, from, to),
            _ => Call::broadcast(bytes, root, from, to),
        }
    }

    fn apply(&self, of: Type, size: usize, images: &mut [Vec<u8>]) {
        let input = |(image, [from, _]): (&Vec<u8>, &[usize; 2])| {
            image[*from..][..self.count * size].to_vec()
        };
        let inputs = images.iter().zip_eq(&self.offsets).map(input).collect_vec();
        let whole = match self.collective {
            Collective::AllGather => inputs.concat(),
            Collective::Broadcast => inputs[self.root].clone(),
            _ => of.reduce(reference_op(self.op), &inputs),
        };
        for (rank, image) in images.iter_mut().enumerate() {
            let own = match self.collective {
                Collective::Reduce if rank != self.root => 0..0,
                Collective::ReduceScatter => share(self.count, inputs.len(), rank),
                _ => 0..whole.len() / size,
            };
            let bytes = &whole[own.start * size..own.end * size];
            image[self.offsets[rank][1]..][..bytes.len()].copy_from_slice(bytes);
        }
    }
}

/// Each rank picks the tensors for itself, so a call may depend on an earlier one on only some ranks.
fn a_group_has_the_results_of_its_calls_in_turn(machine: &Machine) {
    let rng = &mut Rng::with_seed(0);
    for (ranks, float) in [(2, DType::Bf16), (3, DType::F32), (machine.size(1, 8), DType::F16)] {
        let group = machine.connect(ranks, config(float));
        for round in 0..machine.size(4, 8) {
            let dtype = [float, float, float, DType::I64][round % 4];
            let (of, size) = (dtype.to_string().parse::<Type>().unwrap(), dtype.bytes());
            // With few slots most calls depend on another. Only then are some too long to share a launch.
            let (slots, bytes) = [(4, 280_000 / ranks), (40, 4000)][round % 2];
            let longest = machine.size(2400, bytes) / size;
            let slot_bytes = (ranks * longest + 1) * size;
            let mut collective = COLLECTIVES[round % 5];
            let mut step = |_| {
                collective =
                    if rng.u8(..5) == 0 { rng.choice(COLLECTIVES).unwrap() } else { collective };
                let offsets = (0..ranks).map(|_| {
                    let (first, skip) = (rng.usize(..slots), size * rng.usize(..2));
                    [first, (first + rng.usize(1..slots)) % slots]
                        .map(|slot| slot * slot_bytes + skip)
                });
                let offsets = offsets.collect();
                let (op, root) = (
                    rng.choice([Op::Sum, Op::Sum, Op::Mean, Op::Min]).unwrap(),
                    rng.usize(..ranks),
                );
                let count = rng.usize(..=longest) >> rng.u32(..8);
                Step { collective, op, root, count, offsets }
            };
            let steps = (0..19).map(&mut step).collect_vec();
            // Few floats are NaN or so large that their sums overflow.
            let mut byte = |_| if rng.u8(..16) == 0 { 0xFF } else { rng.u8(..) & 0xBF };
            let images = (0..ranks).map(|_| (0..slots * slot_bytes).map(&mut byte).collect_vec());
            let mut images = images.collect_vec();
            let buffers =
                group.ranks.iter().map(|rank| rank.stream.upload(&images[rank.index]).unwrap());
            let buffers = buffers.collect_vec();
            group.perform(Mode::ALL[round / 2 % 2], 2, |rank, _| {
                let call =
                    |step: &Step| step.call(dtype, rank.index, buffers[rank.index].address());
                launch(rank, &steps.iter().map(call).collect_vec())
            });
            steps.iter().chain(&steps).for_each(|step| step.apply(of, size, &mut images));
            for (rank, (buffer, image)) in buffers.iter().zip_eq(images).enumerate() {
                let is_right = of.comparable(&buffer.read().unwrap()) == of.comparable(&image);
                assert!(is_right, "rank {rank} of {ranks}, {dtype}: {steps:?}");
            }
            assert!(group.ranks.iter().all(|rank| rank.communicator.is_idle().unwrap()));
        }
    }
}

/// In-place sums of these lengths, each in a part of the buffer of its own.
fn sums(buffer: u64, counts: &[usize]) -> Vec<Call> {
    let sum = |(index, &count): (usize, _)| {
        let at = buffer + (4 * PART * index) as u64;
        Call::flat_all_reduce(count, DType::F32, Op::Sum, at, at)
    };
    counts.iter().enumerate().map(sum).collect()
}

/// With the smallest blocks, a sum of this many f32 has two.
const PART: usize = 1024;

fn ranks_that_differ_in_a_group_get_a_mismatch_and_no_wrong_sum(machine: &Machine) {
    let mut group = machine.connect(2, config(DType::F32).issue_order());
    let cases: [[&[usize]; 2]; 3] =
        [[&[4, 4, 4], &[4]], [&[4, 4, 4], &[4, 4]], [&[4, 4, 4], &[PART, 4, 4]]];
    for counts in cases {
        let values = Vec::from_iter((0..3 * PART).map(|index| (1 + index / PART) as f32));
        let buffers =
            group.ranks.iter().map(|rank| rank.stream.upload(&values).unwrap()).collect_vec();
        group
            .on_each(|rank| launch(rank, &sums(buffers[rank.index].address(), counts[rank.index])));
        let fault @ Fault::Mismatch { .. } = fault_of(&group, 0) else { panic!("no mismatch") };
        assert!(fault.to_string().contains("of a group of 3"), "{fault}");
        assert!(buffers[0].read().unwrap().iter().step_by(PART).all(|sum| sum.is_nan()));
        drop(buffers);
        reset(&mut group);
    }
}

fn a_refused_call_fails_its_whole_group(machine: &Machine) {
    let group = machine.connect(2, config(DType::F32));
    let buffers = group.ranks.iter().map(|rank| rank.stream.upload(&[1.0_f32; 3 * PART]).unwrap());
    let buffers = buffers.collect_vec();
    let good = |rank: &Rank| sums(buffers[rank.index].address(), &[4, 4, 4]);
    let refuse = |rank: &Rank| {
        let error = launch(rank, &[good(rank), sums(0, &[4])].concat()).unwrap_err();
        assert!(matches!(error, Error::NullAddress { .. }), "{error}");
    };
    group.ranks.iter().for_each(refuse);
    group.perform(Mode::Eager, 1, |rank, _| launch(rank, &good(rank)));
    assert!(buffers[0].read().unwrap().iter().step_by(PART).all(|&sum| sum == 2.0));

    // A call that names its strategy has a launch of its own.
    refuse(&group.ranks[1]);
    let alone =
        |rank: &Rank| good(rank).into_iter().map(|it| it.strategy(Strategy::OneShot)).collect_vec();
    group.on_each(|rank| launch(rank, &alone(rank)[..2]).or(Ok(())));
    let Fault::Mismatch { call: CallInfo { member, .. }, .. } = fault_of(&group, 0) else {
        panic!("no mismatch")
    };
    assert_eq!(member, None);
}

fn typed_calls_make_a_group(machine: &Machine) {
    let group = machine.connect(2, config(DType::F32));
    let upload = |rank: &Rank| {
        [1.0, 2.0, 4.0].map(|it| rank.stream.upload(&[it + rank.index as f32]).unwrap())
    };
    let mut tensors = group.ranks.iter().map(upload).collect_vec();
    for (Rank { communicator, stream, .. }, [a, b, c]) in group.ranks.iter().zip_eq(&mut tensors) {
        let new = || typed::Group::new(communicator, stream);
        let error =
            new().call(Reduction::all_in_place(a)).call(Movement::all_gather(b, c)).launch();
        assert!(matches!(error, Err(Error::Length { tensor: "gathered", .. })), "{error:?}");
        let calls =
            new().call(Reduction::all_in_place(a)).call(Reduction::all_in_place(b).op(Op::Max));
        calls.call(Movement::broadcast_in_place(c, 0)).launch().unwrap();
    }
    group.finish();
    for own in &tensors {
        assert_eq!(own.each_ref().map(|tensor| tensor.read().unwrap()[0]), [3.0, 3.0, 4.0]);
    }
}

fn scatters_along_columns_share_a_launch(machine: &Machine) {
    let group = machine.connect(2, config(DType::F32));
    let stage = |rank: &Rank| rank.stream.upload(&[1, 2, 3, 4, 5, 6, 7, 8, 0, 0, 0, 0, 0, 0, 0, 0]);
    let buffers: Vec<allfuse::Buffer<i32>> = group.ranks.iter().map(stage).try_collect().unwrap();
    group.perform(Mode::Eager, 1, |rank, _| {
        let at = buffers[rank.index].address();
        let call = |(rows, to)| {
            Call::reduce_scatter_columns(
                Shape::new(rows, 8 / rows, DType::I32),
                Op::Sum,
                at,
                at + to,
            )
        };
        launch(rank, &[(2, 32), (4, 48)].map(call))
    });
    assert_eq!(buffers[0].read().unwrap()[8..], [2, 4, 10, 12, 2, 6, 10, 14]);
    assert_eq!(buffers[1].read().unwrap()[8..], [6, 8, 14, 16, 4, 8, 12, 16]);
}
