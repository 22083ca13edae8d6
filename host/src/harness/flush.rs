//! A stand-in for the GEMMs between two calls.

use allfuse_kernels::abi::{PACK_BYTES, WARP_SIZE};
use allfuse_kernels::harness::{FLUSH_LOADS, FlushArgs};

use super::load;
use crate::platform::sharing::Identity;
use crate::platform::{Kernel, LaunchShape};
use crate::{Device, DeviceAddress, RawStream, Result};

/// Pushes everything else out of the L2 cache, by reading as a layer's GEMMs read their weights.
pub struct Flush {
    kernel: Box<dyn Kernel>,
    bytes: usize,
    sm_count: u32,
}

impl Flush {
    /// The most bytes that one rank reads.
    pub(crate) const MOST_BYTES: usize = 256 << 20;
    const MOST_BLOCK_THREADS: u32 = 512;

    /// A flush for `device`, given `all` the ranks' devices. Ranks on one GPU each read a share.
    pub fn new(device: &Device, all: &[Device]) -> Result<Self> {
        let identify = |device: &Device| device.0.sharing().identity();
        let all = all.iter().map(identify).collect::<Result<Vec<_>>>()?;
        Self::among(device, &identify(device)?, &all)
    }

    pub(crate) fn among(device: &Device, own: &Identity, all: &[Identity]) -> Result<Self> {
        let sharers = all.iter().filter(|other| other.shares_gpu_with(own)).count().max(1);
        // The cache does not evict strictly by age, so read more than it holds.
        let share = device.0.l2_bytes()? * 3 / 2 / sharers;
        let bytes = share.next_multiple_of(PACK_BYTES as usize).min(Self::MOST_BYTES);
        Ok(Self { kernel: load(device, "flush")?, bytes, sm_count: device.0.sm_count() })
    }

    /// The number of bytes that a flush reads.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Queues the flush. Like a GEMM, it neither starts early nor releases the next kernel early.
    ///
    /// # Safety
    /// `stream` must be a live stream of the device, and [`bytes`](Self::bytes) of its memory must
    /// lie at `from`, aligned to 16, until the kernel has run.
    pub unsafe fn launch(&self, from: DeviceAddress, stream: RawStream) -> Result<()> {
        let packs = self.bytes as u32 / PACK_BYTES;
        let threads = packs.div_ceil(FLUSH_LOADS as u32).max(1);
        let block_threads = threads.next_multiple_of(WARP_SIZE).min(Self::MOST_BLOCK_THREADS);
        let clusters = threads.div_ceil(block_threads).min(self.sm_count);
        let grid_threads = clusters * block_threads;
        let args = FlushArgs { from, packs, zero: 0, block_threads, grid_threads };
        let shape = LaunchShape { clusters, cluster_size: 1, block_threads, pdl: false };
        // SAFETY: the caller's promise.
        unsafe { self.kernel.launch(shape, &args, stream) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::CpuOptions;

    #[test]
    fn the_ranks_on_a_gpu_together_read_more_than_its_cache_holds() {
        let device = Device::cpu(CpuOptions::new());
        let ranks = [1, 1, 1, 2].map(|gpu| Identity::of_this_process(Some([gpu; 16])).unwrap());
        let bytes = |rank: usize| Flush::among(&device, &ranks[rank], &ranks).unwrap().bytes();
        assert_eq!((device.0.l2_bytes().unwrap(), bytes(0), bytes(3)), (4096, 2048, 6144));
    }

    #[test]
    fn a_flush_writes_nothing() {
        let device = Device::cpu(CpuOptions::new());
        let (flush, stream) = (Flush::new(&device, &[]).unwrap(), device.stream().unwrap());
        let bytes = Vec::from_iter((0..flush.bytes()).map(|index| index as u8));
        let buffer = stream.upload(&bytes).unwrap();
        // SAFETY: the buffer is that long, and reading it waits for the stream.
        unsafe { flush.launch(buffer.address(), stream.raw()) }.unwrap();
        assert_eq!(buffer.read().unwrap(), bytes);
    }
}
