//! A thread for each rank, with its device and its collectives.

use allfuse_candle::Comm;
use allfuse_candle::allfuse::{Collective, Config, DType as Element, TransportKind};
use anyhow::{Context, Result};
use candle_core::{DType, Device};

use crate::collectives::{Allfuse, Collectives, Lockstep};
use crate::model::Shard;

/// Who makes the sums and picks the token.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Library {
    /// One fused call for each sum, add and norm, and an argmax over the ranks
    Allfuse,
    /// NCCL's all-reduce, then candle's add and norm, and an all-gather of the logits
    #[cfg(feature = "nccl")]
    Nccl,
}

/// Returns what `work` does on each rank, in their order.
pub fn on_each<T: Send>(
    world_size: usize,
    library: Library,
    config: &Config,
    work: impl Fn(&Shard, &dyn Collectives) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let gpus = gpu_count()?;
    match gpus {
        0 => eprintln!("{world_size} ranks on the CPU back end; `--features cuda` uses GPUs"),
        _ => eprintln!("{world_size} ranks on {} GPU(s)", gpus.min(world_size)),
    }
    let device = |rank| match gpus {
        0 => Ok(Device::Cpu),
        _ => gpu(rank % gpus),
    };
    let devices: Vec<_> = (0..world_size).map(device).collect::<Result<_, _>>()?;
    let locksteps = Lockstep::group(world_size, (1..world_size).contains(&gpus));
    let shard = |rank: usize| Shard { rank, world_size, device: devices[rank].clone() };

    match library {
        Library::Allfuse => {
            let comms = Comm::connect_all(config, &devices)?;
            side_by_side(comms.into_iter().zip(locksteps), |rank, (comm, lockstep)| {
                work(&shard(rank), &Allfuse { comm, lockstep })
            })
        }
        #[cfg(feature = "nccl")]
        Library::Nccl => {
            use crate::nccl::Nccl;
            let id = Nccl::new_id()?;
            side_by_side(locksteps, |rank, lockstep| {
                work(&shard(rank), &Nccl::connect(&devices[rank], rank, world_size, id, lockstep)?)
            })
        }
    }
}

/// Settings for only the model's calls, which connect sooner than `Comm::from_devices`.
pub fn config(dtype: DType, is_through_host: bool) -> Config {
    let element = match dtype {
        DType::F16 => Element::F16,
        DType::BF16 => Element::Bf16,
        _ => Element::F32,
    };
    let config = Config::new(element).collective(Collective::Argmax).copy_engines();
    if is_through_host { config.transport(TransportKind::Host) } else { config }
}

fn side_by_side<R: Send, T: Send>(
    ranks: impl IntoIterator<Item = R>,
    work: impl Fn(usize, R) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let work = &work;
    std::thread::scope(|scope| {
        let spawn = |(index, rank)| scope.spawn(move || work(index, rank));
        let ranks: Vec<_> = ranks.into_iter().enumerate().map(spawn).collect();
        let results = ranks.into_iter().map(|rank| rank.join().expect("a rank panicked"));
        // The first to fail makes the others fail too, so show them all.
        let report = |(rank, result): (usize, Result<_>)| {
            result.inspect_err(|error| eprintln!("rank {rank}: {error:#}")).ok()
        };
        let results: Vec<_> = results.enumerate().map(report).collect();
        results.into_iter().collect::<Option<_>>().context("not every rank finished")
    })
}

/// A device with a stream of its own.
fn gpu(ordinal: usize) -> candle_core::Result<Device> {
    let device = Device::new_cuda_with_stream(ordinal)?;
    // cudarc would record an event for each use of each tensor, which halves the rate of decoding.
    // SAFETY: the events order uses on other streams, and a rank's tensors never leave its own.
    #[cfg(feature = "cuda")]
    unsafe {
        device.as_cuda_device()?.disable_event_tracking();
    }
    Ok(device)
}

#[cfg(feature = "cuda")]
fn gpu_count() -> Result<usize> {
    let count = candle_core::cuda::cudarc::driver::CudaContext::device_count()?;
    anyhow::ensure!(count > 0, "this process sees no GPU");
    Ok(count as usize)
}

#[cfg(not(feature = "cuda"))]
fn gpu_count() -> Result<usize> {
    Ok(0)
}
