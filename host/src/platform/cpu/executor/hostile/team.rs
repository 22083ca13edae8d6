//! Real communicators whose launches are captured instead of run.

use std::sync::Arc;
use std::time::Duration;

use allfuse_kernels::layout::host_page;

use super::atlas::Atlas;
use super::gpu::Gpu;
use super::memory::Memory;
use super::puppet::Kernel;
use super::stages;
use crate::harness::Producer;
use crate::platform::Queue;
use crate::platform::cpu::Cpu;
use crate::platform::cpu::stream::{Stream, Task};
use crate::{
    Communicator, Config, CpuOptions, DType, Device, DeviceAddress, Error, Fault, RawStream, Result,
};

/// In virtual time.
pub(super) const TIMEOUT: Duration = Duration::from_secs(2);
/// Narrow enough for a GPU of one SM.
const MAX_HIDDEN: usize = 2048;
/// The most calls in a run. Each can have a registered buffer.
pub(super) const MAX_CALLS: usize = 5;
const REGISTERED_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Make {
    pub ranks: usize,
    pub multicast: bool,
    /// Of the even ranks. The odd ones have more.
    pub sm_count: u32,
}

pub(super) struct Rank {
    pub communicator: Communicator,
    pub producer: Producer,
    pub registered: Vec<DeviceAddress>,
    stream: Arc<Stream>,
    sm_count: u32,
}

impl Rank {
    pub(super) fn capture(&self, launch: impl FnOnce(RawStream) -> Result<()>) -> Kernel {
        self.stream.begin_capture().and_then(|()| launch(self.stream.raw())).unwrap();
        match self.stream.take_captured().pop() {
            Some(Task::Launch(launch)) => launch.into(),
            other => panic!("captured {other:?}"),
        }
    }
}

pub(super) struct Team {
    pub make: Make,
    pub ranks: Vec<Rank>,
}

impl Team {
    pub(super) fn connect(make: Make) -> Self {
        let sm_count = |rank: usize| make.sm_count + rank as u32 % 2 * 3;
        let options = |rank| CpuOptions::new().multicast(make.multicast).sm_count(sm_count(rank));
        let cpus: Vec<_> = (0..make.ranks).map(|rank| Arc::new(Cpu::new(options(rank)))).collect();
        let devices: Vec<_> = cpus.iter().map(|cpu| Device(cpu.clone())).collect();
        let allow_all = |config, &dtype| {
            stages::patterns().fold(config, |config: Config, it| config.pattern(dtype, it))
        };
        let config = DType::ALL.iter().fold(Config::new(DType::Bf16), allow_all);
        let config = config.max_hidden(MAX_HIDDEN).timeout(TIMEOUT);
        let config = config.registered_bytes(MAX_CALLS * REGISTERED_BYTES);
        let communicators = Communicator::connect_all(&config, &devices).unwrap();
        let (window, _) = communicators[0].workspaces();
        assert_eq!(window.multicast.is_some(), make.multicast && make.ranks > 1);
        let rank = |(rank, communicator): (usize, _)| Rank {
            registered: registered_buffers(&communicator),
            communicator,
            producer: Producer::new(&devices[rank]).unwrap(),
            stream: cpus[rank].streams.create().unwrap(),
            sm_count: sm_count(rank),
        };
        Self { make, ranks: communicators.into_iter().enumerate().map(rank).collect() }
    }

    /// Idle GPUs and their memory, as set-up left it. Neither may outlive the team.
    pub(super) fn begin(&self, first_call: u32) -> (Vec<Gpu>, Atlas) {
        let mut atlas = Atlas::default();
        let (mut shared, mut workspaces) = (Vec::new(), Vec::new());
        for (rank, Rank { communicator, registered, .. }) in self.ranks.iter().enumerate() {
            let ((window, bytes), monitor) = (communicator.workspaces(), communicator.monitor());
            monitor.reset();
            communicator.set_next_call(first_call);
            let own = window.base + rank as u64 * window.stride;
            // SAFETY: the communicator holds both, and runs no kernel of its own any more.
            let workspace = unsafe {
                atlas.borrow(rank, monitor.address(), host_page::BYTES.into());
                atlas.borrow(rank, own, bytes as u64)
            };
            workspaces.push(workspace);
            shared.push((own - window.base, workspace));
            for &buffer in registered {
                shared.push((
                    buffer - window.base,
                    atlas.add_registered(rank, buffer, REGISTERED_BYTES),
                ));
            }
        }
        for (rank, Rank { communicator, .. }) in self.ranks.iter().enumerate() {
            let (window, _) = communicator.workspaces();
            shared
                .iter()
                .for_each(|&(offset, region)| atlas.map(rank, window.base + offset, region));
            if let Some(address) = window.multicast {
                atlas.map_multicast(rank, address, workspaces.clone());
            }
        }
        let gpus =
            self.ranks.iter().enumerate().map(|(index, rank)| Gpu::new(index, rank.sm_count));
        (gpus.collect(), atlas)
    }

    /// What a rank's communicator reports once its kernels have left memory like this.
    pub(super) fn fault(&self, rank: usize, memory: &Memory) -> Option<Fault> {
        let monitor = self.ranks[rank].communicator.monitor();
        monitor.overwrite(&memory.read(rank, monitor.address(), host_page::BYTES as usize));
        monitor.status().err().map(|error| match error {
            Error::Fault(fault) => *fault,
            other => panic!("{other}"),
        })
    }
}

/// Only their addresses are of use.
fn registered_buffers(communicator: &Communicator) -> Vec<DeviceAddress> {
    let stream = communicator.device().stream().unwrap();
    // SAFETY: they are dropped before the communicator.
    let allocate = |_| unsafe { communicator.allocate::<u8>(&stream, REGISTERED_BYTES) }.unwrap();
    [(); MAX_CALLS].map(allocate).iter().map(|buffer| buffer.address()).collect()
}
