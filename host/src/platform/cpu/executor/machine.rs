//! What lies outside a cluster: global memory, the clock and the neighbouring launches.

use allfuse_kernels::abi::{Address, Pack};
use allfuse_kernels::hardware::SharedOffset;

use super::thread::ThreadState;

/// Answers the threads' requests. Everything else of the emulation is the same on every machine.
pub(crate) trait Machine: Sized + 'static {
    /// How many failed polls are worth one look at the clock.
    const POLLS_PER_CHECK: u32;
    /// Whether a warp polls until all its lanes have succeeded, as on a GPU.
    const POLLS_BY_WARP: bool;

    /// Returns the words that were read, if any, at the front of a pack.
    ///
    /// # Safety
    /// As for the method of `Thread` that makes the request.
    unsafe fn perform(state: &ThreadState<Self>, request: Request) -> Pack;
}

/// Every strong access is taken to be at system scope.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Request {
    Load(Span, Order),
    Store(Span, Pack, Order),
    /// A weak store. Other threads may store the word's other bytes.
    StoreByte(Address, u8),
    Multicast(Address, Pack),
    FetchAdd(Address, u32),
    CompareAndSwap {
        at: Address,
        expected: u32,
        new: u32,
    },
    Prefetch(Span),
    Fence,
    /// Completes the earlier stores to this GPU's own memory.
    FenceOnGpu,
    StoreAsync(AsyncStore),
    Clock,
    Spin,
    WaitForPreviousGrid,
    ReleaseNextGrid,
}

/// Adjacent words of global memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Span {
    pub address: Address,
    pub words: usize,
}

impl Span {
    pub(crate) const fn word(address: Address) -> Self {
        Self { address, words: 1 }
    }

    pub(crate) const fn pack(address: Address) -> Self {
        Self { address, words: 4 }
    }

    pub(crate) fn check_alignment(self) {
        let Self { address, words } = self;
        assert!(address.is_multiple_of(4 * words as u64), "a misaligned access at {address:#x}");
    }
}

/// The PTX memory model's qualifiers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Order {
    Weak,
    Relaxed,
    /// Relaxed, and one access of 64 bits: its two words are never seen apart.
    RelaxedU64,
    Acquire,
}

/// A word on its way to a block of the same cluster.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AsyncStore {
    pub block: u32,
    pub to: SharedOffset,
    pub word: u32,
    pub mbarrier: SharedOffset,
}

/// The answer to [`Request::Clock`].
pub(crate) fn time(ns: u64) -> Pack {
    Pack(bytemuck::cast([ns, 0]))
}
