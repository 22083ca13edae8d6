//! Ends a few layers on every rank, eagerly and from a CUDA graph, and checks the results.

use allfuse_cudarc::Comm;
use allfuse_cudarc::allfuse::bf16;
use allfuse_cudarc::allfuse::bootstrap::Threads;
use anyhow::{Context, Result, ensure};
use clap::Parser;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph};
use cudarc::nccl::{self, Id};
use example_cudarc::connect;
use example_cudarc::layer::{Tensors, end_layer};
use example_cudarc::stack::{Peers, Stack, add, all_gather, nccl_error, rms_norm};

const TOKENS: usize = 4;
const STEPS: usize = 3;

/// Runs allfuse beside cudarc and NCCL, and checks the results.
#[derive(Parser)]
struct Args {
    /// The number of ranks. With fewer GPUs they share them, and the host stands in for NCCL
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=8))]
    ranks: u8,
}

fn main() -> Result<()> {
    let ranks = usize::from(Args::parse().ranks);
    let gpus = CudaContext::device_count()? as usize;
    ensure!(gpus > 0, "this process sees no GPU");
    let nccl = (gpus >= ranks).then(Id::new).transpose().map_err(nccl_error)?;
    match nccl {
        Some(_) => println!("{ranks} ranks, each on its own GPU"),
        None => println!("{ranks} ranks share {gpus} GPU(s), which NCCL refuses: it is NOT used"),
    }

    let id = allfuse_cudarc::Id::new()?;
    let run_rank = |rank: usize, peers: Threads| {
        let context = CudaContext::new(rank % gpus)?;
        // SAFETY: a rank has one stream. cudarc's events would get in the way of a capture.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream()?;
        let peers = match nccl {
            Some(id) => {
                let comm = nccl::Comm::from_rank(stream.clone(), rank, ranks, id);
                Peers::Nccl(comm.map_err(nccl_error)?)
            }
            None => Peers::Host(peers.into()),
        };
        let stack = Stack { rank, ranks, stream, peers };
        let allfuse = match &stack.peers {
            Peers::Nccl(nccl) => connect::through_nccl(nccl),
            Peers::Host(_) => connect::one_rank(&stack, id),
        };
        let allfuse = allfuse.context("allfuse did not connect")?;
        // A row of 4100 is not a whole number of 16-byte packs, so it takes the fallback.
        [4096, 4100].into_iter().try_for_each(|hidden| check(&stack, &allfuse, hidden))
    };
    let failures = std::thread::scope(|scope| {
        let spawn = |(rank, peers)| scope.spawn(move || run_rank(rank, peers).context(rank));
        let threads: Vec<_> = Threads::group(ranks).into_iter().enumerate().map(spawn).collect();
        let errors = threads.into_iter().filter_map(|rank| rank.join().expect("a panic").err());
        errors.inspect(|error| eprintln!("rank {error:#}")).count()
    });
    ensure!(failures == 0, "{failures} rank(s) failed");
    Ok(())
}

/// Runs one step eagerly and the others from a graph, with the residual growing in place.
fn check(stack: &Stack, allfuse: &Comm, hidden: usize) -> Result<()> {
    let (mut residual, weight) = (random(TOKENS * hidden, 0), random(hidden, 1));
    let partial = |step, rank| random(TOKENS * hidden, 2 + step * stack.ranks + rank);
    let mut tensors = Tensors::new(stack, &residual, &weight)?;
    let fused = allfuse.supports(tensors.shape());
    // The unfused path goes through the host here, so it cannot be captured.
    let graph = fused.then(|| capture(stack, allfuse, &mut tensors)).transpose()?;

    for step in 0..STEPS {
        tensors.set_partial(&partial(step, stack.rank))?;
        in_lockstep(stack, || match &graph {
            Some(graph) if step > 0 => Ok(graph.launch()?),
            _ => end_layer(stack, Some(allfuse), &mut tensors),
        })?;
        let (found_residual, found_normed) = tensors.outputs()?;

        (0..stack.ranks).for_each(|rank| add(&mut residual, &partial(step, rank)));
        ensure!(found_residual == residual, "the residual is wrong after step {step}");
        let close = |(a, b): (bf16, bf16)| (a - b).to_f32().abs() <= b.to_f32().abs() / 64.0;
        let normed = found_normed.into_iter().zip(rms_norm(&residual, &weight)).all(close);
        ensure!(normed, "the norm is wrong after step {step}");
    }

    let path = match (fused, &stack.peers) {
        (true, _) => "allfuse, eagerly and from a graph",
        (false, Peers::Nccl(_)) => "the fallback, on NCCL",
        (false, Peers::Host(_)) => "the fallback, with the host in NCCL's place",
    };
    println!("rank {}: {} is right through {path}", stack.rank, tensors.shape());
    Ok(())
}

fn capture(stack: &Stack, allfuse: &Comm, tensors: &mut Tensors) -> Result<CudaGraph> {
    stack.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
    let recorded = end_layer(stack, Some(allfuse), tensors);
    let graph = stack.stream.end_capture(CUgraphInstantiate_flags(0));
    recorded?;
    let graph = graph?.context("nothing was captured")?;
    graph.upload()?;
    Ok(graph)
}

/// On a shared GPU, one rank's blocking copy or allocation could hold up the launch that another's
/// call is waiting for. Ranks on their own GPUs need no such care.
fn in_lockstep(stack: &Stack, launch: impl FnOnce() -> Result<()>) -> Result<()> {
    let Peers::Host(threads) = &stack.peers else { return launch() };
    all_gather(threads, &[0])?;
    launch()?;
    all_gather(threads, &[0]).map(drop)
}

/// Eighths up to 1, whose sums here are exact in bf16 in any order.
fn random(len: usize, seed: usize) -> Vec<bf16> {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    (0..len).map(|_| bf16::from_f32(f32::from(rng.i8(-8..=8)) / 8.0)).collect()
}
