//! The state that the threads of a warp, a block, a cluster and a grid share.

use std::cell::{Cell, OnceCell};
use std::ptr::NonNull;
use std::rc::Rc;

use allfuse_kernels::hardware::{Address, WARP_SIZE};
use allfuse_kernels::layout::shared;

use crate::platform::LaunchShape;

/// What shared memory holds before a kernel writes it: a NaN, but not the sentinel.
const UNINITIALISED: u32 = 0x7FDE_ADBF;

/// Why a thread has yielded.
#[derive(Clone, Copy)]
pub(super) enum Wait {
    Nothing,
    /// A poll of global memory or of the clock failed.
    Poll,
    /// For a counter of the thread's cluster to differ from a value.
    Change(NonNull<Cell<u32>>, u32),
}

impl Wait {
    pub(super) fn is_over(self) -> bool {
        match self {
            Self::Nothing => true,
            Self::Poll => false,
            // SAFETY: the waiting thread keeps its cluster alive.
            Self::Change(counter, old) => unsafe { counter.as_ref() }.get() != old,
        }
    }

    pub(super) fn is_poll(self) -> bool {
        matches!(self, Self::Poll)
    }
}

#[derive(Default)]
pub(super) struct Grid {
    progress: Cell<bool>,
    /// Where the multicast window starts, and where each member's does.
    pub multicast: OnceCell<(Address, Vec<Address>)>,
}

impl Grid {
    pub(super) fn note_progress(&self) {
        self.progress.set(true);
    }

    pub(super) fn take_progress(&self) -> bool {
        self.progress.take()
    }
}

pub(super) struct Cluster {
    pub grid: Rc<Grid>,
    pub index: u32,
    pub barrier: Barrier,
    pub blocks: Vec<Block>,
}

impl Cluster {
    pub(super) fn new(grid: &Rc<Grid>, index: u32, shape: LaunchShape) -> Self {
        let barrier = Barrier::new(shape.cluster_size * shape.block_threads);
        let blocks = (0..shape.cluster_size).map(|_| Block::new(shape.block_threads)).collect();
        Self { grid: Rc::clone(grid), index, barrier, blocks }
    }
}

pub(super) struct Block {
    pub barrier: Barrier,
    pub warps: Vec<Warp>,
    pub shared: Vec<Cell<u32>>,
    pub exited: Cell<u32>,
}

impl Block {
    fn new(threads: u32) -> Self {
        let warp = |_| Warp { barrier: Barrier::new(WARP_SIZE), values: Default::default() };
        Self {
            barrier: Barrier::new(threads),
            warps: (0..threads / WARP_SIZE).map(warp).collect(),
            shared: vec![Cell::new(UNINITIALISED); shared::BYTES as usize / size_of::<u32>()],
            exited: Cell::new(0),
        }
    }

    pub(super) fn word(&self, offset: u32) -> &Cell<u32> {
        &self.shared[offset as usize / size_of::<u32>()]
    }

    pub(super) fn mbarrier(&self, offset: u32) -> Mbarrier<'_> {
        Mbarrier { phase: self.word(offset), pending: self.word(offset + 4) }
    }
}

pub(super) struct Warp {
    pub barrier: Barrier,
    /// Shuffles alternate between two sets, as a lane can be one ahead of another.
    pub values: [[Cell<u32>; WARP_SIZE as usize]; 2],
}

/// A meeting of a fixed number of threads that also combines their votes.
pub(super) struct Barrier {
    pub threads: u32,
    arrived: Cell<u32>,
    votes: Cell<u32>,
    pub generation: Cell<u32>,
    /// The union of the last generation's votes.
    pub result: Cell<u32>,
}

impl Barrier {
    fn new(threads: u32) -> Self {
        let [arrived, votes, generation, result] = Default::default();
        Self { threads, arrived, votes, generation, result }
    }

    /// Returns the generation that the thread has joined.
    pub(super) fn arrive(&self, vote: u32) -> u32 {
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
pub(super) struct Mbarrier<'a> {
    pub phase: &'a Cell<u32>,
    /// The bytes still due, which may be negative, plus `UNANNOUNCED` until they are announced.
    pending: &'a Cell<u32>,
}

impl Mbarrier<'_> {
    const UNANNOUNCED: u32 = 1 << 30;

    pub(super) fn init(&self) {
        self.phase.set(0);
        self.pending.set(Self::UNANNOUNCED);
    }

    pub(super) fn expect(&self, bytes: u32) {
        self.complete(Self::UNANNOUNCED - bytes);
    }

    pub(super) fn complete(&self, bytes: u32) {
        assert!(self.phase.get() < 2, "an mbarrier was used before it was initialised");
        self.pending.update(|pending| pending - bytes);
        if self.pending.get() == 0 {
            self.phase.update(|phase| phase ^ 1);
            self.pending.set(Self::UNANNOUNCED);
        }
    }
}
