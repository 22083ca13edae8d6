//! What a call costs the thread that makes it.

use std::hint::black_box;
use std::time::{Duration, Instant};

use allfuse::{
    Backend, Call, Collective, Communicator, DType, Device, Op, RmsNorm, Shape, Stream,
    TuneOptions, bf16,
};
use criterion::{BenchmarkId, Criterion};

use crate::{HIDDEN, RANKS, config, in_batches};

/// Few enough launches for the driver's queue never to fill.
const BATCH: u64 = 100;

fn fused(tokens: usize, hidden: usize, [input, residual, weight]: [u64; 3]) -> Call {
    let norm = RmsNorm::new(weight, input).residual_in(residual).residual_out(residual);
    Call::fused(Shape::new(tokens, hidden, DType::Bf16), input, norm)
}

/// The planner is the same on either back end.
pub fn planning(criterion: &mut Criterion) {
    const TUNED_HIDDEN: usize = 64;
    let devices = Device::for_ranks(Backend::Cpu, RANKS).unwrap();
    let mut ranks = Communicator::connect_all(&config(), &devices).unwrap();
    Communicator::tune_all(&mut ranks, &TuneOptions::new(TUNED_HIDDEN, 2)).unwrap();

    let mut group = criterion.benchmark_group("host/plan");
    for (name, tokens, hidden) in
        [("model", 1, HIDDEN), ("model", 2048, HIDDEN), ("tuned", 1, TUNED_HIDDEN)]
    {
        // Nothing is launched, so any addresses do.
        let call = fused(tokens, hidden, [1 << 40, 2 << 40, 3 << 40]);
        group.bench_function(BenchmarkId::new(name, tokens), |bencher| {
            bencher.iter(|| ranks[0].plan(black_box(&call)).unwrap());
        });
    }
}

/// Sixteen short sums, captured so that the emulator runs nothing meanwhile.
pub fn grouping(criterion: &mut Criterion) {
    let devices = Device::for_ranks(Backend::Cpu, 1).unwrap();
    let config = config().collective(Collective::FlatAllReduce).groups();
    let communicator = Communicator::connect_all(&config, &devices).unwrap().remove(0);
    let stream = devices[0].stream().unwrap();
    let sum = |at: u64| Call::flat_all_reduce(64, DType::Bf16, Op::Sum, at << 20, at << 20);
    let calls = Vec::from_iter((1..=16).map(sum));

    let mut group = criterion.benchmark_group("host/group");
    for (name, size) in [("as one", calls.len()), ("apart", 1)] {
        // SAFETY: the graph is never launched.
        let launch =
            |calls| unsafe { communicator.launch_group(black_box(calls), stream.raw()) }.unwrap();
        let batch = || time_captured(&stream, &|| calls.chunks(size).for_each(launch));
        group.bench_function(name, |b| b.iter_custom(|count| in_batches(count, BATCH, batch)));
    }
}

/// A lone rank takes the same steps as one of many, and its kernels wait for nobody.
pub fn launching(criterion: &mut Criterion, backend: Backend) {
    let devices = Device::for_ranks(backend, 1).unwrap();
    let communicator = Communicator::connect_all(&config(), &devices).unwrap().remove(0);
    let stream = devices[0].stream().unwrap();
    let tensors = [(); 3].map(|()| stream.zeros::<bf16>(HIDDEN).unwrap());
    let call = fused(1, HIDDEN, tensors.each_ref().map(|tensor| tensor.address()));
    // SAFETY: the tensors have the call's shape, and dropping them waits for the stream.
    let launch = || unsafe { communicator.launch(black_box(&call), stream.raw()) }.unwrap();

    let mut group = criterion.benchmark_group("host/launch");
    let mut bench = |name, batch: &dyn Fn() -> Duration| {
        group.bench_function(name, |b| b.iter_custom(|count| in_batches(count, BATCH, batch)));
    };
    if backend == Backend::Cpu {
        // The launches are captured, so that the emulator runs nothing meanwhile.
        bench("checks and planning, into an emulated graph", &|| time_captured(&stream, &launch));
    }

    #[cfg(feature = "cuda")]
    if backend == Backend::Cuda {
        let bare = crate::bare_launch::BareLaunch::like(communicator.plan(&call).unwrap());
        let eager = |launch: &dyn Fn()| {
            stream.synchronize().unwrap();
            time_batch(launch)
        };
        let (ours, drivers) = (|| eager(&launch), || eager(&|| bare.launch(&stream)));
        bench("allfuse", &ours);
        bench("bare driver", &drivers);
        // The driver's time drifts by more than the difference, so compare adjacent batches.
        let mut extra: Vec<_> =
            (0..201).map(|_| ours().as_secs_f64() - drivers().as_secs_f64()).collect();
        extra.sort_by(f64::total_cmp);
        let nanoseconds = extra[extra.len() / 2] * 1e9 / BATCH as f64;
        println!("host/launch: {nanoseconds:.0} ns beyond the driver's, in alternating batches\n");
        stream.synchronize().and_then(|()| communicator.status()).unwrap();
    }
}

fn time_captured(stream: &Stream, launch: &dyn Fn()) -> Duration {
    let mut time = Duration::ZERO;
    let launches = || {
        time = time_batch(launch);
        Ok(())
    };
    drop(stream.capture(launches).unwrap());
    time
}

fn time_batch(launch: &dyn Fn()) -> Duration {
    let start = Instant::now();
    (0..BATCH).for_each(|_| launch());
    start.elapsed()
}
