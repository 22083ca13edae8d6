//! Global memory in which a store is *in flight* until something makes it land, word by word.
//! A word that has *landed* is visible to every thread.
//!
//! The driver may land any word at any time. The model itself lands a word only where it must:
//!
//! - at once, if only one of its bytes is stored;
//! - before another access to it that the store [precedes](Issuer::precedes), except that a plain
//!   access does not wait for a multicast store, whose address is an alias;
//! - when a release pattern that follows the store synchronises with an acquire pattern;
//! - at the end of its kernel or a release at GPU scope, if it is a plain store to that GPU's memory;
//! - at its own thread's next fence, if it raises an alarm. A reader of registered memory checks the
//!   alarm without an acquiring fence, and this rule takes the place of that fence.

use std::hash::BuildHasher;
use std::rc::Rc;

use allfuse_emulator::{Order, Passed, Request, Span};
use allfuse_kernels::abi::{Address, PACK_BYTES, Pack, WARP_SIZE};
use rustc_hash::FxHashMap;

use super::address_map::{AddressMap, Location};
use super::shared::Shared;

/// A bit for each word of a location.
pub type Words = u8;
pub const ALL_WORDS: Words = 0b1111;

pub fn each_of(words: Words) -> impl Iterator<Item = usize> {
    (0..4).filter(move |word| words >> word & 1 != 0)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LaunchId {
    pub rank: u8,
    pub stream: u8,
    /// The launch's index on its stream.
    pub index: u16,
}

/// The thread that makes an access, and how far into its program it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Issuer {
    pub launch: LaunchId,
    pub block: u16,
    thread: u16,
    pub passed: Passed,
    fences: u16,
    passed_at_last_fence: Passed,
}

impl Issuer {
    pub fn new(launch: LaunchId, block: u32, thread: u32) -> Self {
        let (block, thread, passed) = (block as u16, thread as u16, Passed::default());
        Self { launch, block, thread, passed, fences: 0, passed_at_last_fence: passed }
    }

    pub fn rank(self) -> usize {
        self.launch.rank.into()
    }

    pub fn pass_fence(&mut self) {
        self.fences += 1;
        self.passed_at_last_fence = self.passed;
    }

    fn last_fence(self) -> Option<Self> {
        let fences = self.fences.checked_sub(1)?;
        Some(Self { fences, passed: self.passed_at_last_fence, ..self })
    }

    /// Whether this access is ordered before `later`: by program order, by a barrier of their block
    /// or warp, or by the order of launches on a stream.
    fn precedes(self, later: Self) -> bool {
        let (own, other) = (self.launch, later.launch);
        if own != other {
            return (own.rank, own.stream) == (other.rank, other.stream) && own.index < other.index;
        }
        let in_program_order = self.thread == later.thread && self.fences <= later.fences;
        let warp = |issuer: Self| u32::from(issuer.thread) / WARP_SIZE;
        let by_warp = warp(self) == warp(later) && self.passed.warp_syncs < later.passed.warp_syncs;
        let by_block = self.passed.barriers < later.passed.barriers;
        self.block == later.block && (in_program_order || by_warp || by_block)
    }

    fn is_thread(self, other: Self) -> bool {
        (self.launch, self.block, self.thread) == (other.launch, other.block, other.thread)
    }
}

/// The words of a store that have not landed.
#[derive(Clone, Copy, Debug, Hash)]
pub struct PendingStore {
    pub location: Location,
    pub words: Words,
    pub pack: Pack,
    pub issuer: Issuer,
    pub order: Order,
    pub is_multicast: bool,
}

impl PendingStore {
    fn lands_before(&self, access: Issuer, is_multicast: bool) -> bool {
        self.issuer.precedes(access) && (is_multicast || !self.is_multicast)
    }
}

#[derive(Clone, Copy, Hash)]
struct Landed {
    pack: Pack,
    /// The fence that each word's store followed.
    releases: [Option<Issuer>; 4],
}

#[derive(Clone)]
pub struct Memory {
    pub address_map: Rc<AddressMap>,
    landed: FxHashMap<Location, Shared<Landed>>,
    pending: FxHashMap<Location, Shared<Vec<PendingStore>>>,
    /// Pairs of a reader and a release that it has seen, which the reader's next fence acquires.
    observed: Vec<(Issuer, Issuer)>,
    /// The stores issued since the driver last emptied this.
    pub issued: Vec<PendingStore>,
    /// The locations written since the driver last emptied this.
    pub changed: Vec<Location>,
    /// The first location with two writes to one word that could land in either order.
    pub race: Option<Location>,
}

impl Memory {
    pub fn new(address_map: AddressMap) -> Self {
        let (landed, pending, observed, issued, changed) = Default::default();
        Self {
            address_map: Rc::new(address_map),
            landed,
            pending,
            observed,
            issued,
            changed,
            race: None,
        }
    }

    /// Performs a request if it concerns memory, and returns its answer.
    pub fn perform(&mut self, issuer: Issuer, request: Request) -> Pack {
        match request {
            Request::Load(from, order) => return self.load(issuer, from, order),
            Request::Increment(at) => return self.update(issuer, at, |old| old.wrapping_add(1)),
            Request::CompareAndSwap { at, expected, new } => {
                return self.update(issuer, at, |old| if old == expected { new } else { old });
            }
            Request::Store(to, mut pack, order) => {
                pack.0.rotate_right(first_word(to.address));
                let (location, words) = self.locate(issuer, to, true);
                let is_multicast = false;
                self.issue(PendingStore { location, words, pack, issuer, order, is_multicast });
            }
            Request::Multicast(to, pack) => {
                Span::pack(to).check_alignment();
                let locations: Vec<_> = self.address_map.members(issuer.rank(), to).collect();
                assert!(
                    !locations.is_empty(),
                    "a multicast store to {to:#x}, no multicast address"
                );
                let (words, order, is_multicast) = (ALL_WORDS, Order::Relaxed, true);
                for location in locations {
                    self.issue(PendingStore { location, words, pack, issuer, order, is_multicast });
                }
            }
            // Only the ends of tensors are written byte by byte, and no other rank reads those.
            Request::StoreByte(to, byte) => {
                let shift = to % 4 * 8;
                self.update(issuer, to & !3, |old| {
                    old & !(0xFF << shift) | u32::from(byte) << shift
                });
            }
            Request::Prefetch(from) => _ = self.address_map.locate(issuer.rank(), from, false),
            Request::Fence => {
                let own = self.observed.extract_if(.., |(reader, _)| reader.is_thread(issuer));
                own.collect::<Vec<_>>().into_iter().for_each(|(_, release)| self.acquire(release));
                let address_map = Rc::clone(&self.address_map);
                self.land_all(|it| {
                    it.issuer.is_thread(issuer) && address_map.is_alarm(it.location)
                });
            }
            Request::FenceOnGpu => self.land_local(|store| store.precedes(issuer)),
            _ => {}
        }
        Pack::ZERO
    }

    pub fn locate(&self, issuer: Issuer, span: Span, writes: bool) -> (Location, Words) {
        span.check_alignment();
        let words = (ALL_WORDS >> (4 - span.words)) << first_word(span.address);
        (self.address_map.locate(issuer.rank(), span, writes), words)
    }

    /// The words that have landed at a location.
    pub fn peek(&self, location: Location) -> Pack {
        self.landed
            .get(&location)
            .map_or_else(|| self.address_map.initial(location), |landed| landed.pack)
    }

    /// What has landed in a rank's tensor or host page.
    pub fn read(&self, rank: usize, start: Address, bytes: usize) -> Vec<u32> {
        let word =
            |at| self.peek(self.address_map.locate(rank, Span::word(at), false)).0[first_word(at)];
        (start..start + bytes as u64).step_by(size_of::<u32>()).map(word).collect()
    }

    /// Lands `words` of each store in flight to `location` for which `chooses` is true.
    pub fn land(
        &mut self,
        location: Location,
        words: Words,
        chooses: impl Fn(&PendingStore) -> bool,
    ) {
        let Some(pending) = self.pending.get_mut(&location) else { return };
        let is_chosen = |store: &PendingStore| store.words & words != 0 && chooses(store);
        if !pending.iter().any(is_chosen) {
            return;
        }
        pending.edit().retain_mut(|store| {
            if is_chosen(store) {
                let landed = edit_landed(&mut self.landed, &self.address_map, location);
                let release = store.issuer.last_fence().filter(|_| store.order != Order::Weak);
                for word in each_of(store.words & words) {
                    (landed.pack.0[word], landed.releases[word]) = (store.pack.0[word], release);
                }
                store.words &= !words;
                self.changed.push(location);
            }
            store.words != 0
        });
        if pending.is_empty() {
            self.pending.remove(&location);
        }
    }

    /// What `reader` finds if as little as possible has landed, and if everything has.
    pub fn old_and_new(&self, reader: Issuer, from: Span) -> [Pack; 2] {
        let (location, _) = self.locate(reader, from, false);
        let [mut old, mut new] = [self.peek(location); 2];
        for store in self.in_flight(location) {
            for word in each_of(store.words) {
                new.0[word] = store.pack.0[word];
                if store.lands_before(reader, false) {
                    old.0[word] = store.pack.0[word];
                }
            }
        }
        [old, new].map(|pack| answer(from, pack))
    }

    /// Ends a kernel, which lands its plain stores to its own GPU's memory.
    pub fn retire(&mut self, launch: LaunchId) {
        self.land_local(|store| store.launch == launch);
        self.observed.retain(|(reader, _)| reader.launch != launch);
    }

    /// A hash that is the same for equal memories, whatever the order of the steps that led to them.
    pub fn fingerprint(&self) -> u64 {
        // The hashes are added up, so they must mix well: a collision would skip a state.
        let hasher = foldhash::quality::FixedState::default();
        let landed = self
            .landed
            .iter()
            .map(|(location, landed)| landed.hash_by(|landed| hasher.hash_one((location, landed))));
        let sum = |stores: &Vec<PendingStore>| {
            stores.iter().map(|store| hasher.hash_one(store)).fold(0, u64::wrapping_add)
        };
        let pending = self.pending.values().map(|stores| stores.hash_by(sum));
        let observed = self.observed.iter().map(|pair| hasher.hash_one(pair));
        landed.chain(pending).chain(observed).fold(0, u64::wrapping_add)
    }

    fn issue(&mut self, store: PendingStore) {
        let PendingStore { location, words, issuer, .. } = store;
        self.land(location, words, |earlier| earlier.lands_before(issuer, store.is_multicast));
        self.note_race(location, words);
        self.pending.entry(location).or_default().edit().push(store);
        self.issued.push(store);
    }

    fn load(&mut self, issuer: Issuer, from: Span, order: Order) -> Pack {
        let (location, words) = self.locate(issuer, from, false);
        self.land(location, words, |store| store.lands_before(issuer, false));
        let Some(Landed { pack, releases }) = self.landed.get(&location).map(|landed| **landed)
        else {
            return answer(from, self.address_map.initial(location));
        };
        let mut last = None;
        for release in each_of(words).filter_map(|word| releases[word]) {
            match order {
                _ if last.replace(release) == Some(release) => {}
                Order::Acquire => self.acquire(release),
                Order::Relaxed | Order::RelaxedU64 => self.observed.push((issuer, release)),
                Order::Weak => {}
            }
        }
        answer(from, pack)
    }

    /// An atomic operation, which lands at once.
    fn update(&mut self, issuer: Issuer, at: Address, change: impl Fn(u32) -> u32) -> Pack {
        let old = self.load(issuer, Span::word(at), Order::Relaxed);
        let (location, words) = self.locate(issuer, Span::word(at), true);
        self.note_race(location, words);
        let landed = edit_landed(&mut self.landed, &self.address_map, location);
        let new = change(old.0[0]);
        landed.pack.0[first_word(at)] = new;
        self.changed.extend((new != old.0[0]).then_some(location));
        old
    }

    fn acquire(&mut self, release: Issuer) {
        self.land_all(|store| store.issuer.precedes(release));
    }

    /// Lands plain stores to their own GPU's memory.
    fn land_local(&mut self, chooses: impl Fn(Issuer) -> bool) {
        let address_map = Rc::clone(&self.address_map);
        self.land_all(|&PendingStore { location, issuer, is_multicast, .. }| {
            chooses(issuer) && !is_multicast && address_map.home(location) == issuer.rank()
        });
    }

    fn land_all(&mut self, chooses: impl Fn(&PendingStore) -> bool) {
        let chosen =
            self.pending.values().flat_map(|stores| stores.iter()).filter(|store| chooses(store));
        for location in chosen.map(|store| store.location).collect::<Vec<_>>() {
            self.land(location, ALL_WORDS, &chooses);
        }
    }

    fn in_flight(&self, location: Location) -> &[PendingStore] {
        self.pending.get(&location).map_or(&[], |stores| stores)
    }

    fn note_race(&mut self, location: Location, words: Words) {
        if self.in_flight(location).iter().any(|other| other.words & words != 0) {
            self.race.get_or_insert(location);
        }
    }
}

fn edit_landed<'a>(
    landed: &'a mut FxHashMap<Location, Shared<Landed>>,
    address_map: &AddressMap,
    location: Location,
) -> &'a mut Landed {
    let initial =
        || Shared::new(Landed { pack: address_map.initial(location), releases: [None; 4] });
    landed.entry(location).or_insert_with(initial).edit()
}

/// What a load returns from a location that holds `pack`.
fn answer(from: Span, pack: Pack) -> Pack {
    Pack(std::array::from_fn(|i| pack.0[first_word(from.address) + i % from.words]))
}

fn first_word(address: Address) -> usize {
    (address % u64::from(PACK_BYTES) / 4) as usize
}
