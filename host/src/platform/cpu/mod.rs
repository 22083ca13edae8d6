//! The CPU back end: the same kernels, each GPU thread a coroutine.

mod calls;
mod defect;
pub(crate) mod executor;
mod lane;
mod sharing;
mod signal;
pub(crate) mod stream;
mod timeline;

use std::sync::Arc;

use allfuse_kernels::abi::Generation;
pub use defect::Defect;
use memmap2::{MmapOptions, MmapRaw};
pub(crate) use sharing::{CpuSharing, multicast_members};

use self::executor::{Launch, Program};
use self::stream::{Streams, Task};
use super::sharing::Sharing;
use super::{
    Arguments, Class, Entry, Kernel, LaunchShape, Memory, Order, Platform, Pool, Queue, Shared,
    Signal, Tenancy, Timeline,
};
use crate::{Backend, CpuOptions, DeviceAddress, Error, RawStream, Result};

/// An emulated GPU.
#[derive(Default)]
pub(crate) struct Cpu {
    options: CpuOptions,
    pub streams: Streams,
    pool: Pool,
    tenancy: Arc<Tenancy>,
}

impl Cpu {
    pub(crate) fn new(options: CpuOptions) -> Self {
        Self { options, ..Self::default() }
    }
}

impl Platform for Cpu {
    fn backend(&self) -> Backend {
        Backend::Cpu
    }

    fn name(&self) -> &str {
        "GPU emulated on the CPU"
    }

    fn sm_count(&self) -> u32 {
        self.options.sm_count
    }

    fn gpu_sm_count(&self) -> u32 {
        self.options.sm_count
    }

    fn generation(&self) -> Generation {
        Generation::HOPPER
    }

    fn has_own_sms(&self) -> bool {
        true
    }

    /// No cache is emulated. This size only gives the kernel that flushes the cache something to read.
    fn l2_bytes(&self) -> Result<usize> {
        Ok(4096)
    }

    fn sharing(&self) -> Arc<dyn Sharing> {
        let CpuOptions { multicast, interconnect, .. } = self.options;
        Arc::new(CpuSharing { multicast, interconnect })
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        let memory = MmapOptions::new().len(bytes).map_anon();
        Ok(Box::new(MmapRaw::from(memory.map_err(Error::system("allocating memory"))?)))
    }

    fn allocate_for_pool(&self, class: Class) -> Result<Box<dyn Memory>> {
        let (Class::Device(bytes) | Class::Host(bytes)) = class;
        self.allocate(bytes)
    }

    fn pool(&self) -> &Pool {
        &self.pool
    }

    fn tenancy(&self) -> &Arc<Tenancy> {
        &self.tenancy
    }

    fn create_queue(&self) -> Result<Arc<dyn Queue>> {
        Ok(self.streams.create()?)
    }

    unsafe fn borrow_queue(&self, raw: RawStream) -> Result<Arc<dyn Queue>> {
        Ok(self.streams.find(raw)?)
    }

    fn timeline(&self, order: Order, needed_by_replays: Shared) -> Result<Box<dyn Timeline>> {
        let calls = Arc::new(calls::Calls::new(order, needed_by_replays));
        Ok(Box::new(timeline::CpuTimeline { streams: self.streams.clone(), calls }))
    }

    fn signal(&self) -> Result<Box<dyn Signal>> {
        Ok(Box::new(signal::CpuSignal { streams: self.streams.clone(), latest: None }))
    }

    fn synchronize(&self) -> Result<()> {
        self.streams.synchronize()
    }

    /// The checksum is of the embedded PTX, which the emulator does not use.
    fn kernels_checksum(&self) -> u32 {
        0
    }

    fn waits_to_load(&self, _: &[Entry]) -> bool {
        self.options.defect == Some(Defect::WaitsToLoad)
    }

    fn load(&self, entries: &[Entry]) -> Result<Vec<Box<dyn Kernel>>> {
        if self.waits_to_load(entries) {
            self.streams.synchronize_and_block_launches()?;
        }
        let kernel = |Entry { name, constants }: &Entry| {
            let program = Program::find(name, *constants, self.options.defect);
            let program = program.expect("a kernel of the table");
            let (sm_count, streams) = (self.sm_count(), self.streams.clone());
            Box::new(Function { program, sm_count, streams }) as _
        };
        Ok(entries.iter().map(kernel).collect())
    }
}

impl Memory for MmapRaw {
    fn address(&self) -> DeviceAddress {
        self.as_mut_ptr().expose_provenance() as DeviceAddress
    }
}

struct Function {
    program: Program,
    sm_count: u32,
    streams: Streams,
}

impl Kernel for Function {
    fn resident_clusters(&self, cluster_size: u32, _: u32) -> Result<u32> {
        if self.program.defect == Some(Defect::FailsOccupancyQuery { cluster_size }) {
            return Err(Error::Emulation { cause: "the occupancy query failed".into() });
        }
        Ok(self.sm_count / cluster_size)
    }

    unsafe fn launch(
        &self,
        shape: LaunchShape,
        args: &dyn Arguments,
        stream: RawStream,
    ) -> Result<()> {
        let launch = Launch { program: self.program.clone(), shape, args: args.to_shared() };
        let stream = self.streams.find(stream)?;
        stream.reserve_stacks(launch.threads())?;
        let _not_loading = self.streams.launching.read();
        stream.submit(Task::Launch(launch));
        Ok(())
    }
}
