//! A model of the copy engines, which runs the steps that [`Piece`](crate::copies::pieces::Piece) queues.
//!
//! A stream runs its steps in order, so only their interleaving is free. A copy takes two steps, and
//! brings garbage if its source changes between them. A piece's contents are a name and not bytes.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};

use allfuse_kernels::abi::copies::state;
use fastrand::Rng;

use crate::copies::{Map, SLOT_BYTES, SLOTS, Transfer};
use crate::platform::sharing::Window;
use crate::platform::{Access, Lane};
use crate::{DeviceAddress, Result};

const PAGES: Window = Window { base: 1 << 40, stride: 1 << 20, multicast: None };
const ALL_SLOTS: Window =
    Window { base: 2 << 40, stride: (SLOTS * SLOT_BYTES) as u64, multicast: None };
const INPUTS: DeviceAddress = 3 << 40;
const SCRATCH: DeviceAddress = 4 << 40;
const GARBAGE: u32 = u32::MAX;

/// A call's name, and the size of its addend in halves of a slot.
pub(crate) type Call = (u32, usize);

/// What the ranks do.
#[derive(Clone, Debug)]
pub(crate) struct Script {
    /// Each rank's calls.
    pub calls: Vec<Vec<Call>>,
    /// A rank whose host cancels its copies at some moment.
    pub cancelled: Option<u32>,
    /// Whether a rank's two lanes share one queue of the hardware.
    pub is_serial: bool,
}

/// Addresses are indices of [`State::cells`].
#[derive(Clone, Debug)]
enum Step {
    Await {
        low: usize,
        high: usize,
        least: u32,
    },
    Store(usize, u32),
    /// Waits until another thread has taken this many steps.
    After(usize, usize),
    Read {
        from: usize,
        held: usize,
    },
    Write {
        from: usize,
        held: usize,
        to: usize,
    },
    /// Reads the ranks' states as the kernel does, and unless they forbid it, checks these cells' contents.
    Accept {
        reader: usize,
        states: Vec<[usize; 2]>,
        expected: Vec<(usize, u32)>,
    },
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct State {
    positions: Vec<usize>,
    cells: Vec<u32>,
}

pub(crate) struct Model {
    script: Script,
    threads: Vec<Vec<Step>>,
    /// The rank that each thread belongs to.
    owners: Vec<u32>,
    start: State,
    indices: BTreeMap<DeviceAddress, usize>,
}

/// What a lane was asked to do: an access, or a copy to one address from another.
#[derive(Default)]
struct Recorder(RefCell<Vec<Result<Access, [DeviceAddress; 2]>>>);

impl Lane for Recorder {
    unsafe fn copy(&self, to: DeviceAddress, from: DeviceAddress, _: usize) -> Result<()> {
        self.0.borrow_mut().push(Err([to, from]));
        Ok(())
    }

    unsafe fn access(&self, accesses: &[Access]) -> Result<()> {
        self.0.borrow_mut().extend(accesses.iter().copied().map(Ok));
        Ok(())
    }
}

impl Model {
    pub(crate) fn new(script: &Script) -> Self {
        let start = State { positions: Vec::new(), cells: Vec::new() };
        let (threads, owners, indices) = Default::default();
        let mut model = Self { script: script.clone(), threads, owners, start, indices };
        (0..script.calls.len() as u32).for_each(|rank| model.add_rank(rank));
        model.start.positions = vec![0; model.threads.len()];
        model
    }

    /// Visits every state. Returns their number.
    pub(crate) fn explore(&self) -> usize {
        let (mut seen, mut stack) = (HashSet::from([self.start.clone()]), vec![self.start.clone()]);
        while let Some(state) = stack.pop() {
            let next: Vec<_> =
                (0..self.threads.len()).filter_map(|it| self.step(&state, it)).collect();
            if next.is_empty() {
                self.check_end(&state);
            }
            stack.extend(next.into_iter().filter(|next| seen.insert(next.clone())));
        }
        seen.len()
    }

    /// Runs one schedule, in which a thread mostly goes on until it has to wait.
    pub(crate) fn walk(&self, rng: &mut Rng) {
        let (mut state, mut order) = (self.start.clone(), Vec::from_iter(0..self.threads.len()));
        let patience = 1 << rng.u32(..8);
        while let Some(next) = order.iter().find_map(|&thread| self.step(&state, thread)) {
            state = next;
            if rng.u32(..patience) == 0 {
                rng.shuffle(&mut order);
            }
        }
        self.check_end(&state);
    }

    fn map(&self, rank: u32) -> Map {
        Map { pages: PAGES, rank, world_size: self.script.calls.len() as u32 }
    }

    fn add_rank(&mut self, rank: u32) {
        let (map, sender) = (self.map(rank), self.threads.len());
        let receiver = sender + usize::from(!self.script.is_serial);
        self.threads.resize(receiver + 1, Vec::new());
        map.resetting().for_each(|(at, value)| self.set(at, value));
        for (index, (name, slots)) in
            self.script.calls[rank as usize].clone().into_iter().enumerate()
        {
            let (own, bytes) =
                (u64::from(rank) << 34 | (index as u64) << 28, slots * SLOT_BYTES / 2);
            let transfer =
                Transfer { name, from: INPUTS + own, to: SCRATCH + own, states: 0, bytes };
            let mut expected = Vec::new();
            for (number, piece) in (0..).zip(transfer.pieces()) {
                let (contents, lane) =
                    (|rank: u32| name << 16 | rank << 8 | number, Recorder::default());
                // SAFETY: the recorder touches no memory.
                unsafe { piece.send(&lane, map, ALL_SLOTS) }.unwrap();
                let input = lane.0.borrow().iter().find_map(|step| step.err()).unwrap()[1];
                self.set(input, contents(rank));
                self.queue(sender, &lane);
                let sent = Step::After(sender, self.threads[sender].len());
                self.threads[receiver].push(sent);
                // SAFETY: as above.
                unsafe { piece.receive(&lane, map, ALL_SLOTS) }.unwrap();
                for (slot, peer) in (0..).zip(map.peers()) {
                    let to = transfer.to + slot * bytes as u64 + (input - transfer.from);
                    expected.push((self.index(to), contents(peer)));
                }
                if let Some(states) = self.queue(receiver, &lane) {
                    let (reader, expected) = (rank as usize, std::mem::take(&mut expected));
                    self.threads[receiver].push(Step::Accept { reader, states, expected });
                }
            }
            assert!(expected.is_empty(), "the states were not copied after the last piece");
        }
        if self.script.cancelled == Some(rank) {
            let stores = map.cancelling().map(|(at, value)| Step::Store(self.index(at), value));
            let stores = stores.collect();
            self.threads.push(stores);
        }
        self.owners.resize(self.threads.len(), rank);
    }

    /// Moves what a lane has recorded to a thread. Returns the states' cells if it copies those.
    fn queue(&mut self, thread: usize, lane: &Recorder) -> Option<Vec<[usize; 2]>> {
        let (map, held) = (self.map(0), self.index(thread as u64));
        for recorded in lane.0.take() {
            let steps = match recorded {
                Ok(Access::Await(at, least)) => {
                    vec![Step::Await { low: self.index(at), high: self.index(at + 4), least }]
                }
                // Only the host reads these words, to time the waits.
                Ok(Access::Store(at, _)) if Map::is_progress(at % PAGES.stride) => Vec::new(),
                Ok(Access::Store(at, value)) => vec![Step::Store(self.index(at), value)],
                Err([_, from]) if from == map.state(0, 0) => {
                    let words = [state::IS_CANCELLED, state::HAS_SENT];
                    let of_rank = |rank| words.map(|word| self.index(map.state(rank, word)));
                    return Some((0..map.world_size).map(of_rank).collect());
                }
                Err([to, from]) => {
                    let (to, from) = (self.index(to), self.index(from));
                    vec![
                        Step::Store(to, GARBAGE),
                        Step::Read { from, held },
                        Step::Write { from, held, to },
                    ]
                }
            };
            self.threads[thread].extend(steps);
        }
        None
    }

    fn index(&mut self, at: DeviceAddress) -> usize {
        *self.indices.entry(at).or_insert_with(|| {
            self.start.cells.push(0);
            self.start.cells.len() - 1
        })
    }

    fn set(&mut self, at: DeviceAddress, value: u32) {
        let index = self.index(at);
        self.start.cells[index] = value;
    }

    /// The state after a thread's next step, unless that has to wait.
    fn step(&self, state: &State, thread: usize) -> Option<State> {
        let (step, cells) = (self.threads[thread].get(state.positions[thread])?, &state.cells);
        let stores = match *step {
            Step::Await { low, high, least } => {
                (cells[low] >= least || cells[high] != 0).then(Vec::new)?
            }
            Step::After(other, steps) => (state.positions[other] >= steps).then(Vec::new)?,
            Step::Store(at, value) => vec![(at, value)],
            Step::Read { from, held } => vec![(held, cells[from])],
            Step::Write { from, held, to } => {
                vec![
                    (to, if cells[held] == cells[from] { cells[held] } else { GARBAGE }),
                    (held, 0),
                ]
            }
            Step::Accept { reader, ref states, ref expected } => {
                let is_spoiled = states.iter().enumerate().any(|(rank, &[cancelled, sent])| {
                    state::may_spoil(cells[cancelled] != 0, cells[sent] != 0, rank == reader)
                });
                let is_right = expected.iter().all(|&(at, contents)| cells[at] == contents);
                assert!(
                    is_spoiled || is_right,
                    "rank {reader} adds a wrong piece in {:?}",
                    self.script
                );
                // Forgetting the scratch merges states that differ in nothing else.
                expected.iter().map(|&(at, _)| (at, 0)).collect()
            }
        };
        let mut next = state.clone();
        next.positions[thread] += 1;
        stores.into_iter().for_each(|(at, value)| next.cells[at] = value);
        Some(next)
    }

    /// Ranks that agree must all end, and a cancelled rank must end whatever its peers do.
    fn check_end(&self, state: &State) {
        let Script { calls, cancelled, .. } = &self.script;
        let is_healthy = cancelled.is_none() && calls.iter().all(|own| *own == calls[0]);
        for (thread, steps) in self.threads.iter().enumerate() {
            let must_end = is_healthy || *cancelled == Some(self.owners[thread]);
            let has_ended = state.positions[thread] == steps.len();
            assert!(has_ended || !must_end, "a lane waits for ever in {:?}", self.script);
        }
    }
}
