//! Which addresses each rank may use, and what they held at the start.

use std::array::from_fn;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};

use allfuse_emulator::Span;
use allfuse_kernels::abi::layout::host_page;
use allfuse_kernels::abi::workspace::ALARM;
use allfuse_kernels::abi::{Address, PACK_BYTES, Pack};

/// A pack of some region. Unlike an address it is the same on every rank and in every run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    pub region: u32,
    pub pack: u32,
}

enum Contents {
    /// Memory of a real communicator. The simulation never writes it.
    Borrowed(Address),
    Owned(Vec<[u32; 4]>),
}

struct Region {
    home: usize,
    bytes: u64,
    is_writable: bool,
    is_shared: bool,
    contents: Contents,
}

#[derive(Default)]
pub struct AddressMap {
    regions: Vec<Region>,
    /// Each rank's mappings, as a start and a region. They are sorted, since every access looks one up.
    views: Vec<Vec<(Address, u32)>>,
    /// Each rank's multicast address, and the regions behind it.
    multicast: BTreeMap<usize, (Address, Vec<u32>)>,
    /// The ranks and addresses of the words that pass a host's abort on to its blocks.
    pub stop_relays: Vec<(usize, Address)>,
}

impl AddressMap {
    /// Adds a tensor that only `rank` can reach, far from every other.
    pub fn add_tensor(&mut self, rank: usize, bytes: &[u8], is_writable: bool) -> Address {
        let contents = Contents::Owned(bytemuck::pod_collect_to_vec(bytes));
        let address = (self.regions.len() as u64 + 1) << 32;
        self.add(rank, address, bytes.len() as u64, is_writable, contents);
        address
    }

    /// Adds a tensor at an address of the caller's choice, and returns its region.
    pub fn add_registered(&mut self, rank: usize, address: Address, bytes: usize) -> u32 {
        let contents = Contents::Owned(vec![[0; 4]; bytes / PACK_BYTES as usize]);
        self.add(rank, address, bytes as u64, true, contents)
    }

    /// Sets a tensor's initial contents.
    pub fn fill(&mut self, rank: usize, tensor: Address, bytes: &[u8]) {
        let region = self.locate(rank, Span::word(tensor), true).region;
        match &mut self.regions[region as usize].contents {
            Contents::Owned(packs) => {
                bytemuck::cast_slice_mut(packs)[..bytes.len()].copy_from_slice(bytes);
            }
            Contents::Borrowed(_) => panic!("no tensor lies at {tensor:#x}"),
        }
    }

    /// Adds real memory of `rank`, and returns its region.
    ///
    /// # Safety
    /// The memory must outlive the map, and be accessed only atomically meanwhile.
    pub unsafe fn borrow(&mut self, rank: usize, address: Address, bytes: u64) -> u32 {
        self.add(rank, address, bytes, true, Contents::Borrowed(address))
    }

    pub fn map(&mut self, rank: usize, address: Address, region: u32) {
        self.views.resize_with(self.views.len().max(rank + 1), Vec::new);
        let views = &mut self.views[rank];
        views.insert(views.partition_point(|&(start, _)| start <= address), (address, region));
        let region = &mut self.regions[region as usize];
        region.is_shared |= region.home != rank;
    }

    pub fn map_multicast(&mut self, rank: usize, address: Address, members: Vec<u32>) {
        self.multicast.insert(rank, (address, members));
    }

    /// The location in which an ordinary access starts. Panics if the rank may not make it.
    pub fn locate(&self, rank: usize, span: Span, writes: bool) -> Location {
        let Span { address, words } = span;
        let views = &self.views[rank];
        let nearest = views[..views.partition_point(|&(start, _)| start <= address)].last();
        let inside = nearest.and_then(|&(start, region)| self.within(region, start, span));
        let Some(location) = inside else {
            let is_multicast = self.members(rank, address).next().is_some();
            assert!(!is_multicast, "rank {rank} made a plain access to a multicast address");
            panic!("rank {rank} accessed {words} words out of bounds, at {address:#x}");
        };
        let is_writable = self.regions[location.region as usize].is_writable;
        assert!(is_writable || !writes, "rank {rank} wrote to an input, at {address:#x}");
        location
    }

    /// The locations that a multicast store reaches: none, unless the address is a multicast one.
    pub fn members(&self, rank: usize, address: Address) -> impl Iterator<Item = Location> {
        self.multicast.get(&rank).into_iter().flat_map(move |(start, members)| {
            members.iter().filter_map(move |&at| self.within(at, *start, Span::pack(address)))
        })
    }

    /// The rank in whose memory the location lies.
    pub fn home(&self, location: Location) -> usize {
        self.regions[location.region as usize].home
    }

    /// Whether other ranks can reach the location.
    pub fn is_shared(&self, location: Location) -> bool {
        self.regions[location.region as usize].is_shared
    }

    pub fn is_stop_relay(&self, rank: usize, address: Address) -> bool {
        self.stop_relays.contains(&(rank, address))
    }

    /// Whether the location lies on a rank's page of host memory.
    pub fn is_host_page(&self, location: Location) -> bool {
        let region = &self.regions[location.region as usize];
        matches!(region.contents, Contents::Borrowed(_))
            && region.bytes == u64::from(host_page::BYTES)
    }

    /// Whether the location is a workspace's alarm.
    pub fn is_alarm(&self, location: Location) -> bool {
        let is_borrowed =
            matches!(self.regions[location.region as usize].contents, Contents::Borrowed(_));
        is_borrowed && self.is_shared(location) && location.pack == ALARM / PACK_BYTES
    }

    /// What the location holds until a kernel writes it.
    pub fn initial(&self, location: Location) -> Pack {
        match &self.regions[location.region as usize].contents {
            Contents::Owned(packs) => Pack(packs[location.pack as usize]),
            Contents::Borrowed(start) => {
                let address = start + u64::from(location.pack * PACK_BYTES);
                let words = std::ptr::with_exposed_provenance::<[AtomicU32; 4]>(address as usize);
                // SAFETY: see `borrow`. Relaxed: no other thread writes it.
                Pack(from_fn(|i| unsafe { &*words }[i].load(Ordering::Relaxed)))
            }
        }
    }

    fn add(
        &mut self,
        home: usize,
        address: Address,
        bytes: u64,
        is_writable: bool,
        contents: Contents,
    ) -> u32 {
        let index = self.regions.len() as u32;
        self.regions.push(Region { home, bytes, is_writable, is_shared: false, contents });
        self.map(home, address, index);
        index
    }

    fn within(&self, region: u32, start: Address, span: Span) -> Option<Location> {
        let offset = span.address.checked_sub(start)?;
        let fits = offset + 4 * span.words as u64 <= self.regions[region as usize].bytes;
        fits.then_some(Location { region, pack: (offset / u64::from(PACK_BYTES)) as u32 })
    }
}
