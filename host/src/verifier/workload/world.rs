//! Real communicators whose launches are captured instead of run.

use std::sync::Arc;
use std::time::Duration;

use allfuse_kernels::abi::layout::{self, host_page};
use allfuse_kernels::abi::{PACK_BYTES, workspace};

use super::stages;
use crate::bootstrap::{Bootstrap, Threads};
use crate::harness::Producer;
use crate::plan::Path;
use crate::platform::cpu::Cpu;
use crate::platform::cpu::stream::{Stream, Task};
use crate::platform::{Platform, Queue};
use crate::threads::each_on_a_thread;
use crate::verifier::model::address_map::AddressMap;
use crate::verifier::model::gpu::Gpu;
use crate::verifier::model::memory::Memory;
use crate::verifier::model::stepper::Kernel;
use crate::verifier::workload::paths;
use crate::{
    Arch, Broadcast, Collective, Communicator, Config, CpuOptions, DType, Device, DeviceAddress,
    Error, Fault, RawStream, Result, TransportKind,
};

/// In virtual time.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(2);
/// Narrow enough for a GPU of one SM.
const MAX_HIDDEN: usize = 2048;
/// The most calls in a run. Each can have a registered buffer.
pub(crate) const MAX_CALLS: usize = 5;
const REGISTERED_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct WorldSpec {
    pub ranks: usize,
    pub multicast: bool,
    /// Of the even ranks. The odd ones have more.
    pub sm_count: u32,
    /// Of the last rank. The others have Hopper's instructions.
    pub arch: Arch,
    pub transport: TransportKind,
    /// Their links take more memory than all else.
    pub has_messages: bool,
}

impl WorldSpec {
    /// Hopper GPUs with peer access, and without multicast.
    pub(crate) const fn new(ranks: usize, sm_count: u32) -> Self {
        Self {
            ranks,
            multicast: false,
            sm_count,
            arch: Arch::Sm90,
            transport: TransportKind::Peer,
            has_messages: false,
        }
    }

    /// With the transport that has this path.
    pub(crate) fn for_path(self, path: Path) -> Self {
        let transport =
            if paths::is_flagged(path) { TransportKind::Host } else { TransportKind::Peer };
        Self { transport, ..self }
    }
}

pub(crate) struct Rank {
    pub communicator: Communicator,
    pub producer: Producer,
    pub registered: Vec<DeviceAddress>,
    cpu: Arc<Cpu>,
    stream: Arc<Stream>,
}

impl Rank {
    pub(crate) fn capture(&self, launch: impl FnOnce(RawStream) -> Result<()>) -> Vec<Kernel> {
        let launched = self.stream.begin_capture().and_then(|()| launch(self.stream.raw()));
        // The capture ends even after a refusal, because other tests share the world.
        let tasks = self.stream.take_captured();
        launched.unwrap();
        let kernel =
            |(_, task)| if let Task::Launch(launch) = task { Some(launch.into()) } else { None };
        tasks.into_iter().filter_map(kernel).collect()
    }
}

pub(crate) struct World {
    pub spec: WorldSpec,
    pub ranks: Vec<Rank>,
}

impl World {
    pub(crate) fn connect(spec: WorldSpec) -> Self {
        let sm_count = |rank: usize| spec.sm_count + rank as u32 % 2 * 3;
        let options = |rank| CpuOptions::new().multicast(spec.multicast).sm_count(sm_count(rank));
        Self::connect_on(spec, (0..spec.ranks).map(|it| Arc::new(Cpu::new(options(it)))).collect())
    }

    /// A second communicator on the same GPUs.
    pub(crate) fn neighbour(&self) -> Self {
        Self::connect_on(self.spec, self.ranks.iter().map(|rank| Arc::clone(&rank.cpu)).collect())
    }

    fn connect_on(spec: WorldSpec, cpus: Vec<Arc<Cpu>>) -> Self {
        let devices: Vec<_> = cpus.iter().map(|cpu| Device(cpu.clone())).collect();
        let allow_all = |config, &dtype| {
            stages::patterns().fold(config, |config: Config, it| config.pattern(dtype, it))
        };
        let config = DType::ALL.iter().fold(Config::new(DType::Bf16), allow_all);
        let config = Collective::ALL.iter().copied().fold(config, Config::collective);
        let config =
            config.max_hidden(MAX_HIDDEN).timeout(TIMEOUT).transport(spec.transport).groups();
        let config = config.registered_bytes(MAX_CALLS * REGISTERED_BYTES);
        let config = if spec.has_messages { config.messages() } else { config };
        // Calls this small would never choose it.
        let has_multicast = spec.multicast && spec.ranks > 1;
        let config = if has_multicast { config.broadcast(Broadcast::Multicast) } else { config };
        let connect = |(device, mut bootstrap): (&Device, Threads)| {
            let arch = if bootstrap.rank() + 1 == spec.ranks { spec.arch } else { Arch::Sm90 };
            Communicator::connect(&config.clone().arch(arch), device, &mut bootstrap)
        };
        let ranks = devices.iter().zip(Threads::group(spec.ranks));
        let mut communicators = each_on_a_thread(ranks, connect).unwrap();
        communicators.iter_mut().for_each(Communicator::stop_watching);
        let (window, _) = communicators[0].workspaces();
        assert_eq!(window.multicast.is_some(), has_multicast);
        let rank = |(rank, communicator): (usize, _)| Rank {
            registered: registered_buffers(&communicator),
            communicator,
            producer: Producer::new(&devices[rank]).unwrap(),
            stream: cpus[rank].streams.create().unwrap(),
            cpu: Arc::clone(&cpus[rank]),
        };
        Self { spec, ranks: communicators.into_iter().enumerate().map(rank).collect() }
    }

    /// What rank 0 holds of a run's first header from `sender` on a channel.
    ///
    /// Tests look here for a header that a waiting block could take for its partner's. It would hardly
    /// ever spoil a sum in the model, whose waits read the alarm at every poll while a GPU's seldom do.
    pub(crate) fn header_from(&self, sender: usize, channel: usize, memory: &Memory) -> Vec<u32> {
        let slot = workspace::header(self.spec.ranks as u32, channel as u32, sender as u32);
        let (window, _) = self.ranks[0].communicator.workspaces();
        memory.read(0, window.of_rank(0) + u64::from(slot), PACK_BYTES as usize)
    }

    /// Idle GPUs and their memory, as set-up left it. Neither may outlive the world.
    pub(crate) fn begin(&self, first_call: u32) -> (Vec<Gpu>, AddressMap) {
        let mut address_map = AddressMap::default();
        self.join(first_call, &mut address_map);
        let gpu = |(index, rank): (usize, &Rank)| Gpu::new(index, rank.cpu.sm_count());
        (self.ranks.iter().enumerate().map(gpu).collect(), address_map)
    }

    /// Adds this world's memory to that of its GPUs.
    pub(crate) fn join(&self, first_call: u32, address_map: &mut AddressMap) {
        let (mut shared, mut workspaces) = (Vec::new(), Vec::new());
        for (rank, Rank { communicator, registered, .. }) in self.ranks.iter().enumerate() {
            let ((window, bytes), monitor) = (communicator.workspaces(), communicator.monitor());
            monitor.reset();
            communicator.set_next_call(first_call);
            let own = window.base + rank as u64 * window.stride;
            let (private, private_bytes) = communicator.private_memory();
            // SAFETY: the communicator holds them all, and runs no kernel of its own any more.
            let workspace = unsafe {
                address_map.borrow(rank, communicator.lock_address(), PACK_BYTES.into());
                address_map.borrow(rank, monitor.address(), host_page::BYTES.into());
                address_map.borrow(rank, private, private_bytes as u64);
                address_map.borrow(rank, own, bytes as u64)
            };
            address_map.stop_relays.push((rank, private + u64::from(layout::private::STOP_RELAY)));
            workspaces.push(workspace);
            shared.push((own - window.base, workspace));
            for &buffer in registered {
                shared.push((
                    buffer - window.base,
                    address_map.add_registered(rank, buffer, REGISTERED_BYTES),
                ));
            }
        }
        for (rank, Rank { communicator, .. }) in self.ranks.iter().enumerate() {
            let (window, _) = communicator.workspaces();
            shared
                .iter()
                .for_each(|&(offset, region)| address_map.map(rank, window.base + offset, region));
            if let Some(address) = window.multicast {
                address_map.map_multicast(rank, address, workspaces.clone());
            }
        }
    }

    /// What a rank's communicator reports once its kernels have left memory like this.
    pub(crate) fn fault(&self, rank: usize, memory: &Memory) -> Option<Fault> {
        let monitor = self.ranks[rank].communicator.monitor();
        monitor.overwrite(&memory.read(rank, monitor.address(), host_page::BYTES as usize));
        monitor.status().err().map(|error| match error {
            Error::Fault(fault) => *fault,
            other => panic!("{other}"),
        })
    }
}

/// Allocates and frees them: the model needs only their addresses. Through host memory no peer reads them.
fn registered_buffers(communicator: &Communicator) -> Vec<DeviceAddress> {
    if communicator.transport().kind == TransportKind::Host {
        return Vec::new();
    }
    let stream = communicator.device().stream().unwrap();
    // SAFETY: they are dropped before the communicator.
    let allocate = |_| unsafe { communicator.allocate::<u8>(&stream, REGISTERED_BYTES) }.unwrap();
    [(); MAX_CALLS].map(allocate).iter().map(|buffer| buffer.address()).collect()
}
