//! A mock of any machine, on the CPU platform, with a log of its steps and a fault at one of them.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};

use crate::platform::cpu::CpuSharing;
use crate::platform::sharing::{
    FabricHandle, HandleKind, Handles, Held, Identity, Interconnect, Memory, Sharing, Window,
};
use crate::{Error, Result};

/// What a rank runs on.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Spec {
    pub fabric: bool,
    pub multicast: bool,
    pub host: u8,
    /// Lets threads pass for different processes.
    pub process: u8,
    pub gpu: Option<u8>,
    /// What the driver reports for every peer. With `None` the query fails.
    pub interconnect: Option<Interconnect>,
    pub bridges_peers_well: bool,
    pub has_watchdog: bool,
    /// The `CUresult` of every allocation on the GPU.
    pub allocation_error: Option<i32>,
    pub cannot_map: bool,
    /// Mapping a peer's memory succeeds, but stores to it are lost, as on some PCIe hosts.
    pub loses_peer_stores: bool,
    pub cannot_unbind: bool,
    /// What goes wrong, and after how many steps.
    pub fault: Option<(Fault, usize)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Fault {
    Fail,
    Delay,
    Die,
    Freeze,
}

pub(super) struct Machine {
    spec: Spec,
    cpu: CpuSharing,
    log: Arc<Mutex<Vec<String>>>,
}

impl Machine {
    pub(super) fn new(spec: Spec) -> Arc<Self> {
        let cpu = CpuSharing { multicast: spec.multicast, interconnect: Interconnect::NvLink };
        Arc::new(Self { spec, cpu, log: Arc::default() })
    }

    /// Takes the steps and releases since the last call.
    pub(super) fn take_log(&self) -> Vec<String> {
        std::mem::take(&mut self.log.lock().unwrap())
    }

    /// Logs a step, and injects the fault if it is due.
    pub(super) fn step(&self, name: &str) -> Result<()> {
        let mut log = self.log.lock().unwrap();
        let fault = self.spec.fault.filter(|&(_, after)| after == log.len());
        log.push(name.into());
        match fault.map(|(fault, _)| fault) {
            Some(Fault::Fail) => return Err(refusal(&format!("planted fault in {name}"))),
            Some(Fault::Delay) => std::thread::sleep(Duration::from_millis(20)),
            Some(Fault::Die) => kill_process(getpid(), Signal::KILL).unwrap(),
            Some(Fault::Freeze) => {
                kill_process(getpid(), Signal::STOP).unwrap();
                // The main thread takes the signal, and this one runs on until it has.
                loop {
                    std::thread::park();
                }
            }
            None => {}
        }
        Ok(())
    }

    /// A step whose result logs its release.
    fn acquire<T>(
        &self,
        name: &'static str,
        acquire: impl FnOnce() -> Result<Held<T>>,
    ) -> Result<Held<T>>
    where
        T: Copy + Send + Sync + 'static,
    {
        self.step(name)?;
        let (held, log) = (acquire()?, Arc::clone(&self.log));
        let is_stuck = name == "bind" && self.spec.cannot_unbind;
        let (value, inner) = (held.get(), Inner(Some(held)));
        Ok(Held::new(value, move || {
            log.lock().unwrap().push(format!("undo {name}"));
            inner.release();
            if is_stuck { Err(refusal("still bound")) } else { Ok(()) }
        }))
    }
}

/// The CPU's own resource, which is abandoned if the mock's is.
struct Inner<T: Copy>(Option<Held<T>>);

impl<T: Copy> Inner<T> {
    fn release(mut self) {
        self.0 = None;
    }
}

impl<T: Copy> Drop for Inner<T> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Held::abandon);
    }
}

fn refusal(reason: &str) -> Error {
    Error::Unavailable { reason: reason.into() }
}

impl Handles for Machine {
    fn export_descriptor(&self, memory: &Memory) -> Result<OwnedFd> {
        self.step("export").and_then(|()| self.cpu.export_descriptor(memory))
    }

    fn import_descriptor(&self, descriptor: OwnedFd) -> Result<Memory> {
        self.acquire("import", || self.cpu.import_descriptor(descriptor))
    }

    /// Like a real fabric handle, this one is good only while the exporter holds the memory.
    fn export_fabric(&self, memory: &Memory) -> Result<FabricHandle> {
        self.step("export")?;
        Ok([std::process::id().into(), memory.get().0, 0, 0, 0, 0, 0, 0])
    }

    fn import_fabric(&self, &[process, descriptor, ..]: &FabricHandle) -> Result<Memory> {
        self.acquire("import", || {
            let path = format!("/proc/{process}/fd/{descriptor}");
            let file = File::options().read(true).append(true).open(path);
            self.cpu.import_descriptor(file.map_err(Error::system("importing"))?.into())
        })
    }
}

impl Sharing for Machine {
    fn identity(&self) -> Result<Identity> {
        self.step("identity")?;
        let mut identity = Identity::of_this_process(self.spec.gpu.map(|gpu| [gpu; 16]))?;
        identity.has_multicast = self.spec.multicast;
        identity.has_watchdog = self.spec.has_watchdog;
        identity.host_name = format!("node{}", self.spec.host);
        identity.boot_id += &identity.host_name;
        identity.process.1 ^= u128::from(self.spec.host) << 8 | u128::from(self.spec.process);
        Ok(identity)
    }

    fn interconnect(&self, _: &Identity) -> Result<Interconnect> {
        self.spec.interconnect.ok_or_else(|| refusal("invalid device"))
    }

    fn bridges_two_peers_well(&self) -> bool {
        self.spec.bridges_peers_well
    }

    fn granularity(&self) -> Result<usize> {
        self.step("granularity").and_then(|()| self.cpu.granularity())
    }

    fn allocate(&self, bytes: usize, kind: HandleKind) -> Result<Memory> {
        if let Some(code) = self.spec.allocation_error {
            let description = "planted".into();
            return Err(Error::Driver { operation: "cuMemCreate", code, description });
        }
        self.acquire("allocate", || match kind {
            HandleKind::Fabric if !self.spec.fabric => Err(refusal("operation not permitted")),
            _ => self.cpu.allocate(bytes, HandleKind::Descriptor),
        })
    }

    fn reserve(&self, bytes: usize, granularity: usize) -> Result<Held<u64>> {
        self.acquire("reserve", || self.cpu.reserve(bytes, granularity))
    }

    unsafe fn map(&self, memory: &Memory, address: u64, bytes: usize) -> Result<Held<()>> {
        if self.spec.cannot_map {
            return Err(refusal("peer access is not supported"));
        }
        let lost =
            self.spec.loses_peer_stores.then(|| self.cpu.allocate(bytes, HandleKind::InProcess));
        let lost = lost.transpose()?;
        // SAFETY: the caller's promise.
        self.acquire("map", || unsafe {
            self.cpu.map(lost.as_ref().unwrap_or(memory), address, bytes)
        })
    }

    unsafe fn pin(&self, address: u64, bytes: usize) -> Result<Held<()>> {
        // SAFETY: the caller's promise.
        self.acquire("pin", || unsafe { self.cpu.pin(address, bytes) })
    }

    /// Coarser than for plain memory, as it may be on a GPU.
    fn multicast_granularity(&self, devices: usize, bytes: usize) -> Result<usize> {
        self.step("multicast granularity")?;
        Ok(4 * self.cpu.multicast_granularity(devices, bytes)?)
    }

    fn create_multicast(&self, devices: usize, bytes: usize, kind: HandleKind) -> Result<Memory> {
        assert_eq!(bytes % (4 * self.cpu.granularity()?), 0);
        self.acquire("create multicast", || self.cpu.create_multicast(devices, bytes, kind))
    }

    fn join_multicast(&self, object: &Memory) -> Result<()> {
        self.step("join").and_then(|()| self.cpu.join_multicast(object))
    }

    unsafe fn bind(&self, object: &Memory, memory: &Memory, bytes: usize) -> Result<Held<()>> {
        // SAFETY: the caller's promise.
        self.acquire("bind", || unsafe { self.cpu.bind(object, memory, bytes) })
    }

    unsafe fn map_multicast(
        &self,
        object: &Memory,
        address: u64,
        members: Window,
    ) -> Result<Held<()>> {
        // SAFETY: the caller's promise.
        self.acquire("map multicast", || unsafe {
            self.cpu.map_multicast(object, address, members)
        })
    }
}
