//! What a thread asks of the world outside its cluster: memory, the clock and neighbouring launches.

use allfuse_kernels::abi::{Address, Pack};
use allfuse_kernels::hardware::SharedOffset;

/// A request that reads is answered with its words at the front of a pack. Every strong access is
/// taken to be at system scope.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Request {
    /// A load of up to four words.
    Load(Span, Order),
    /// A store of the pack's first words.
    Store(Span, Pack, Order),
    /// A weak store. Other threads may store the word's other bytes.
    StoreByte(Address, u8),
    /// A relaxed store to every rank.
    Multicast(Address, Pack),
    /// A relaxed atomic addition of 1, which returns the old word.
    Increment(Address),
    /// A relaxed atomic exchange, which returns the old word.
    CompareAndSwap {
        /// The word's address.
        at: Address,
        /// The exchange takes place only if the word has this value.
        expected: u32,
        /// The value to store.
        new: u32,
    },
    /// A hint to the cache, whose addresses must still be valid.
    Prefetch(Span),
    /// An acquire and release fence.
    Fence,
    /// Completes the earlier stores to this GPU's own memory.
    FenceOnGpu,
    /// A store to the shared memory of a block of the cluster.
    StoreAsync(AsyncStore),
    /// Asks for the time in nanoseconds, as [`pack_of`] packs it.
    Clock,
    /// Says that a poll has failed.
    Spin,
    /// Waits until the stream's previous launch has ended.
    WaitForPreviousGrid,
    /// Lets the stream's next launch start.
    ReleaseNextGrid,
}

impl Request {
    /// The words that the answer holds.
    pub fn reads(self) -> Option<Span> {
        match self {
            Self::Load(from, _) => Some(from),
            Self::Increment(at) | Self::CompareAndSwap { at, .. } => Some(Span::word(at)),
            _ => None,
        }
    }

    /// Whether this is a store to global memory.
    pub fn writes(self) -> bool {
        matches!(self, Self::Store(..) | Self::StoreByte(..) | Self::Multicast(..))
    }
}

/// Adjacent words of global memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// The first word's address.
    pub address: Address,
    /// The number of words.
    pub words: usize,
}

impl Span {
    /// One word.
    pub const fn word(address: Address) -> Self {
        Self { address, words: 1 }
    }

    /// Four words.
    pub const fn pack(address: Address) -> Self {
        Self { address, words: 4 }
    }

    /// Panics where a GPU would fault: an access must be aligned to its size.
    pub fn check_alignment(self) {
        let Self { address, words } = self;
        assert!(address.is_multiple_of(4 * words as u64), "a misaligned access at {address:#x}");
    }
}

/// The PTX memory model's qualifiers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    /// An ordinary access, which must not race with a store.
    Weak,
    /// Each word is atomic, and orders nothing else.
    Relaxed,
    /// Relaxed, and one access of 64 bits: its two words are never seen apart.
    RelaxedU64,
    /// Each word is atomic, and the thread's later accesses come after it.
    Acquire,
}

/// A word on its way to a block of the same cluster.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AsyncStore {
    /// The block's index in the cluster.
    pub block: u32,
    /// Where the word goes in that block's shared memory.
    pub to: SharedOffset,
    /// The value to store.
    pub word: u32,
    /// The mbarrier of that block which counts the word.
    pub mbarrier: SharedOffset,
}

/// A pack whose first two words hold the value.
pub fn pack_of(value: u64) -> Pack {
    Pack(bytemuck::cast([value, 0]))
}

pub(crate) fn u64_of(Pack([low, high, ..]): Pack) -> u64 {
    bytemuck::cast([low, high])
}
