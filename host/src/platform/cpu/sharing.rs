//! Shared memory on the CPU: the host's own, with multicast emulated.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use rustix::fs::{OFlags, fcntl_setfl};

use crate::platform::memfd::{self, GRANULARITY, Memfd};
use crate::platform::sharing::{
    HandleKind, Handles, Held, Identity, Interconnect, Memory, Sharing, Window,
};
use crate::{Error, Result};

/// Shares memory between ranks of the CPU back end.
pub(crate) struct CpuSharing {
    pub multicast: bool,
    /// The link that the device reports to every peer.
    pub interconnect: Interconnect,
}

/// Whether the window that starts at `address` emulates pinned host memory, and not GPU memory.
pub(super) fn is_pinned(address: u64) -> bool {
    PINNED.lock().contains(&address)
}

static PINNED: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

/// The start of the emulated multicast mapping around an address, and where each member is mapped.
///
/// The mapping itself stays inaccessible, so anything but a multicast store to it faults. Once a
/// member has unbound its memory the result is `None`, so that a multicast store fails too.
pub(crate) fn multicast_members(address: u64) -> Option<(u64, Vec<u64>)> {
    let mappings = MULTICAST.lock();
    let (&start, (team, members)) = mappings.range(..=address).next_back()?;
    (team.count(Team::UNBOUND).ok()? == 0).then(|| (start, members.clone()))
}

/// The team of each emulated multicast mapping, and where its members are mapped, by its start.
static MULTICAST: Mutex<BTreeMap<u64, (Team, Vec<u64>)>> = Mutex::new(BTreeMap::new());

impl Handles for CpuSharing {
    fn export_descriptor(&self, memory: &Memory) -> Result<OwnedFd> {
        Memfd.export_descriptor(memory)
    }

    fn import_descriptor(&self, descriptor: OwnedFd) -> Result<Memory> {
        Memfd.import_descriptor(descriptor)
    }
}

impl Sharing for CpuSharing {
    fn identity(&self) -> Result<Identity> {
        Identity::of_this_process(None)
    }

    fn interconnect(&self, _: &Identity) -> Result<Interconnect> {
        Ok(self.interconnect)
    }

    fn granularity(&self) -> Result<usize> {
        Ok(GRANULARITY)
    }

    fn allocate(&self, bytes: usize, kind: HandleKind) -> Result<Memory> {
        if kind == HandleKind::Fabric {
            return Err(lacks("fabric handles"));
        }
        memfd::allocate(bytes)
    }

    fn reserve(&self, bytes: usize, _granularity: usize) -> Result<Held<u64>> {
        memfd::reserve(bytes)
    }

    unsafe fn map(&self, memory: &Memory, address: u64, bytes: usize) -> Result<Held<()>> {
        // SAFETY: the caller's promise.
        unsafe { memfd::map(memory, address, bytes) }
    }

    unsafe fn pin(&self, address: u64, _bytes: usize) -> Result<Held<()>> {
        if !PINNED.lock().insert(address) {
            return Err(Error::system("pinning host memory")(io::ErrorKind::AlreadyExists));
        }
        Ok(Held::infallible((), move || _ = PINNED.lock().remove(&address)))
    }

    fn multicast_granularity(&self, _devices: usize, _bytes: usize) -> Result<usize> {
        if self.multicast { Ok(GRANULARITY) } else { Err(lacks("multicast")) }
    }

    fn create_multicast(&self, devices: usize, _bytes: usize, _: HandleKind) -> Result<Memory> {
        let file = memfd::empty_file()?;
        fcntl_setfl(&file, OFlags::APPEND).map_err(Error::system("fcntl"))?;
        let object = memfd::hold(file.into());
        Team::of(&object)?.record(Team::DECLARED, devices)?;
        Ok(object)
    }

    fn join_multicast(&self, object: &Memory) -> Result<()> {
        Team::of(object)?.record(Team::JOINED, 1)
    }

    unsafe fn bind(&self, object: &Memory, _: &Memory, _bytes: usize) -> Result<Held<()>> {
        let team = Team::of(object)?;
        team.require_all(Team::JOINED, "binding before every device has joined")?;
        team.record(Team::BOUND, 1)?;
        Ok(Held::new((), move || team.record(Team::UNBOUND, 1)))
    }

    unsafe fn map_multicast(
        &self,
        object: &Memory,
        address: u64,
        members: Window,
    ) -> Result<Held<()>> {
        let team = Team::of(object)?;
        let count = team.require_all(Team::BOUND, "mapping before all have bound")?;
        let bases = (0..count as u32).map(|rank| members.of_rank(rank));
        MULTICAST.lock().insert(address, (team, bases.collect()));
        Ok(Held::infallible((), move || _ = MULTICAST.lock().remove(&address)))
    }
}

/// An emulated multicast object: an append-only file with a byte for each event.
///
/// It turns a step taken too early, on which the CUDA driver would block for ever, into an error.
struct Team(File);

impl Team {
    const DECLARED: u8 = b'd';
    const JOINED: u8 = b'j';
    const BOUND: u8 = b'b';
    const UNBOUND: u8 = b'u';

    fn of(object: &Memory) -> Result<Self> {
        Ok(Self(Memfd.export_descriptor(object)?.into()))
    }

    fn record(&self, event: u8, times: usize) -> Result<()> {
        (&self.0).write_all(&vec![event; times]).map_err(Error::system("updating a multicast team"))
    }

    /// The size of the team, if `event` has happened once for each declared device.
    fn require_all(&self, event: u8, operation: &'static str) -> Result<usize> {
        let count = self.count(event)?;
        if count != self.count(Self::DECLARED)? {
            return Err(Error::system(operation)(io::ErrorKind::WouldBlock));
        }
        Ok(count)
    }

    fn count(&self, wanted: u8) -> Result<usize> {
        let mut events = [0; 1024];
        let len =
            self.0.read_at(&mut events, 0).map_err(Error::system("reading a multicast team"))?;
        Ok(events[..len].iter().filter(|&&event| event == wanted).count())
    }
}

fn lacks(feature: &str) -> Error {
    Error::Unavailable { reason: format!("this CPU device has no {feature}") }
}
