//! What the library needs from a machine, implemented for CUDA and for the CPU.

pub(crate) mod cpu;
mod cpu_options;
pub(crate) mod cuda;
mod host_words;
pub(crate) mod memfd;
mod pool;
pub(crate) mod sharing;
mod tenancy;

use std::any::Any;
use std::ffi::c_void;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use allfuse_kernels::abi::{Constants, Generation};
pub use cpu_options::CpuOptions;
pub(crate) use host_words::HostWords;
pub(crate) use pool::{Class, Pool};
pub(crate) use tenancy::{RankId, Tenancy, Tenant};

use crate::{DeviceAddress, Result};

/// The kind of machine that runs the kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// NVIDIA GPUs. Needs the feature `cuda-dynamic` or `cuda`.
    Cuda,
    /// An emulated GPU that runs the same kernel source, for tests. It is slow.
    Cpu,
}

/// A stream's handle, as the driver's `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawStream(pub(crate) usize);

impl RawStream {
    /// Wraps a `CUstream` of any binding. Null and the driver's special handles keep their meaning.
    pub fn new<T>(handle: *mut T) -> Self {
        Self(handle.expose_provenance())
    }

    /// The handle, for another binding.
    pub fn as_ptr(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// One rank's device.
pub(crate) trait Platform: Send + Sync {
    fn backend(&self) -> Backend;
    fn name(&self) -> &str;
    fn sm_count(&self) -> u32;
    /// The SMs of the whole GPU, of which the device may be a part.
    fn gpu_sm_count(&self) -> u32;
    /// The GPU's generation, which decides the instructions that kernels may use.
    fn generation(&self) -> Generation;
    /// Whether the device has SMs that no other rank on the same GPU uses.
    fn has_own_sms(&self) -> bool;
    /// The size of the whole GPU's L2 cache.
    fn l2_bytes(&self) -> Result<usize>;

    /// The means to share memory with other ranks.
    fn sharing(&self) -> Arc<dyn sharing::Sharing>;
    /// Memory for this device alone.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;
    /// New memory for the [`pool`](Self::pool). Running kernels reach host memory at its host address.
    fn allocate_for_pool(&self, class: Class) -> Result<Box<dyn Memory>>;
    fn pool(&self) -> &Pool;
    /// Keeps the context alive, and so the pool's memory. `None` if the context is the caller's, who
    /// may destroy it once the device is gone.
    fn own_context(&self) -> Option<Shared> {
        Some(Arc::new(()))
    }
    /// The ranks that run on this device's SMs.
    fn tenancy(&self) -> &Arc<Tenancy>;

    fn create_queue(&self) -> Result<Arc<dyn Queue>>;
    /// # Safety
    /// `raw` is a stream of this device that outlives the result.
    unsafe fn borrow_queue(&self, raw: RawStream) -> Result<Arc<dyn Queue>>;
    /// A new rank's timeline. Each graph that captures one of its calls holds `needed_by_replays`.
    fn timeline(&self, order: Order, needed_by_replays: Shared) -> Result<Box<dyn Timeline>>;
    fn signal(&self) -> Result<Box<dyn Signal>>;
    /// Waits for the work on all of the device's streams.
    fn synchronize(&self) -> Result<()>;

    /// A checksum of the embedded device code, by which ranks notice that their builds differ.
    fn kernels_checksum(&self) -> u32;
    /// Compiles kernels for a later [`load`](Self::load), without disturbing running ones.
    fn compile(&self, _entries: &[Entry]) -> Result<()> {
        Ok(())
    }
    /// Whether loading these kernels would wait for every kernel that is queued on the device.
    fn waits_to_load(&self, entries: &[Entry]) -> bool;
    /// Loads these kernels in full, so that no launch waits for a lazy load.
    fn load(&self, entries: &[Entry]) -> Result<Vec<Box<dyn Kernel>>>;
}

/// A kernel to load.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Entry {
    /// `<PTX module>__<kernel>`.
    pub name: String,
    pub constants: Constants,
}

/// An allocation, freed on drop.
pub(crate) trait Memory: Send + Sync + Debug {
    fn address(&self) -> DeviceAddress;
}

impl Memory for sharing::Held<DeviceAddress> {
    fn address(&self) -> DeviceAddress {
        self.get()
    }
}

/// A stream. Its reads, writes and fills wait for earlier work, and return when they are done.
pub(crate) trait Queue: Lane + Send + Sync {
    fn raw(&self) -> RawStream;
    fn synchronize(&self) -> Result<()>;
    /// Waits for at most `limit`. Returns whether all work has ended.
    fn synchronize_within(&self, limit: Duration) -> Result<bool>;

    /// # Safety
    /// `to` must point to `bytes.len()` bytes of the device's memory.
    unsafe fn write(&self, to: DeviceAddress, bytes: &[u8]) -> Result<()>;
    /// # Safety
    /// `from` must point to `bytes.len()` bytes of the device's memory.
    unsafe fn read(&self, from: DeviceAddress, bytes: &mut [u8]) -> Result<()>;
    /// # Safety
    /// `to` must point to `words` aligned words of the device's memory.
    unsafe fn fill(&self, to: DeviceAddress, word: u32, words: usize) -> Result<()>;
    /// Queues the store of one word, and does not wait.
    ///
    /// # Safety
    /// `to` must point to an aligned word of the device's memory, until the store has run.
    unsafe fn store_later(&self, to: DeviceAddress, word: u32) -> Result<()>;

    fn begin_capture(&self) -> Result<()>;
    fn end_capture(&self) -> Result<Box<dyn GraphExec>>;
    fn record_event(&self) -> Result<Box<dyn Timestamp>>;
}

/// The work that a stream can queue without an SM.
pub(crate) trait Lane {
    /// # Safety
    /// Both ranges must lie in memory that the device can reach, until the copy has run.
    unsafe fn copy(&self, to: DeviceAddress, from: DeviceAddress, bytes: usize) -> Result<()>;

    /// Queues fewer than 256 accesses, which run in their order.
    ///
    /// # Safety
    /// Each address must be aligned, and lie in pinned host memory until the access has run.
    unsafe fn access(&self, accesses: &[Access]) -> Result<()>;
}

/// A stream's access to a word.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Access {
    /// Holds the stream, with no deadline, until these 64 bits are at least this value.
    Await(DeviceAddress, u32),
    /// Stores 32 bits, after all that the stream has copied and stored.
    Store(DeviceAddress, u32),
}

/// An event by which one stream waits for another. A stream that waits for a captured record joins
/// that capture.
pub(crate) trait Signal: Send {
    /// # Safety
    /// `stream` is a live stream of the device.
    unsafe fn record(&mut self, stream: RawStream) -> Result<()>;
    /// Has `stream` wait for the latest record so far.
    ///
    /// # Safety
    /// As for `record`.
    unsafe fn hold(&self, stream: RawStream) -> Result<()>;
}

/// A value of any type, held only to keep it alive.
pub(crate) type Shared = Arc<dyn Send + Sync>;

/// Who keeps a rank's calls from running at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    /// The user, by one stream or by events.
    OfStreams,
    /// The timeline: calls run in the order in which they were launched or their graphs replayed.
    OfIssue,
}

/// One rank's calls across streams and graphs.
///
/// The library is not told of a replay, so each graph records an event after the rank's last call.
pub(crate) trait Timeline: Send {
    /// Runs `call`, which queues work on `stream`. Its argument is whether the stream is capturing.
    ///
    /// # Safety
    /// `stream` is a live stream of the device.
    unsafe fn add(
        &mut self,
        stream: RawStream,
        call: &mut dyn FnMut(bool) -> Result<()>,
    ) -> Result<()>;

    /// What tells the capture that the stream is part of from any other that has not ended.
    ///
    /// # Safety
    /// As for `add`.
    unsafe fn capture_of(&self, stream: RawStream) -> Result<Option<u64>>;

    /// Whether a graph that holds one of the calls may still be replayed.
    fn has_graphs(&self) -> bool;

    /// Whether every replay so far has ended. With [`Order::OfIssue`] eager calls count too.
    fn is_idle(&mut self) -> Result<bool>;
}

/// An instantiated graph.
pub(crate) trait GraphExec: Send + Debug {
    /// # Safety
    /// The contract of each launch that the graph captured must still hold.
    unsafe fn launch(&self, stream: RawStream) -> Result<()>;
}

/// A recorded event.
pub(crate) trait Timestamp: Any + Send + Debug {
    fn since(&self, earlier: &dyn Timestamp) -> Result<Duration>;
}

/// A loaded kernel.
pub(crate) trait Kernel: Send + Sync {
    /// How many clusters of this shape the device can hold at once.
    fn resident_clusters(&self, cluster_size: u32, block_threads: u32) -> Result<u32>;

    /// # Safety
    /// `args` is this kernel's type of arguments and meets its demands, and `stream` is a live
    /// stream of this device.
    unsafe fn launch(
        &self,
        shape: LaunchShape,
        args: &dyn Arguments,
        stream: RawStream,
    ) -> Result<()>;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LaunchShape {
    pub clusters: u32,
    pub cluster_size: u32,
    pub block_threads: u32,
    /// Whether the kernel may start as soon as the previous one releases it.
    pub pdl: bool,
}

/// A kernel's one parameter.
pub(crate) trait Arguments: Send + Sync {
    fn to_shared(&self) -> Arc<dyn Arguments>;
}

impl<T: Copy + Send + Sync + 'static> Arguments for T {
    fn to_shared(&self) -> Arc<dyn Arguments> {
        Arc::new(*self)
    }
}

/// Downcasts `earlier` to the event type `T`. Fails if it is from the other back end.
fn same_kind<T: Timestamp>(earlier: &dyn Timestamp) -> Result<&T> {
    let reason = "the events are from different back ends";
    (earlier as &dyn Any).downcast_ref().ok_or(crate::Error::StreamMisuse { reason })
}
