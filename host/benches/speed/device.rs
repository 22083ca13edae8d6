//! The slowest rank's time for a call in a graph, by pattern, strategy and token count.

use std::time::Duration;

use allfuse::harness::Gate;
use allfuse::{
    Backend, Buffer, Call, Communicator, DType, Device, Graph, Pattern, Quantization, Quantized,
    RmsNorm, Shape, Strategy, Stream, bf16,
};
use criterion::{BenchmarkId, Criterion, Throughput};

use crate::{HIDDEN, RANKS, config, in_batches};

/// Token counts, each with the number of calls in its graph.
const LENGTHS: [(usize, u64); 3] = [(1, 120), (64, 120), (MOST_TOKENS, 6)];
const MOST_TOKENS: usize = 2048;

/// The input, the residual in and out, the result, the weight and the scales.
type Addresses = [u64; 6];

type MakeCall = fn(Shape, Addresses) -> Call;

const PATTERNS: [(&str, MakeCall); 3] = [
    ("plain", |shape, [input, _, sum, ..]| Call::all_reduce(shape, input, sum)),
    ("fused", |shape, at @ [.., normed, weight, _]| fused(shape, at, RmsNorm::new(weight, normed))),
    ("fp8-token", |shape, at @ [.., values, weight, scales]| {
        fused(shape, at, RmsNorm::quantized(weight, Quantized::fp8_per_token(values, scales)))
    }),
];

fn fused(shape: Shape, [input, residual, total, ..]: Addresses, norm: RmsNorm) -> Call {
    Call::fused(shape, input, norm.residual_in(residual).residual_out(total))
}

struct Rank {
    communicator: Communicator,
    stream: Stream,
    gate: Gate,
    tensors: [Buffer<bf16>; 6],
}

pub fn calls(criterion: &mut Criterion) {
    let config = config().pattern(DType::Bf16, Pattern::quantized(Quantization::Fp8PerToken));
    let devices = Device::for_ranks(Backend::Cuda, RANKS).unwrap();
    let communicators = Communicator::connect_all(&config, &devices).unwrap();
    let values: Vec<_> =
        (0..MOST_TOKENS * HIDDEN).map(|i| bf16::from_f32((i % 251) as f32 / 64.0 - 2.0)).collect();
    let ranks: Vec<_> = communicators.into_iter().map(|rank| Rank::new(rank, &values)).collect();
    println!("{RANKS} ranks, each on {}; bf16, hidden {HIDDEN}, untuned\n", devices[0]);

    for (name, pattern) in PATTERNS {
        let mut group = criterion.benchmark_group(format!("device/{name}"));
        for (tokens, calls) in LENGTHS {
            let shape = Shape::new(tokens, HIDDEN, DType::Bf16);
            group.throughput(Throughput::Bytes((tokens * HIDDEN * size_of::<bf16>()) as u64));
            for strategy in [Strategy::Auto, Strategy::OneShot, Strategy::TwoShot, Strategy::Pull] {
                let call = |at| pattern(shape, at).strategy(strategy);
                let graphs: Vec<_> = ranks.iter().map(|rank| rank.capture(call, calls)).collect();
                group.bench_function(BenchmarkId::new(strategy.to_string(), tokens), |bencher| {
                    bencher
                        .iter_custom(|count| in_batches(count, calls, || replay(&ranks, &graphs)));
                });
            }
        }
    }
}

impl Rank {
    fn new(communicator: Communicator, values: &[bf16]) -> Self {
        let stream = communicator.device().stream().unwrap();
        let gate = Gate::new(communicator.device()).unwrap();
        let tensors = [(); _].map(|()| stream.upload(values).unwrap());
        Self { communicator, stream, gate, tensors }
    }

    fn capture(&self, call: impl Fn(Addresses) -> Call, calls: u64) -> Graph {
        let call = call(self.tensors.each_ref().map(Buffer::address));
        // SAFETY: each tensor has room for the most tokens, and dropping it waits for the stream.
        let launch = |_| unsafe { self.communicator.launch(&call, self.stream.raw()) };
        self.stream.capture(|| (0..calls).try_for_each(launch)).unwrap()
    }
}

fn replay(ranks: &[Rank], graphs: &[Graph]) -> Duration {
    let each = ranks.iter().zip(graphs).map(|(rank, graph)| (&rank.gate, &rank.stream, graph));
    // SAFETY: the ranks outlive their graphs.
    let time = unsafe { Gate::replay(&Vec::from_iter(each)) }.unwrap();
    ranks.iter().for_each(|rank| rank.communicator.status().unwrap());
    time
}
