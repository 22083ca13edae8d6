//! Memory that ranks share: what set-up needs from a platform.
//!
//! The operations are those of CUDA's virtual memory management. None of them talks to a peer.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The means to hand memory to another process. Only a GPU's memory has fabric handles.
pub(crate) trait Handles {
    /// A descriptor for memory that was made for [`HandleKind::Descriptor`].
    fn export_descriptor(&self, memory: &Memory) -> Result<OwnedFd>;

    /// The memory that a peer exported.
    fn import_descriptor(&self, descriptor: OwnedFd) -> Result<Memory>;

    /// A name for memory that was made for [`HandleKind::Fabric`]. The name does not keep it alive.
    fn export_fabric(&self, _memory: &Memory) -> Result<FabricHandle> {
        Err(no_fabric())
    }

    /// The memory that a peer exported, and still holds.
    fn import_fabric(&self, _handle: &FabricHandle) -> Result<Memory> {
        Err(no_fabric())
    }
}

fn no_fabric() -> Error {
    Error::Unavailable { reason: "host memory has no fabric handles".into() }
}

/// One rank's means to allocate memory, hand it to peers and map theirs.
pub(crate) trait Sharing: Handles + Send + Sync {
    /// Where this rank runs.
    fn identity(&self) -> Result<Identity>;

    /// What lies between this rank's device and another one of its host.
    fn interconnect(&self, peer: &Identity) -> Result<Interconnect>;

    /// Whether this host's CPU passes data between two GPUs quickly, as NCCL assumes of AMD's.
    fn bridges_two_peers_well(&self) -> bool {
        false
    }

    /// The power of two that sizes and addresses must be multiples of.
    fn granularity(&self) -> Result<usize>;

    /// Memory on this rank's device that can be exported as `kind`.
    fn allocate(&self, bytes: usize, kind: HandleKind) -> Result<Memory>;

    /// Reserves a range of addresses with no memory behind them, and returns its start.
    fn reserve(&self, bytes: usize, granularity: usize) -> Result<Held<u64>>;

    /// Lets this rank read and write `memory` at `address`. The mapping keeps the memory alive.
    ///
    /// # Safety
    /// The range must be unmapped, and within a reservation that outlives the result.
    unsafe fn map(&self, memory: &Memory, address: u64, bytes: usize) -> Result<Held<()>>;

    /// Lets this rank's kernels read and write host memory at its host address. The result may
    /// outlive the rank's context.
    ///
    /// # Safety
    /// The range must be mapped for as long as the result lives.
    unsafe fn pin(&self, address: u64, bytes: usize) -> Result<Held<()>>;

    /// Whether releasing what [`pin`](Self::pin) returns waits for every kernel of the context.
    fn waits_to_unpin(&self) -> bool {
        false
    }

    /// As [`granularity`](Self::granularity), for a multicast object and the memory bound to it.
    fn multicast_granularity(&self, devices: usize, bytes: usize) -> Result<usize>;

    /// A multicast object for exactly `devices` devices. It is exported and imported as memory is.
    fn create_multicast(&self, devices: usize, bytes: usize, kind: HandleKind) -> Result<Memory>;

    /// Adds this rank's device to the object, for good.
    fn join_multicast(&self, object: &Memory) -> Result<()>;

    /// Makes `memory` receive the object's stores. Blocks, with no limit, until all have joined.
    /// Any thread may release the result, even after this rank's context is gone.
    ///
    /// # Safety
    /// `object` must outlive the result.
    unsafe fn bind(&self, object: &Memory, memory: &Memory, bytes: usize) -> Result<Held<()>>;

    /// Maps the object at `address`. Blocks, with no limit, until all have joined.
    ///
    /// `members` is where this rank has mapped the memory that the ranks have bound.
    ///
    /// # Safety
    /// As for [`map`](Self::map), with `members.stride` bytes. `members` must outlive the result.
    unsafe fn map_multicast(
        &self,
        object: &Memory,
        address: u64,
        members: Window,
    ) -> Result<Held<()>>;
}

/// How a rank hands its memory to its peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[non_exhaustive]
pub enum HandleKind {
    /// Directly, between threads of one process.
    #[strum(to_string = "in-process handles")]
    InProcess,
    /// As fabric handles, between the hosts of an NVLink domain. Needs an IMEX channel.
    #[strum(to_string = "fabric handles")]
    Fabric,
    /// As POSIX file descriptors over Unix sockets, between the processes of one host.
    #[strum(to_string = "file descriptors")]
    Descriptor,
}

/// What lies between the GPUs of two ranks.
///
/// The code that tells these kinds apart has never run between two real GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[cfg_attr(test, derive(Serialize, Deserialize))]
#[non_exhaustive]
pub enum Interconnect {
    /// Nothing: the ranks share a GPU.
    #[strum(to_string = "one GPU")]
    SameGpu,
    /// NVLink, directly or through a switch.
    #[strum(to_string = "NVLink")]
    NvLink,
    /// PCIe with peer access, through one switch or by an unknown route.
    #[strum(to_string = "PCIe")]
    Pcie,
    /// PCIe with peer access, through several switches.
    #[strum(to_string = "PCIe through several switches")]
    PcieBridges,
    /// PCIe with peer access, through a CPU's host bridges within one NUMA node.
    #[strum(to_string = "PCIe through a host bridge")]
    HostBridge,
    /// PCIe with peer access, across the link between two CPUs or NUMA nodes.
    #[strum(to_string = "PCIe between CPUs")]
    CpuLink,
    /// The GPUs cannot map each other's memory, so their data must go through the host's.
    #[strum(to_string = "no peer access")]
    NoPeerAccess,
    /// Neither the driver nor NVML says, as when each rank's container holds only its own GPU.
    #[strum(to_string = "unknown")]
    Unknown,
}

/// Where a rank sees the group's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    /// Rank `r`'s memory is at `base + r * stride`, this rank's own included.
    pub base: u64,
    pub stride: u64,
    /// A multicast store at an offset from here reaches that offset in every rank's memory.
    pub multicast: Option<u64>,
}

impl Window {
    pub(crate) fn of_rank(self, rank: u32) -> u64 {
        self.base + u64::from(rank) * self.stride
    }
}

/// Physical memory or a multicast object, by the platform's handle. Valid on every thread.
pub(crate) type Memory = Held<Handle>;

/// A CUDA allocation handle, or the number of a descriptor.
#[derive(Clone, Copy)]
pub(crate) struct Handle(pub u64);

/// Names memory to every process of an NVLink domain.
pub(crate) type FabricHandle = [u64; 8];

/// A resource that is given back on drop, without waiting for any peer.
#[derive(derive_more::Debug)]
#[debug("{value:?}")]
#[must_use]
pub(crate) struct Held<T> {
    value: T,
    release: Option<Box<dyn FnOnce() -> Result<()> + Send + Sync>>,
}

impl<T: Copy> Held<T> {
    pub(crate) fn new(
        value: T,
        release: impl FnOnce() -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { value, release: Some(Box::new(release)) }
    }

    /// As [`new`](Self::new), for a release that cannot fail.
    pub(crate) fn infallible(value: T, release: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self::new(value, move || {
            release();
            Ok(())
        })
    }

    pub(crate) fn get(&self) -> T {
        self.value
    }

    /// Drops the handle without releasing the resource, which the driver frees later.
    pub(crate) fn abandon(mut self) {
        self.release = None;
    }

    /// Releases the resource now, and returns a failure that a drop would only log.
    pub(crate) fn release(mut self) -> Result<()> {
        self.release.take().map_or(Ok(()), |release| release())
    }
}

impl<T> Drop for Held<T> {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.release.take().map(|release| release()) {
            tracing::warn!(%error, "could not release shared memory");
        }
    }
}

/// Where a rank runs.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Identity {
    /// Used only in error messages, since the containers of one host have different names.
    pub host_name: String,
    /// Identifies the host: all processes under one running kernel have the same boot id.
    pub boot_id: String,
    /// The process id tells forks apart. The random number tells containers and hosts apart.
    pub process: (u32, u128),
    /// The GPU's UUID. `None` on the CPU back end, where every rank is a device of its own.
    pub gpu: Option<[u8; 16]>,
    /// The GPU's PCI address, by which NVML finds it even if the driver hides it.
    pub pci_address: Option<String>,
    /// Whether the GPU reports multicast, which needs an NVSwitch and Hopper or newer.
    pub has_multicast: bool,
    /// Whether the driver limits a kernel's time, as on a GPU that drives a display.
    pub has_watchdog: bool,
}

impl Identity {
    pub(crate) fn of_this_process(gpu: Option<[u8; 16]>) -> Result<Self> {
        static PROCESS: OnceLock<u128> = OnceLock::new();
        let candidate = random()?;
        Ok(Self {
            host_name: rustix::system::uname().nodename().to_string_lossy().into_owned(),
            // If a sandbox hides this, two hosts look alike and fail at passing descriptors.
            boot_id: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            process: (std::process::id(), *PROCESS.get_or_init(|| candidate)),
            gpu,
            pci_address: None,
            has_multicast: false,
            has_watchdog: false,
        })
    }

    pub(crate) fn shares_gpu_with(&self, other: &Self) -> bool {
        self.gpu.is_some() && self.gpu == other.gpu
    }

    pub(crate) fn shares_process_and_gpu_with(&self, other: &Self) -> bool {
        self.process == other.process && self.shares_gpu_with(other)
    }
}

/// The `CUresult` of a driver that has too little memory or too few addresses left.
pub(crate) const CUDA_ERROR_OUT_OF_MEMORY: i32 = 2;

/// Whether an operation failed only for lack of memory or addresses.
pub(crate) fn is_out_of_memory(error: &Error) -> bool {
    match error {
        Error::Driver { code, .. } => *code == CUDA_ERROR_OUT_OF_MEMORY,
        Error::System { cause, .. } => cause.kind() == std::io::ErrorKind::OutOfMemory,
        _ => false,
    }
}

/// A number that no other job picks, however it seeds its own generators.
pub(crate) fn random() -> Result<u128> {
    let mut bytes = [0; 16];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        .map_err(Error::system("getrandom"))?;
    Ok(u128::from_le_bytes(bytes))
}
