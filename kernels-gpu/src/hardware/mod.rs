//! Every operation that the kernels ask of the hardware.
//!
//! `ptx` implements them as inline PTX; `allfuse-emulator` runs them on the CPU. Names give the
//! ordering and scope that the PTX memory model defines.

mod element;
#[cfg(not(target_arch = "nvptx64"))]
mod prune;
#[cfg(target_arch = "nvptx64")]
pub(crate) mod ptx;
mod reference;
#[cfg(not(target_arch = "nvptx64"))]
pub mod specialize;
pub mod stand_ins;

pub use element::{Bf16, Element, ElementKind, F16, F32};
pub(crate) use reference::Ref;

use crate::abi::{Address, Constants, Divisor, Pack};

/// The address of an access, and a predicate that says whether it happens. Unlike a branch, a
/// predicate lets the accesses around it overlap.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// Meaningless unless `enabled`.
    pub address: Address,
    /// Whether the access happens.
    pub enabled: bool,
}

impl Target {
    /// An access that happens if `enabled`.
    pub const fn when(enabled: bool, address: Address) -> Self {
        Self { address, enabled }
    }

    /// An access that always happens.
    pub const fn at(address: Address) -> Self {
        Self::when(true, address)
    }

    /// This access, which then happens only if `enabled` too.
    pub const fn only_if(self, enabled: bool) -> Self {
        Self::when(self.enabled & enabled, self.address)
    }
}

/// An offset into the block's shared memory.
pub type SharedOffset = u32;

/// The number of barriers that a block has for [`Thread::barrier`].
pub const BARRIERS: u32 = 3;

/// Marks a branch that is seldom taken, so that its code is moved off the hot path. Between GEMMs
/// the instructions are in no cache, and every jump over some costs a trip to memory.
#[cold]
pub(crate) fn rarely() {}

/// One thread of a running kernel.
///
/// Every method that takes an [`Address`] or a [`Target`] is unsafe for one reason: the address
/// must be aligned for the access, and lie in memory that the launch may read or write as asked.
#[allow(clippy::missing_safety_doc, reason = "stated once, above")]
pub trait Thread: Copy {
    /// How many failed polls are worth one look at the clock.
    const POLLS_PER_CHECK: u32;

    /// The thread's index in its block.
    fn thread_idx(self) -> u32;
    /// The cluster's index in the grid: `blockIdx.y`.
    fn cluster_idx(self) -> u32;
    /// The block's index in its cluster, which spans the grid's width: `blockIdx.x`.
    fn block_in_cluster(self) -> u32;
    /// What the kernel was loaded for. To the driver's compiler these are constants.
    fn constants(self) -> Constants;
    /// Returns `value`, which must be the same in every lane, so that the assembler knows that and
    /// computes it just once. The whole warp takes part.
    fn uniform(self, value: u32) -> u32;
    /// Returns `value`, hiding from the compiler how it was computed.
    fn opaque(self, value: u64) -> u64;
    /// Makes the compiler compute `value` by this point, instead of where it is used, to move
    /// arithmetic from after a wait to before it.
    fn compute_now(self, value: u64);

    /// The value at `offset` in `args`, which is the kernel's whole parameter. Indexing that at run time
    /// would copy all of it to local memory.
    ///
    /// # Safety
    /// A `V` lies there, and its type is aligned to a pack.
    unsafe fn load_argument<A, V: Copy>(self, args: &A, offset: u32) -> V {
        // SAFETY: the caller's promise.
        unsafe { core::ptr::from_ref(args).byte_add(offset as usize).cast::<V>().read() }
    }

    /// Nanoseconds of real time since some fixed moment.
    fn now_ns(self) -> u64;
    /// Tells the emulator that a poll failed, and that only another thread can change that.
    fn spin(self);
    /// Sleeps for about this long, if `enabled`.
    fn sleep_ns(self, enabled: bool, ns: u32);
    /// Waits until the previous kernel on the stream has finished and its writes are visible.
    /// Without dependent launch this returns at once.
    fn wait_for_previous_grid(self);
    /// Lets the next kernel on the stream start, once every block has said so or exited.
    fn release_next_grid(self);

    /// This thread with a cache policy: if `keeps`, its strong accesses use L2's `evict_last`.
    fn keeping_in_cache(self, keeps: bool) -> Self;

    /// A weak load of data that will be read again.
    unsafe fn load(self, from: Target, otherwise: Pack) -> Pack;
    /// A weak load of data that is read once.
    unsafe fn load_streaming(self, from: Target, otherwise: Pack) -> Pack;
    /// A weak store of data that will be read soon.
    unsafe fn store(self, to: Target, pack: Pack);
    /// A weak store of data that will not be read soon.
    unsafe fn store_streaming(self, to: Target, pack: Pack);
    /// A weak load of one word.
    unsafe fn load_word(self, from: Target, otherwise: u32) -> u32;
    /// A weak load of 16 bits, or zero if disabled.
    unsafe fn load_half(self, from: Target) -> u32;
    /// A weak load of a byte, or zero if disabled.
    unsafe fn load_byte(self, from: Target) -> u32;
    /// A weak store of a word's low byte.
    unsafe fn store_byte(self, to: Target, byte: u32);
    /// A weak store of one word.
    unsafe fn store_word(self, to: Target, word: u32);
    /// A weak store of two words.
    unsafe fn store_pair(self, to: Target, words: [u32; 2]);
    /// Starts bringing whole packs into the L2 cache. Does nothing before Hopper.
    unsafe fn prefetch(self, from: Address, bytes: u32);

    /// Four relaxed loads of a word each, at system scope.
    unsafe fn load_relaxed_sys(self, from: Target, otherwise: Pack) -> Pack;
    /// Four acquiring loads of a word each, at system scope.
    unsafe fn load_acquire_sys(self, from: Target, otherwise: Pack) -> Pack;
    /// Four relaxed stores of a word each, at system scope.
    unsafe fn store_relaxed_sys(self, to: Target, pack: Pack);
    /// Four relaxed stores to every rank. `to` is a multicast address, which only this may access.
    unsafe fn multicast_relaxed_sys(self, to: Target, pack: Pack);
    /// A relaxed load of one word, at system scope.
    unsafe fn load_word_relaxed_sys(self, from: Target, otherwise: u32) -> u32;
    /// Two relaxed loads of a word each, at system scope.
    unsafe fn load_pair_relaxed_sys(self, from: Address) -> [u32; 2];
    /// A relaxed store of one word, at system scope.
    unsafe fn store_word_relaxed_sys(self, to: Target, word: u32);
    /// A releasing store of one word, at the scope of this GPU.
    unsafe fn store_word_release_gpu(self, to: Target, word: u32);
    /// One relaxed load of 64 bits, at the scope of this GPU.
    unsafe fn load_u64_relaxed_gpu(self, from: Target, otherwise: u64) -> u64;
    /// One relaxed store of 64 bits, at the scope of this GPU.
    unsafe fn store_u64_relaxed_gpu(self, to: Target, value: u64);
    /// Atomically adds one, wrapping at 2^31, and returns the old word, or zero if disabled.
    /// Relaxed, at the scope of this GPU.
    unsafe fn increment_relaxed_gpu(self, at: Target) -> u32;
    /// Atomically replaces the word with `new` if it is `expected`. Returns the old word, or
    /// `expected` if disabled. Relaxed, at the scope of this GPU.
    unsafe fn compare_and_swap_relaxed_gpu(self, at: Target, expected: u32, new: u32) -> u32;
    /// An acquire and release fence at system scope.
    fn fence_sys(self);
    /// The same at the scope of this GPU.
    fn fence_gpu(self);

    /// The `value` of `lane`. The whole warp takes part.
    fn shuffle(self, value: u32, lane: u32) -> u32;
    /// The value of the lane whose index differs by `mask`. The whole warp takes part.
    fn shuffle_xor(self, value: u32, mask: u32) -> u32;
    /// The largest value of any lane. The whole warp takes part.
    fn warp_max(self, value: u32) -> u32;
    /// A bit for each lane that passes true. The whole warp takes part.
    fn ballot(self, vote: bool) -> u32;
    /// True if this lane passes true. On a GPU also true if any lane does, which keeps the warp
    /// converged. The whole warp takes part.
    fn spread(self, vote: bool) -> bool {
        self.ballot(vote) != 0
    }
    /// Orders the accesses of the warp's lanes. The whole warp takes part.
    fn sync_warp(self);
    /// Waits until the block's first `threads` are at barrier `ID`, and orders their accesses.
    fn barrier<const ID: u32>(self, threads: u32);
    /// Arrives at the cluster's barrier, publishing only [`Self::init_mbarrier`]. All take part.
    fn cluster_arrive_relaxed(self);
    /// Waits until the whole cluster has arrived. All take part.
    fn cluster_wait(self);

    /// A relaxed load of a word of shared memory.
    fn load_shared(self, from: SharedOffset) -> u32;
    /// Loads a pack of shared memory.
    fn load_shared_pack(self, from: SharedOffset) -> Pack;
    /// A relaxed store of a word of shared memory.
    fn store_shared(self, to: SharedOffset, word: u32);
    /// Makes an mbarrier whose phase ends after one [`Self::expect_bytes`] and that many bytes.
    fn init_mbarrier(self, mbarrier: SharedOffset);
    /// Announces how many bytes [`Self::store_async`] brings in the mbarrier's current phase.
    fn expect_bytes(self, mbarrier: SharedOffset, bytes: u32);
    /// Stores a word in a block of this cluster, and counts it on that block's mbarrier.
    fn store_async(self, block: u32, to: SharedOffset, word: u32, mbarrier: SharedOffset);
    /// Waits for the end of the phase with this parity, and acquires the words that it counted.
    fn wait_mbarrier(self, mbarrier: SharedOffset, parity: u32);

    /// `a * b + c`, rounded once.
    fn fma(self, a: f32, b: f32, c: f32) -> f32;
    /// The larger value, or NaN if either is NaN. +0 is above -0.
    fn max_or_nan(self, a: f32, b: f32) -> f32;
    /// The correctly rounded square root.
    fn sqrt(self, value: f32) -> f32;
    /// The value of an f16.
    fn widen_f16(self, bits: u16) -> f32;
    /// Rounds two values to f16 and packs them.
    fn round_f16x2(self, low: f32, high: f32) -> u32;
    /// Rounds two values to bf16 and packs them.
    fn round_bf16x2(self, low: f32, high: f32) -> u32;
    /// Rounds four values to E4M3, saturating, and packs them from the low byte up.
    fn round_e4m3x4(self, values: [f32; 4]) -> u32;
    /// Adds two pairs of f16.
    fn add_f16x2(self, a: u32, b: u32) -> u32;
    /// Adds two pairs of bf16.
    fn add_bf16x2(self, a: u32, b: u32) -> u32;
}

impl Pack {
    /// Returns the pack unchanged, but hides its value from the compiler.
    pub(crate) fn opaque(self, thread: impl Thread) -> Self {
        Self(self.0.map(|word| thread.opaque(word.into()) as u32))
    }

    /// The whole warp: the pack of `lane`.
    pub(crate) fn of_lane(self, thread: impl Thread, lane: u32) -> Self {
        Self(core::array::from_fn(|i| thread.shuffle(self.0[i], lane)))
    }
}

impl Divisor {
    /// Divides `dividend`. The quotient is exact while dividend times divisor is below 2^31.
    pub fn divide(self, dividend: u32) -> u32 {
        #[cfg(target_arch = "nvptx64")]
        return ptx::upper_half_of_product(2 * dividend, self.0);
        #[cfg(not(target_arch = "nvptx64"))]
        return ((u64::from(2 * dividend) * u64::from(self.0)) >> 32) as u32;
    }
}
