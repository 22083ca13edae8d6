//! The hardware operations, emulated.
//!
//! The longer ones are never inlined, or the kernels would take far longer to compile.

use std::array::from_fn;
use std::cell::Cell;
use std::ptr::NonNull;

use allfuse_kernels::abi::layout::barrier;
use allfuse_kernels::abi::{Address, Constants, Generation, Pack, WARP_SIZE};
use allfuse_kernels::hardware::stand_ins::round_e4m3;
use allfuse_kernels::hardware::{SharedOffset, Target, Thread};
use corosensei::Yielder;
use half::{bf16, f16};

use crate::block::{Barrier, BarrierKind, Block, Cluster, Machine, Passed, Wait, Warp};
use crate::grid::Grid;
use crate::request::{AsyncStore, Order, Request, Span, pack_of, u64_of};

/// What one thread knows about itself. It lives on that thread's stack.
struct ThreadState<'a> {
    yielder: &'a Yielder<(), Wait>,
    cluster: &'a Cluster,
    block: &'a Block,
    warp: &'a Warp,
    passed: &'a Cell<Passed>,
    block_idx: u32,
    thread_idx: u32,
    /// The generation of the cluster's barrier that the thread has arrived at.
    arrived: Cell<Option<u32>>,
}

impl ThreadState<'_> {
    fn lane(&self) -> u32 {
        self.thread_idx % WARP_SIZE
    }

    fn wait_for_change(&self, counter: &Cell<u32>, old: u32) {
        if counter.get() == old {
            self.yielder.suspend(Wait::Change(counter.into(), old));
        }
    }

    /// Exchanges `value` within the warp, and returns every lane's.
    #[inline(never)]
    fn share(&self, value: u32) -> &[Cell<u32>] {
        let values = &self.warp.values[self.warp.barrier.generation.get() as usize % 2];
        values[self.lane() as usize].set(value);
        self.wait_at(&self.warp.barrier, BarrierKind::Shuffle, 0);
        values
    }

    /// Whether any lane votes. If none does, the warp's readings are dropped, since they come from a poll
    /// that has succeeded or from a deadline's check. That check reads a word which changes every
    /// millisecond, so keeping it would wake the warp for ever.
    #[inline(never)]
    fn any(&self, grid: &Grid, vote: bool) -> bool {
        let barrier = &self.warp.barrier;
        if !vote && barrier.lacks_one_and_has_no_vote() {
            grid.readings.borrow_mut().clear();
        }
        self.wait_at(barrier, BarrierKind::Vote, vote.into()) != 0
    }

    #[inline(never)]
    fn pass_barrier(&self, id: u32, threads: u32) {
        assert!(self.thread_idx < threads, "a thread at a barrier that is not for it");
        self.wait_at(self.block.barrier(id, threads), BarrierKind::Sync, 0);
        if id != barrier::ROW {
            self.passed.update(|old| Passed { barriers: old.barriers.wrapping_add(1), ..old });
        }
    }

    #[inline(never)]
    fn wait_at(&self, barrier: &Barrier, kind: BarrierKind, vote: u32) -> u32 {
        self.wait_for_change(&barrier.generation, barrier.arrive(kind, vote));
        barrier.result.get()
    }
}

/// A thread of an emulated GPU.
#[derive(Clone, Copy)]
pub struct Emulated(NonNull<()>);

impl Emulated {
    /// Runs `kernel` as the thread with this index in the cluster.
    ///
    /// # Safety
    /// No copy of the thread may outlive `kernel`.
    pub(crate) unsafe fn run(
        yielder: &Yielder<(), Wait>,
        cluster: &Cluster,
        index: u32,
        kernel: impl FnOnce(Self),
    ) {
        let threads = cluster.blocks[0].threads;
        let (block_idx, thread_idx) = (index / threads, index % threads);
        let (block, passed) =
            (&cluster.blocks[block_idx as usize], &cluster.passed[index as usize]);
        let (warp, arrived) = (&block.warps[(thread_idx / WARP_SIZE) as usize], Cell::new(None));
        let state =
            ThreadState { yielder, cluster, block, warp, passed, block_idx, thread_idx, arrived };
        kernel(Self(NonNull::from(&state).cast()));
        block.exited.update(|exited| exited + 1);
    }

    fn state(&self) -> &ThreadState<'_> {
        // SAFETY: `run` keeps the state for as long as any copy of the thread.
        unsafe { self.0.cast().as_ref() }
    }

    #[inline(always)]
    fn request(self, request: Request) -> Pack {
        let state = self.state();
        match (&state.cluster.machine, request) {
            (Machine::Stepped { request: asked, answer }, _) => {
                asked.set(Some(request));
                state.yielder.suspend(Wait::Poll);
                return answer.get();
            }
            (_, Request::StoreAsync(store)) => state.cluster.deliver(store),
            (_, Request::Spin) => state.yielder.suspend(Wait::Poll),
            // SAFETY: an address comes only from an unsafe method below, whose caller answers for it.
            (Machine::Native(grid), _) => return unsafe { grid.perform(request) },
        }
        Pack::ZERO
    }

    /// Panics if the kernel's generation lacks a feature, as the assembler would refuse the kernel.
    fn demand(self, feature: &str, has_it: fn(Generation) -> bool) {
        let generation = self.constants().generation;
        assert!(has_it(generation), "sm_{} has no {feature}", generation.0);
    }

    /// The thread's state, for an operation that needs a generation with clusters.
    fn in_cluster(&self) -> &ThreadState<'_> {
        self.demand("clusters", Generation::has_clusters);
        self.state()
    }

    /// `otherwise` is the result if the load is disabled.
    #[inline]
    fn load_words(self, from: Target, words: usize, otherwise: Pack, order: Order) -> Pack {
        if from.enabled {
            self.load_span(Span { address: from.address, words }, order)
        } else {
            otherwise
        }
    }

    #[inline(never)]
    fn load_span(self, from: Span, order: Order) -> Pack {
        self.request(Request::Load(from, order))
    }

    #[inline(never)]
    fn store_span(self, to: Span, pack: Pack, order: Order) {
        self.request(Request::Store(to, pack, order));
    }

    #[inline]
    fn store_words(self, to: Target, words: usize, pack: Pack, order: Order) {
        if to.enabled {
            self.store_span(Span { address: to.address, words }, pack, order);
        }
    }
}

impl Thread for Emulated {
    /// A failed poll may cost a sleep, so each is followed by a look at the clock.
    const POLLS_PER_CHECK: u32 = 1;

    fn thread_idx(self) -> u32 {
        self.state().thread_idx
    }

    fn cluster_idx(self) -> u32 {
        self.state().cluster.index
    }

    fn block_in_cluster(self) -> u32 {
        self.state().block_idx
    }

    fn constants(self) -> Constants {
        self.state().cluster.constants
    }

    fn uniform(self, value: u32) -> u32 {
        value
    }

    fn opaque(self, value: u64) -> u64 {
        value
    }

    fn compute_now(self, _: u64) {}

    fn now_ns(self) -> u64 {
        u64_of(self.request(Request::Clock))
    }

    fn spin(self) {
        self.request(Request::Spin);
    }

    /// Does nothing: the host thread sleeps when all of a launch's threads wait.
    fn sleep_ns(self, _: bool, _: u32) {}

    fn wait_for_previous_grid(self) {
        if self.constants().generation.has_dependent_launch() {
            self.request(Request::WaitForPreviousGrid);
        }
    }

    fn release_next_grid(self) {
        if self.constants().generation.has_dependent_launch() {
            self.request(Request::ReleaseNextGrid);
        }
    }

    fn keeping_in_cache(self, _: bool) -> Self {
        self
    }

    unsafe fn load(self, from: Target, otherwise: Pack) -> Pack {
        self.load_words(from, 4, otherwise, Order::Weak)
    }

    unsafe fn load_streaming(self, from: Target, otherwise: Pack) -> Pack {
        self.load_words(from, 4, otherwise, Order::Weak)
    }

    unsafe fn store(self, to: Target, pack: Pack) {
        self.store_words(to, 4, pack, Order::Weak);
    }

    unsafe fn store_streaming(self, to: Target, pack: Pack) {
        self.store_words(to, 4, pack, Order::Weak);
    }

    unsafe fn load_word(self, from: Target, otherwise: u32) -> u32 {
        self.load_words(from, 1, Pack([otherwise; 4]), Order::Weak).0[0]
    }

    unsafe fn load_half(self, from: Target) -> u32 {
        // SAFETY: the aligned word that holds these bytes lies on the same page.
        let word = unsafe { self.load_word(Target { address: from.address & !2, ..from }, 0) };
        word >> (from.address % 4 * 8) & 0xFFFF
    }

    unsafe fn load_byte(self, from: Target) -> u32 {
        // SAFETY: as in `load_half`.
        let word = unsafe { self.load_word(Target { address: from.address & !3, ..from }, 0) };
        word >> (from.address % 4 * 8) & 0xFF
    }

    unsafe fn store_byte(self, to: Target, byte: u32) {
        if to.enabled {
            self.request(Request::StoreByte(to.address, byte as u8));
        }
    }

    unsafe fn store_word(self, to: Target, word: u32) {
        self.store_words(to, 1, Pack([word; 4]), Order::Weak);
    }

    unsafe fn store_pair(self, to: Target, [a, b]: [u32; 2]) {
        self.store_words(to, 2, Pack([a, b, 0, 0]), Order::Weak);
    }

    unsafe fn prefetch(self, from: Address, bytes: u32) {
        self.request(Request::Prefetch(Span { address: from, words: bytes as usize / 4 }));
    }

    unsafe fn load_relaxed_sys(self, from: Target, otherwise: Pack) -> Pack {
        self.load_words(from, 4, otherwise, Order::Relaxed)
    }

    unsafe fn load_acquire_sys(self, from: Target, otherwise: Pack) -> Pack {
        self.load_words(from, 4, otherwise, Order::Acquire)
    }

    unsafe fn store_relaxed_sys(self, to: Target, pack: Pack) {
        self.store_words(to, 4, pack, Order::Relaxed);
    }

    unsafe fn multicast_relaxed_sys(self, to: Target, pack: Pack) {
        if to.enabled {
            self.demand("multicast", Generation::has_multicast);
            self.request(Request::Multicast(to.address, pack));
        }
    }

    unsafe fn load_word_relaxed_sys(self, from: Target, otherwise: u32) -> u32 {
        self.load_words(from, 1, Pack([otherwise; 4]), Order::Relaxed).0[0]
    }

    unsafe fn load_pair_relaxed_sys(self, from: Address) -> [u32; 2] {
        let Pack([a, b, ..]) = self.load_span(Span { address: from, words: 2 }, Order::Relaxed);
        [a, b]
    }

    unsafe fn store_word_relaxed_sys(self, to: Target, word: u32) {
        self.store_words(to, 1, Pack([word; 4]), Order::Relaxed);
    }

    unsafe fn store_word_release_gpu(self, to: Target, word: u32) {
        if to.enabled {
            self.request(Request::FenceOnGpu);
        }
        self.store_words(to, 1, Pack([word; 4]), Order::Relaxed);
    }

    unsafe fn load_u64_relaxed_gpu(self, from: Target, otherwise: u64) -> u64 {
        u64_of(self.load_words(from, 2, pack_of(otherwise), Order::RelaxedU64))
    }

    unsafe fn store_u64_relaxed_gpu(self, to: Target, value: u64) {
        self.store_words(to, 2, pack_of(value), Order::RelaxedU64);
    }

    unsafe fn increment_relaxed_gpu(self, at: Target) -> u32 {
        if at.enabled { self.request(Request::Increment(at.address)).0[0] } else { 0 }
    }

    unsafe fn compare_and_swap_relaxed_gpu(self, at: Target, expected: u32, new: u32) -> u32 {
        let request = Request::CompareAndSwap { at: at.address, expected, new };
        if at.enabled { self.request(request).0[0] } else { expected }
    }

    fn fence_sys(self) {
        self.request(Request::Fence);
    }

    fn fence_gpu(self) {
        self.request(Request::FenceOnGpu);
    }

    fn shuffle(self, value: u32, lane: u32) -> u32 {
        self.state().share(value)[lane as usize].get()
    }

    fn shuffle_xor(self, value: u32, mask: u32) -> u32 {
        self.shuffle(value, self.state().lane() ^ mask)
    }

    fn warp_max(self, value: u32) -> u32 {
        self.state().share(value).iter().map(Cell::get).fold(0, u32::max)
    }

    fn ballot(self, vote: bool) -> u32 {
        let state = self.state();
        state.wait_at(&state.warp.barrier, BarrierKind::Vote, u32::from(vote) << state.lane())
    }

    fn spread(self, vote: bool) -> bool {
        match &self.state().cluster.machine {
            Machine::Native(grid) => self.state().any(grid, vote),
            // Lanes that leave a poll one by one give more interleavings than a whole warp does.
            Machine::Stepped { .. } => vote,
        }
    }

    fn sync_warp(self) {
        let state = self.state();
        state.wait_at(&state.warp.barrier, BarrierKind::Sync, 0);
        state.passed.update(|old| Passed { warp_syncs: old.warp_syncs.wrapping_add(1), ..old });
    }

    fn barrier<const ID: u32>(self, threads: u32) {
        self.state().pass_barrier(ID, threads);
    }

    fn cluster_arrive_relaxed(self) {
        let state = self.in_cluster();
        let earlier =
            state.arrived.replace(Some(state.cluster.barrier.arrive(BarrierKind::Sync, 0)));
        assert!(earlier.is_none(), "two arrivals at a cluster barrier without a wait");
    }

    fn cluster_wait(self) {
        let state = self.in_cluster();
        let generation = state.arrived.take().expect("an arrival before a cluster wait");
        state.wait_for_change(&state.cluster.barrier.generation, generation);
    }

    fn load_shared(self, from: SharedOffset) -> u32 {
        self.state().block.word(from).get()
    }

    fn load_shared_pack(self, from: SharedOffset) -> Pack {
        Pack(from_fn(|i| self.load_shared(from + 4 * i as u32)))
    }

    fn store_shared(self, to: SharedOffset, word: u32) {
        self.state().block.word(to).set(word);
    }

    fn init_mbarrier(self, mbarrier: SharedOffset) {
        self.in_cluster().block.mbarrier(mbarrier).init();
    }

    fn expect_bytes(self, mbarrier: SharedOffset, bytes: u32) {
        self.in_cluster().block.mbarrier(mbarrier).expect(bytes);
    }

    fn store_async(self, block: u32, to: SharedOffset, word: u32, mbarrier: SharedOffset) {
        self.demand("clusters", Generation::has_clusters);
        self.request(Request::StoreAsync(AsyncStore { block, to, word, mbarrier }));
    }

    fn wait_mbarrier(self, mbarrier: SharedOffset, parity: u32) {
        self.in_cluster().wait_for_change(self.state().block.mbarrier(mbarrier).phase, parity);
    }

    fn fma(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    fn max_or_nan(self, a: f32, b: f32) -> f32 {
        if a.is_nan() || b.is_nan() { f32::NAN } else { std::cmp::max_by(a, b, f32::total_cmp) }
    }

    fn sqrt(self, value: f32) -> f32 {
        value.sqrt()
    }

    #[inline(never)]
    fn widen_f16(self, bits: u16) -> f32 {
        f16::from_bits(bits).to_f32()
    }

    #[inline(never)]
    fn round_f16x2(self, low: f32, high: f32) -> u32 {
        bytemuck::cast([low, high].map(f16::from_f32))
    }

    fn round_bf16x2(self, low: f32, high: f32) -> u32 {
        bytemuck::cast([low, high].map(bf16::from_f32))
    }

    fn round_e4m3x4(self, values: [f32; 4]) -> u32 {
        u32::from_le_bytes(values.map(round_e4m3))
    }

    #[inline(never)]
    fn add_f16x2(self, a: u32, b: u32) -> u32 {
        let [a, b]: [[f16; 2]; 2] = bytemuck::cast([a, b]);
        bytemuck::cast([a[0] + b[0], a[1] + b[1]])
    }

    #[inline(never)]
    fn add_bf16x2(self, a: u32, b: u32) -> u32 {
        let [a, b]: [[bf16; 2]; 2] = bytemuck::cast([a, b]);
        bytemuck::cast([a[0] + b[0], a[1] + b[1]])
    }
}
