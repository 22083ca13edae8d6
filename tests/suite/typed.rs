//! The safe layer. Its compile errors are tested in its documentation.

use allfuse::typed::{AllReduce, DeviceSlice, Element};
use allfuse::{
    Buffer, Communicator, CpuOptions, Device, DeviceAddress, Error, Release, Result, Strategy,
    Stream, bf16, f16,
};
use allfuse_reference::{Format, Norm, Outputs, Problem, Tensor};
use itertools::Itertools;

use crate::rig::{Group, Machine, Rank};

everywhere!(every_form_meets_the_contract, foreign_tensors_and_streams_work);
on_both_back_ends!(mistakes_are_named);

const TOKENS: usize = 3;
const HIDDEN: usize = 40;

/// One rank's tensors.
struct Tensors<T> {
    x: Buffer<T>,
    residual: Buffer<T>,
    weight: Buffer<T>,
    total: Buffer<T>,
    normed: Buffer<T>,
}

/// Launches on every rank, then returns their tensors.
fn run<T: Element>(
    group: &Group,
    problem: &Problem,
    launch: impl Fn(&mut Tensors<T>, &Communicator, &Stream) -> Result<()>,
) -> Vec<Tensors<T>> {
    let norm = problem.norm.as_ref().unwrap();
    let stage = |(input, rank): (&Tensor, &Rank)| {
        let upload = |tensor: &Tensor| {
            rank.stream.upload(&bytemuck::pod_collect_to_vec(tensor.bytes())).unwrap()
        };
        let residual = upload(norm.residual.as_ref().unwrap());
        let [x, total, normed] = [input; 3].map(upload);
        Tensors { x, residual, weight: upload(&norm.weight), total, normed }
    };
    let mut all: Vec<_> = problem.inputs.iter().zip_eq(&group.ranks).map(stage).collect();
    for (tensors, rank) in all.iter_mut().zip_eq(&group.ranks) {
        launch(tensors, &rank.communicator, &rank.stream).unwrap();
    }
    all
}

fn read<T: Element>(format: Format, buffer: &Buffer<T>) -> Option<Tensor> {
    Some(Tensor::from_bytes(format, bytemuck::pod_collect_to_vec(&buffer.read().unwrap())))
}

fn every_form_meets_the_contract(machine: &Machine) {
    machine.with_group(2, |group| {
        every_form::<f16>(group, Format::F16);
        every_form::<bf16>(group, Format::Bf16);
        every_form::<f32>(group, Format::F32);
    });
}

fn every_form<T: Element>(group: &Group, format: Format) {
    let problem = Problem::random(format, 2, TOKENS, HIDDEN, 1);
    let with_norm = |change: fn(Norm) -> Norm| {
        Problem { norm: problem.norm.clone().map(change), ..problem.clone() }.solve()
    };
    let read = |buffer: &Buffer<T>| read(format, buffer);

    let sum = problem.clone().plain().solve();
    for t in run::<T>(group, &problem, |t, rank, stream| {
        AllReduce::sum(&t.x, HIDDEN, &mut t.total).pdl(false).launch(rank, stream)?;
        AllReduce::sum_in_place(&mut t.x, HIDDEN).strategy(Strategy::TwoShot).launch(rank, stream)
    }) {
        sum.check(&Outputs { total: read(&t.total), normed: None }).unwrap();
        sum.check(&Outputs { total: read(&t.x), normed: None }).unwrap();
    }

    let gemma = with_norm(|norm| Norm { eps: 0.25, weight_bias: 1.0, ..norm });
    for t in run::<T>(group, &problem, |t, rank, stream| {
        let call = AllReduce::rms_norm(&t.x, &t.weight, &mut t.normed).eps(0.25).weight_bias(1.0);
        call.residual_in(&t.residual).residual_out(&mut t.total).launch(rank, stream)?;
        let call = AllReduce::rms_norm_in_place(&mut t.x, &t.weight).residual(&mut t.residual);
        call.release(Release::Late).launch(rank, stream)
    }) {
        gemma.check(&Outputs { total: read(&t.total), normed: read(&t.normed) }).unwrap();
        problem.solve().check(&Outputs { total: read(&t.residual), normed: read(&t.x) }).unwrap();
    }

    let bare = with_norm(|norm| Norm { residual: None, ..norm });
    for t in run::<T>(group, &problem, |t, rank, stream| {
        AllReduce::rms_norm(&t.x, &t.weight, &mut t.normed).launch(rank, stream)?;
        AllReduce::sum(&t.x, HIDDEN, &mut t.total).tokens(1).launch(rank, stream)
    }) {
        bare.check(&Outputs { total: None, normed: read(&t.normed) }).unwrap();
        let [found, input] = [&t.total, &t.x].map(|buffer| read(buffer).unwrap());
        let row = input.bytes().len() / TOKENS;
        assert_eq!(found.bytes()[..row], sum.total.bytes()[..row]);
        assert_eq!(found.bytes()[row..], input.bytes()[row..], "spare rows were written");
    }
}

fn mistakes_are_named(machine: &Machine) {
    machine.with_group(2, |group| {
        let (rank, stream) = (group.communicator(), &group.ranks[0].stream);
        let zeros = |stream: &Stream, len| stream.upload(&vec![0.0_f32; len]).unwrap();
        let [mut x, weight, mut short, mut long, empty] =
            [16, 8, 12, 24, 0].map(|len| zeros(stream, len));
        let mut elsewhere = zeros(&rank.device().stream().unwrap(), 16);
        let foreign = Device::cpu(CpuOptions::new()).stream().unwrap();

        let refusals = [
            AllReduce::sum_in_place(&mut short, 8).launch(rank, stream),
            AllReduce::sum(&x, 8, &mut long).launch(rank, stream),
            AllReduce::sum(&long, 8, &mut x).tokens(3).launch(rank, stream),
            AllReduce::rms_norm(&x, &weight, &mut short).launch(rank, stream),
            AllReduce::rms_norm_in_place(&mut x, &weight).residual(&mut short).launch(rank, stream),
            AllReduce::rms_norm_in_place(&mut x, &empty).launch(rank, stream),
            AllReduce::sum_in_place(&mut x, 8).tokens(usize::MAX).launch(rank, stream),
            AllReduce::sum(&x, 8, &mut elsewhere).launch(rank, stream),
            AllReduce::sum_in_place(&mut zeros(&foreign, 8), 8).launch(rank, &foreign),
        ];
        let causes = [
            "`input` has 12 elements, not 16",
            "`sum` has 24 elements, not 16",
            "`sum` has 16 elements, not 24",
            "`normed` has 12 elements, not 16",
            "`residual_in` has 12 elements, not 16",
            "the hidden size must be 1 to",
            "a call takes at most",
            "`sum` belongs to another stream",
            "the stream was not made by the communicator's device",
        ];
        for (refusal, cause) in refusals.into_iter().zip_eq(causes) {
            let message = refusal.unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
            group.skip_beside(0);
        }
        group.run(&group.job(Format::F32, 1, 8, 0));
    });
}

/// Two rows of a buffer, as a stack's own tensor type would view them.
struct Rows<'a>(&'a Buffer<f32>, u64);

// SAFETY: the buffers in this test hold the rows, and `Buffer` orders their uses.
unsafe impl DeviceSlice<f32> for Rows<'_> {
    fn address(&self) -> DeviceAddress {
        self.0.address() + self.1 * (HIDDEN * size_of::<f32>()) as u64
    }

    fn element_count(&self) -> usize {
        2 * HIDDEN
    }

    fn belongs_to(&self, stream: &Stream) -> bool {
        self.0.stream() == stream
    }
}

fn foreign_tensors_and_streams_work(machine: &Machine) {
    machine.with_group(2, |group| {
        let problem = Problem::random(Format::F32, 2, TOKENS, HIDDEN, 2);
        let sum: Vec<_> = problem.clone().plain().solve().total.values().collect();
        for t in run::<f32>(group, &problem, |t, rank, stream| {
            // SAFETY: the group's stream outlives this closure.
            let stream = &unsafe { rank.device().borrow_stream(stream.raw()) }?;
            let shifted =
                AllReduce::sum(&Rows(&t.x, 0), HIDDEN, &mut Rows(&t.x, 1)).launch(rank, stream);
            assert!(matches!(shifted, Err(Error::Overlap { first: "input", second: "sum", .. })));
            AllReduce::sum_in_place(&mut Rows(&t.x, 1), HIDDEN).launch(rank, stream)
        }) {
            assert_eq!(t.x.read().unwrap()[HIDDEN..], sum[HIDDEN..]);
        }
    });
}
