//! Kernels and threads that stage benchmarks and tests of a collective.
//!
//! Public only for this project's program, benches and tests. Any release may change it.

mod copies;
mod flush;
mod gate;

use std::time::Duration;

use allfuse_kernels::abi::stages::Stages;
use allfuse_kernels::abi::{Constants, PACK_BYTES, WARP_SIZE};
use allfuse_kernels::harness::ProducerArgs;

pub use self::copies::{MOST_COPIED_CALLS, can_time, replay_ungated};
pub use self::flush::Flush;
pub use self::gate::Gate;
use crate::communicator::entries;
use crate::plan::Link;
pub use crate::platform::cpu::Defect;
use crate::platform::{Entry, Kernel, LaunchShape};
pub use crate::threads::{each_on_a_thread, together};
use crate::{Arch, Config, Device, DeviceAddress, Error, RawStream, Result, TransportKind};

/// A job for each kernel that connecting would compile. The jobs do not disturb work on the GPU.
pub fn compile_jobs<'a>(
    config: &Config,
    device: &'a Device,
    world_size: usize,
) -> Vec<impl FnOnce() -> Result<()> + Send + use<'a>> {
    let generation = device.0.generation();
    let arch = config.arch.into_iter().fold(Arch::of(generation), Arch::min);
    let is_host = config.policy.transport == Some(TransportKind::Host);
    let link = if is_host { Link::HostMemory } else { Link::OneGpu };
    let entries = entries(config, arch.code_on(generation), link, world_size as u32);
    entries.into_iter().map(|entry| move || device.0.compile(&[entry])).collect()
}

/// A stand-in for the kernel before a collective. It uses programmatic dependent launch, releases
/// the next kernel at once, and only then writes its output.
pub struct Producer {
    kernel: Box<dyn Kernel>,
    sm_count: u32,
}

impl Producer {
    const BLOCK_THREADS: u32 = 256;

    /// A producer for the streams of one device.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { kernel: load(device, "producer")?, sm_count: device.0.sm_count() })
    }

    /// Queues a kernel that waits for `delay` and then copies. With no bytes it only waits.
    ///
    /// # Safety
    /// `stream` must be a live stream of the device, and both ranges its memory, until the kernel
    /// has run.
    pub unsafe fn copy(
        &self,
        from: DeviceAddress,
        to: DeviceAddress,
        bytes: usize,
        delay: Duration,
        stream: RawStream,
    ) -> Result<()> {
        for (tensor, address) in [("from", from), ("to", to), ("the end", to + bytes as u64)] {
            if !address.is_multiple_of(PACK_BYTES.into()) {
                return Err(Error::Misaligned { tensor, address, alignment: PACK_BYTES.into() });
            }
        }
        let packs = bytes as u64 / u64::from(PACK_BYTES);
        let block_threads = if packs == 0 { WARP_SIZE } else { Self::BLOCK_THREADS };
        let clusters = packs.div_ceil(block_threads.into()).clamp(1, self.sm_count.into()) as u32;
        let delay_ns = delay.as_nanos().try_into().unwrap_or(u64::MAX);
        let grid_threads = clusters * block_threads;
        let args = ProducerArgs { from, to, packs, delay_ns, block_threads, grid_threads };
        let shape = LaunchShape { clusters, cluster_size: 1, block_threads, pdl: true };
        // SAFETY: the caller's promise.
        unsafe { self.kernel.launch(shape, &args, stream) }
    }
}

fn load(device: &Device, kernel: &str) -> Result<Box<dyn Kernel>> {
    let constants = Constants::new(device.0.generation(), 1, Stages::NONE);
    Ok(device.0.load(&[Entry { name: format!("harness__{kernel}"), constants }])?.remove(0))
}
