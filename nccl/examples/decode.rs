//! Checks and times decode all-reduces through cudarc's `nccl` feature, on whichever `libnccl.so`
//! the dynamic linker finds. Nothing here knows of allfuse.
//!
//! `decode [RANKS [TOKENS...]]`, by default `2 1 4 16`. The ranks take the GPUs in turn.

use std::sync::{Arc, Barrier};

use anyhow::{Context, Result, anyhow, ensure};
use cudarc::driver::sys::{CUevent_flags, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DeviceRepr, ValidAsZeroBits};
use cudarc::nccl::result::NcclError;
use cudarc::nccl::{Comm, Id, NcclType, ReduceOp, sys};

const DECODE_TOKENS: [usize; 3] = [1, 4, 16];
const HIDDEN: [usize; 3] = [4096, 7168, 8192];
const CALLS: usize = 200;
const REPEATS: usize = 7;

#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
struct Bf16(u16);

// SAFETY: a `Bf16` is two plain bytes.
unsafe impl DeviceRepr for Bf16 {}
// SAFETY: zero bits are the number +0.
unsafe impl ValidAsZeroBits for Bf16 {}

impl NcclType for Bf16 {
    fn as_nccl_type() -> sys::ncclDataType_t {
        sys::ncclDataType_t::ncclBfloat16
    }
}

/// Converts a whole number, exactly up to 256, so that every order of adding gives one result.
fn bf16(whole: usize) -> Bf16 {
    Bf16(((whole as f32).to_bits() >> 16) as u16)
}

fn main() -> Result<()> {
    let numbers = std::env::args().skip(1).map(|text| text.parse().context(text));
    let numbers: Vec<usize> = numbers.collect::<Result<_>>()?;
    let (&ranks, tokens) = numbers.split_first().unwrap_or((&2, &[]));
    let tokens = if tokens.is_empty() { &DECODE_TOKENS } else { tokens };
    ensure!((1..=64).contains(&ranks), "the number of ranks must be 1 to 64");
    ensure!(tokens.iter().all(|count| (1..=1 << 16).contains(count)), "tokens must be 1 to 65536");
    let shapes = &Vec::from_iter(tokens.iter().flat_map(|&rows| HIDDEN.map(|width| (rows, width))));

    let (id, barrier) = (Id::new().map_err(nccl_error)?, &Barrier::new(ranks));
    let times: Vec<_> = std::thread::scope(|scope| {
        let run = move |rank| {
            run(id, rank, ranks, shapes, barrier).unwrap_or_else(|error| {
                // Exit, or the other ranks would wait at the barrier for ever.
                eprintln!("rank {rank}: {error:#}");
                std::process::exit(1)
            })
        };
        let threads = Vec::from_iter((0..ranks).map(|rank| scope.spawn(move || run(rank))));
        threads.into_iter().map(|thread| thread.join().expect("a rank has panicked")).collect()
    });
    println!("ranks,tokens,hidden,eager_us,graph_us");
    for (index, (tokens, hidden)) in shapes.iter().enumerate() {
        let slowest = |mode: usize| times.iter().map(|rank| rank[index][mode]).fold(0.0, f32::max);
        println!("{ranks},{tokens},{hidden},{:.2},{:.2}", slowest(0), slowest(1));
    }
    Ok(())
}

/// One rank's microseconds a call for each shape: eager, and in a graph.
fn run(
    id: Id,
    rank: usize,
    ranks: usize,
    shapes: &[(usize, usize)],
    barrier: &Barrier,
) -> Result<Vec<[f32; 2]>> {
    let gpus = CudaContext::device_count()?.max(1) as usize;
    let context = CudaContext::new(rank % gpus)?;
    // SAFETY: each slice is used on one stream only.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;
    let comm = Comm::from_rank(Arc::clone(&stream), rank, ranks, id).map_err(nccl_error)?;
    let rank = Rank { stream, comm, barrier };
    shapes.iter().map(|(tokens, hidden)| rank.measure(tokens * hidden)).collect()
}

struct Rank<'a> {
    stream: Arc<CudaStream>,
    comm: Comm,
    barrier: &'a Barrier,
}

impl Rank<'_> {
    fn measure(&self, count: usize) -> Result<[f32; 2]> {
        let Self { stream, comm, .. } = self;
        let value = |rank: usize, index: usize| (index * 7 + rank * (index / 5)) % 5;
        let sum = |index| bf16((0..comm.world_size()).map(|rank| value(rank, index)).sum());
        let mine = Vec::from_iter((0..count).map(|index| bf16(value(comm.rank(), index))));
        let (input, mut output) = (stream.clone_htod(&mine)?, stream.alloc_zeros(count)?);
        let calls = |output: &mut CudaSlice<Bf16>| {
            let call = |_| comm.all_reduce(&input, output, &ReduceOp::Sum).map(drop);
            (0..CALLS).try_for_each(call).map_err(nccl_error)
        };
        let check = |output: &mut CudaSlice<Bf16>, mode| {
            let sums = stream.clone_dtoh(output)?;
            ensure!(sums.into_iter().eq((0..count).map(sum)), "a wrong sum of {count}, {mode}");
            Ok(stream.memset_zeros(output)?)
        };

        let eager = self.time(|| calls(&mut output))?;
        check(&mut output, "eager")?;

        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        calls(&mut output)?;
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = stream.end_capture(flags)?.context("the capture is empty")?;
        graph.upload()?;
        let replayed = self.time(|| Ok(graph.launch()?))?;
        check(&mut output, "in a graph")?;
        self.wait_for_all_ranks()?;
        Ok([eager, replayed])
    }

    /// The median microseconds of one of the `CALLS` that `calls` makes.
    fn time(&self, mut calls: impl FnMut() -> Result<()>) -> Result<f32> {
        let record = || self.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
        let mut times = [0.0; REPEATS];
        self.wait_for_all_ranks()?;
        for time in &mut times {
            // An untimed batch brings the ranks into step.
            calls()?;
            let start = record()?;
            calls()?;
            let end = record()?;
            self.wait_for_all_ranks()?;
            *time = start.elapsed_ms(&end)? * 1e3 / CALLS as f32;
        }
        times.sort_by(f32::total_cmp);
        Ok(times[REPEATS / 2])
    }

    /// On a shared GPU, one rank's copy or allocation could wait for a call that waits for that rank.
    fn wait_for_all_ranks(&self) -> Result<()> {
        self.stream.synchronize()?;
        self.barrier.wait();
        Ok(())
    }
}

fn nccl_error(error: NcclError) -> anyhow::Error {
    anyhow!("NCCL failed: {:?}", error.0)
}
