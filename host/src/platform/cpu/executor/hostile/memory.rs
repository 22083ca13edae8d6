//! Global memory in which a store is *in flight* until something makes it land, word by word.
//!
//! The driver may land any word at any time. The model itself lands a word only where it must:
//!
//! - before another access to it that the store [precedes](Author::precedes), except that a plain
//!   access does not wait for a multicast store, whose address is an alias;
//! - when a release pattern that follows the store synchronises with an acquire pattern;
//! - at the end of its kernel or a release at GPU scope, if it is a plain store to that GPU's memory;
//! - at its own thread's next fence, if it raises an alarm. That stands in for the acquiring fence
//!   that a reader of registered memory goes without.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::rc::Rc;

use allfuse_kernels::hardware::Address;
use allfuse_kernels::pack::{PACK_BYTES, Pack};
use rustc_hash::FxHashMap;

use super::super::machine::{Order, Request, Span};
use super::atlas::{Atlas, Line};

/// A bit for each word of a line.
pub(super) type Words = u8;
pub(super) const ALL_WORDS: Words = 0b1111;

pub(super) fn each_of(words: Words) -> impl Iterator<Item = usize> {
    (0..4).filter(move |word| words >> word & 1 != 0)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct LaunchId {
    pub rank: u8,
    pub stream: u8,
    /// Its place on the stream.
    pub index: u16,
}

/// A thread, at a point of its program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Author {
    pub launch: LaunchId,
    pub block: u16,
    thread: u16,
    /// How many of its block's barriers it has passed.
    pub barriers: u16,
    fences: u16,
    barriers_at_last_fence: u16,
}

impl Author {
    pub(super) fn new(launch: LaunchId, block: u32, thread: u32) -> Self {
        let (block, thread) = (block as u16, thread as u16);
        Self { launch, block, thread, barriers: 0, fences: 0, barriers_at_last_fence: 0 }
    }

    pub(super) fn rank(self) -> usize {
        self.launch.rank.into()
    }

    pub(super) fn pass_fence(&mut self) {
        self.fences += 1;
        self.barriers_at_last_fence = self.barriers;
    }

    fn last_fence(self) -> Option<Self> {
        let fences = self.fences.checked_sub(1)?;
        Some(Self { fences, barriers: self.barriers_at_last_fence, ..self })
    }

    /// By program order, a barrier of their block, or the order of launches on a stream.
    fn precedes(self, later: Self) -> bool {
        let (own, other) = (self.launch, later.launch);
        if own != other {
            return (own.rank, own.stream) == (other.rank, other.stream) && own.index < other.index;
        }
        let in_program_order = self.thread == later.thread && self.fences <= later.fences;
        self.block == later.block && (in_program_order || self.barriers < later.barriers)
    }

    fn is_thread(self, other: Self) -> bool {
        (self.launch, self.block, self.thread) == (other.launch, other.block, other.thread)
    }
}

/// The words of a store that have not landed.
#[derive(Clone, Copy, Debug, Hash)]
pub(super) struct Flight {
    pub line: Line,
    pub words: Words,
    pub pack: Pack,
    pub author: Author,
    pub order: Order,
    pub is_multicast: bool,
}

impl Flight {
    fn lands_before(&self, access: Author, is_multicast: bool) -> bool {
        self.author.precedes(access) && (is_multicast || !self.is_multicast)
    }
}

#[derive(Clone, Copy, Hash)]
struct Landed {
    pack: Pack,
    /// The fence that each word's store followed.
    releases: [Option<Author>; 4],
}

#[derive(Clone)]
pub(super) struct Memory {
    pub atlas: Rc<Atlas>,
    landed: FxHashMap<Line, Landed>,
    flights: FxHashMap<Line, Vec<Flight>>,
    /// Threads, and the releases that their next fence acquires.
    observed: Vec<(Author, Author)>,
    /// The stores issued since the driver last emptied this.
    pub issued: Vec<Flight>,
    /// The lines written since the driver last emptied this.
    pub changed: Vec<Line>,
    /// The first line with two writes to one word that could land in either order.
    pub race: Option<Line>,
}

impl Memory {
    pub(super) fn new(atlas: Atlas) -> Self {
        let (landed, flights, observed, issued, changed) = Default::default();
        Self { atlas: Rc::new(atlas), landed, flights, observed, issued, changed, race: None }
    }

    /// Performs a request if it concerns memory, and returns its answer.
    pub(super) fn perform(&mut self, author: Author, request: Request) -> Pack {
        match request {
            Request::Load(from, order) => return self.load(author, from, order),
            Request::FetchAdd(at, addend) => return self.fetch_add(author, at, addend),
            Request::Store(to, mut pack, order) => {
                pack.0.rotate_right(first_word(to.address));
                let (line, words) = self.locate(author, to, true);
                self.issue(Flight { line, words, pack, author, order, is_multicast: false });
            }
            Request::Multicast(to, pack) => {
                Span::pack(to).check_alignment();
                let lines: Vec<_> = self.atlas.members(author.rank(), to).collect();
                assert!(!lines.is_empty(), "a multicast store to {to:#x}, no multicast address");
                let (words, order) = (ALL_WORDS, Order::Relaxed);
                for line in lines {
                    self.issue(Flight { line, words, pack, author, order, is_multicast: true });
                }
            }
            Request::StoreByte(..) => panic!("the model has no stores of less than a word"),
            Request::Prefetch(from) => _ = self.atlas.locate(author.rank(), from, false),
            Request::Fence => {
                let own = self.observed.extract_if(.., |(reader, _)| reader.is_thread(author));
                own.collect::<Vec<_>>().into_iter().for_each(|(_, release)| self.acquire(release));
                let atlas = Rc::clone(&self.atlas);
                self.land_all(|it| it.author.is_thread(author) && atlas.is_alarm(it.line));
            }
            Request::FenceOnGpu => self.land_local(|store| store.precedes(author)),
            _ => {}
        }
        Pack::ZERO
    }

    pub(super) fn locate(&self, author: Author, span: Span, writes: bool) -> (Line, Words) {
        span.check_alignment();
        let words = (ALL_WORDS >> (4 - span.words)) << first_word(span.address);
        (self.atlas.locate(author.rank(), span, writes), words)
    }

    /// What has landed.
    pub(super) fn peek(&self, line: Line) -> Pack {
        self.landed.get(&line).map_or_else(|| self.atlas.initial(line), |landed| landed.pack)
    }

    /// What has landed in a rank's tensor or host page.
    pub(super) fn read(&self, rank: usize, start: Address, bytes: usize) -> Vec<u32> {
        let word = |at| self.peek(self.atlas.locate(rank, Span::word(at), false)).0[first_word(at)];
        (start..start + bytes as u64).step_by(size_of::<u32>()).map(word).collect()
    }

    /// Lands those of these words that are in flight in a store that `chooses` picks.
    pub(super) fn land(&mut self, line: Line, words: Words, chooses: impl Fn(&Flight) -> bool) {
        let Some(flights) = self.flights.get_mut(&line) else { return };
        flights.retain_mut(|flight| {
            if flight.words & words != 0 && chooses(flight) {
                let fresh = || Landed { pack: self.atlas.initial(line), releases: [None; 4] };
                let landed = self.landed.entry(line).or_insert_with(fresh);
                let release = flight.author.last_fence().filter(|_| flight.order != Order::Weak);
                for word in each_of(flight.words & words) {
                    (landed.pack.0[word], landed.releases[word]) = (flight.pack.0[word], release);
                }
                flight.words &= !words;
                self.changed.push(line);
            }
            flight.words != 0
        });
        if flights.is_empty() {
            self.flights.remove(&line);
        }
    }

    /// What `reader` finds if as little as possible has landed, and if everything has.
    pub(super) fn extremes(&self, reader: Author, from: Span) -> [Pack; 2] {
        let (line, _) = self.locate(reader, from, false);
        let [mut old, mut new] = [self.peek(line); 2];
        for flight in self.flights.get(&line).into_iter().flatten() {
            for word in each_of(flight.words) {
                new.0[word] = flight.pack.0[word];
                if flight.lands_before(reader, false) {
                    old.0[word] = flight.pack.0[word];
                }
            }
        }
        [old, new].map(|pack| answer(from, pack))
    }

    /// Ends a kernel.
    pub(super) fn retire(&mut self, launch: LaunchId) {
        self.land_local(|store| store.launch == launch);
        self.observed.retain(|(reader, _)| reader.launch != launch);
    }

    /// The same for equal memories, whatever the order of the steps that led to them.
    pub(super) fn fingerprint(&self) -> u64 {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let landed = self.landed.iter().map(|line| hasher.hash_one(line));
        let flights = self.flights.values().flatten().map(|flight| hasher.hash_one(flight));
        let observed = self.observed.iter().map(|pair| hasher.hash_one(pair));
        landed.chain(flights).chain(observed).fold(0, u64::wrapping_add)
    }

    fn issue(&mut self, flight: Flight) {
        let Flight { line, words, author, .. } = flight;
        self.land(line, words, |earlier| earlier.lands_before(author, flight.is_multicast));
        self.note_race(line, words);
        self.flights.entry(line).or_default().push(flight);
        self.issued.push(flight);
    }

    fn load(&mut self, author: Author, from: Span, order: Order) -> Pack {
        let (line, words) = self.locate(author, from, false);
        self.land(line, words, |flight| flight.lands_before(author, false));
        let Some(&Landed { pack, releases }) = self.landed.get(&line) else {
            return answer(from, self.atlas.initial(line));
        };
        let mut releases: Vec<_> = each_of(words).filter_map(|word| releases[word]).collect();
        releases.dedup();
        for release in releases {
            match order {
                Order::Acquire => self.acquire(release),
                Order::Relaxed => self.observed.push((author, release)),
                Order::Weak => {}
            }
        }
        answer(from, pack)
    }

    fn fetch_add(&mut self, author: Author, at: Address, addend: u32) -> Pack {
        let old = self.load(author, Span::word(at), Order::Relaxed);
        let (line, words) = self.locate(author, Span::word(at), true);
        self.note_race(line, words);
        let fresh = || Landed { pack: self.atlas.initial(line), releases: [None; 4] };
        let landed = self.landed.entry(line).or_insert_with(fresh);
        landed.pack.0[first_word(at)] = old.0[0].wrapping_add(addend);
        self.changed.push(line);
        old
    }

    fn acquire(&mut self, release: Author) {
        self.land_all(|flight| flight.author.precedes(release));
    }

    /// Lands plain stores to their own GPU's memory.
    fn land_local(&mut self, chooses: impl Fn(Author) -> bool) {
        let atlas = Rc::clone(&self.atlas);
        self.land_all(|&Flight { line, author, is_multicast, .. }| {
            chooses(author) && !is_multicast && atlas.home(line) == author.rank()
        });
    }

    fn land_all(&mut self, chooses: impl Fn(&Flight) -> bool) {
        let chosen = self.flights.values().flatten().filter(|flight| chooses(flight));
        for line in chosen.map(|flight| flight.line).collect::<Vec<_>>() {
            self.land(line, ALL_WORDS, &chooses);
        }
    }

    fn note_race(&mut self, line: Line, words: Words) {
        if self.flights.get(&line).into_iter().flatten().any(|other| other.words & words != 0) {
            self.race.get_or_insert(line);
        }
    }
}

/// What a load returns from a line that holds `pack`.
fn answer(from: Span, pack: Pack) -> Pack {
    if from.words == 1 { Pack([pack.0[first_word(from.address)]; 4]) } else { pack }
}

fn first_word(address: Address) -> usize {
    (address % u64::from(PACK_BYTES) / 4) as usize
}
