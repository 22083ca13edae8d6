//! The state that the threads of a warp, a block and a cluster share.

use std::cell::{Cell, OnceCell};
use std::ptr::NonNull;
use std::rc::Rc;

use allfuse_kernels::abi::layout::shared;
use allfuse_kernels::abi::{Constants, Pack, WARP_SIZE};
use allfuse_kernels::hardware::BARRIERS;

use crate::grid::Grid;
use crate::request::{AsyncStore, Request};

/// What shared memory holds before a kernel writes it: a NaN, but not the sentinel.
const UNINITIALISED: u32 = 0x7FDE_ADBF;

/// Why a thread has yielded.
#[derive(Clone, Copy)]
pub(crate) enum Wait {
    Nothing,
    /// For something outside the cluster, which only the machine knows about.
    Poll,
    /// For a counter of the thread's cluster to differ from a value.
    Change(NonNull<Cell<u32>>, u32),
}

impl Wait {
    pub(crate) fn is_over(self) -> bool {
        match self {
            Self::Nothing => true,
            Self::Poll => false,
            // SAFETY: the waiting thread keeps its cluster alive.
            Self::Change(counter, old) => unsafe { counter.as_ref() }.get() != old,
        }
    }
}

/// Answers the threads' requests. The rest of the emulation is the same on both machines.
pub(crate) enum Machine {
    Native(Rc<Grid>),
    /// Passes one request at a time to the verifier, and its answer back.
    Stepped {
        request: Cell<Option<Request>>,
        answer: Cell<Pack>,
    },
}

pub(crate) struct Cluster {
    pub machine: Machine,
    pub constants: Constants,
    pub index: u32,
    pub barrier: Barrier,
    pub blocks: Vec<Block>,
    /// For each thread, in the order of their blocks.
    pub passed: Vec<Cell<Passed>>,
}

impl Cluster {
    pub(crate) fn new(
        machine: Machine,
        constants: Constants,
        index: u32,
        cluster_size: u32,
        block_threads: u32,
    ) -> Self {
        let barrier = Barrier::new(cluster_size * block_threads);
        let block = |_| Block::new(block_threads, shared::bytes(constants));
        let blocks = (0..cluster_size).map(block).collect();
        let passed = vec![Cell::default(); barrier.threads as usize];
        Self { machine, constants, index, barrier, blocks, passed }
    }

    pub(crate) fn deliver(&self, store: AsyncStore) {
        let block = &self.blocks[store.block as usize];
        assert!(block.exited.get() < block.threads, "a store to a block that has exited");
        block.word(store.to).set(store.word);
        block.mbarrier(store.mbarrier).complete(4);
    }
}

pub(crate) struct Block {
    pub threads: u32,
    /// A barrier's first use fixes how many threads it waits for.
    barriers: [OnceCell<Barrier>; BARRIERS as usize],
    pub warps: Vec<Warp>,
    pub shared: Vec<Cell<u32>>,
    pub exited: Cell<u32>,
}

impl Block {
    fn new(threads: u32, shared_bytes: u32) -> Self {
        let warp = |_| Warp { barrier: Barrier::new(WARP_SIZE), values: Default::default() };
        Self {
            threads,
            barriers: Default::default(),
            warps: (0..threads / WARP_SIZE).map(warp).collect(),
            shared: vec![Cell::new(UNINITIALISED); shared_bytes as usize / size_of::<u32>()],
            exited: Cell::new(0),
        }
    }

    pub(crate) fn barrier(&self, id: u32, threads: u32) -> &Barrier {
        let barrier = self.barriers[id as usize].get_or_init(|| Barrier::new(threads));
        assert_eq!(barrier.threads, threads, "two thread counts mixed at one barrier");
        barrier
    }

    pub(crate) fn word(&self, offset: u32) -> &Cell<u32> {
        &self.shared[offset as usize / size_of::<u32>()]
    }

    pub(crate) fn mbarrier(&self, offset: u32) -> Mbarrier<'_> {
        Mbarrier { phase: self.word(offset), pending: self.word(offset + 4) }
    }
}

/// How many barriers a thread has passed. The verifier tells from these which accesses are ordered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Passed {
    /// Barriers of the whole block. The data warps' own barrier guards only shared memory, so it
    /// is not counted.
    pub barriers: u16,
    /// Barriers of the thread's warp.
    pub warp_syncs: u16,
}

pub(crate) struct Warp {
    pub barrier: Barrier,
    /// Shuffles alternate between two sets, as a lane can be one ahead of another.
    pub values: [[Cell<u32>; WARP_SIZE as usize]; 2],
}

/// The instruction by which a thread arrives at a barrier. All its threads must use the same one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum BarrierKind {
    #[default]
    Sync,
    Vote,
    Shuffle,
}

/// A barrier for a fixed number of threads that also combines their votes.
#[derive(Default)]
pub(crate) struct Barrier {
    pub threads: u32,
    arrived: Cell<u32>,
    kind: Cell<BarrierKind>,
    votes: Cell<u32>,
    pub generation: Cell<u32>,
    /// The union of the last generation's votes.
    pub result: Cell<u32>,
}

impl Barrier {
    fn new(threads: u32) -> Self {
        Self { threads, ..Self::default() }
    }

    /// Whether the next thread to arrive is the last, and none of the others has voted.
    pub(crate) fn lacks_one_and_has_no_vote(&self) -> bool {
        self.arrived.get() + 1 == self.threads && self.votes.get() == 0
    }

    /// Returns the generation that the thread has joined.
    pub(crate) fn arrive(&self, kind: BarrierKind, vote: u32) -> u32 {
        let others = self.kind.replace(kind);
        assert!(
            others == kind || self.arrived.get() == 0,
            "{kind:?} and {others:?} mixed at one barrier"
        );
        let generation = self.generation.get();
        self.votes.update(|votes| votes | vote);
        self.arrived.update(|arrived| arrived + 1);
        if self.arrived.get() == self.threads {
            self.arrived.set(0);
            self.result.set(self.votes.take());
            self.generation.set(generation.wrapping_add(1));
        }
        generation
    }
}

/// An mbarrier in two words of shared memory.
pub(crate) struct Mbarrier<'a> {
    pub phase: &'a Cell<u32>,
    /// The bytes still due, which may be negative, plus `UNANNOUNCED` until they are announced.
    pending: &'a Cell<u32>,
}

impl Mbarrier<'_> {
    const UNANNOUNCED: u32 = 1 << 30;

    pub(crate) fn init(&self) {
        self.phase.set(0);
        self.pending.set(Self::UNANNOUNCED);
    }

    pub(crate) fn expect(&self, bytes: u32) {
        self.complete(Self::UNANNOUNCED - bytes);
    }

    pub(crate) fn complete(&self, bytes: u32) {
        assert!(self.phase.get() < 2, "an mbarrier was used before it was initialised");
        let pending = self.pending.get().checked_sub(bytes);
        self.pending.set(pending.expect("an mbarrier's bytes were announced twice in one phase"));
        if self.pending.get() == 0 {
            self.phase.update(|phase| phase ^ 1);
            self.pending.set(Self::UNANNOUNCED);
        }
    }
}
