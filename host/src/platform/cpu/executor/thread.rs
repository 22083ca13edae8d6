//! The hardware operations, emulated.

use std::array::from_fn;
use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::time::Instant;

use allfuse_kernels::hardware::{Address, SharedOffset, Target, Thread, WARP_SIZE};
use allfuse_kernels::pack::Pack;
use corosensei::Yielder;
use half::{bf16, f16};

use super::block::{Barrier, Block, Cluster, Wait, Warp};
use crate::platform::cpu::multicast_members;

/// What one thread knows about itself. It lives on that thread's stack.
pub(super) struct Place<'a> {
    yielder: &'a Yielder<(), Wait>,
    cluster: &'a Cluster,
    block: &'a Block,
    warp: &'a Warp,
    block_in_cluster: u32,
    thread_idx: u32,
    /// The generation of the cluster's barrier that the thread has arrived at.
    arrived: Cell<Option<u32>>,
}

impl<'a> Place<'a> {
    pub(super) fn new(
        yielder: &'a Yielder<(), Wait>,
        cluster: &'a Cluster,
        block_in_cluster: u32,
        thread_idx: u32,
    ) -> Self {
        let block = &cluster.blocks[block_in_cluster as usize];
        let warp = &block.warps[(thread_idx / WARP_SIZE) as usize];
        Self {
            yielder,
            cluster,
            block,
            warp,
            block_in_cluster,
            thread_idx,
            arrived: Cell::new(None),
        }
    }

    pub(super) fn exit(&self) {
        self.block.exited.update(|exited| exited + 1);
    }

    fn lane(&self) -> u32 {
        self.thread_idx % WARP_SIZE
    }

    fn wait_for_change(&self, counter: &Cell<u32>, old: u32) {
        if counter.get() == old {
            self.yielder.suspend(Wait::Change(counter.into(), old));
        }
    }

    fn meet(&self, barrier: &Barrier, vote: u32) -> u32 {
        self.wait_for_change(&barrier.generation, barrier.arrive(vote));
        barrier.result.get()
    }
}

/// A thread of an emulated GPU.
#[derive(Clone, Copy)]
pub(in crate::platform::cpu) struct Emulated(NonNull<()>);

impl Emulated {
    /// # Safety
    /// `place` must outlive every copy of the result.
    pub(super) unsafe fn new(place: &Place) -> Self {
        Self(NonNull::from(place).cast())
    }

    fn place(&self) -> &Place<'_> {
        // SAFETY: see `new`.
        unsafe { self.0.cast().as_ref() }
    }

    /// # Safety
    /// As for the methods of [`Thread`].
    unsafe fn load_pack(from: Target, otherwise: Pack, ordering: Ordering) -> Pack {
        if !from.enabled {
            return otherwise;
        }
        // SAFETY: the caller's promise.
        let words = unsafe { words::<4>(from.address) };
        Pack(from_fn(|i| words[i].load(ordering)))
    }

    /// # Safety
    /// As for the methods of [`Thread`].
    unsafe fn store_pack(self, to: Target, pack: Pack) {
        if to.enabled {
            // SAFETY: the caller's promise.
            let words = unsafe { words::<4>(to.address) };
            (0..4).for_each(|i| words[i].store(pack.0[i], Ordering::Relaxed));
            self.place().cluster.grid.note_progress();
        }
    }
}

/// # Safety
/// The memory must be live while the result is used.
unsafe fn words<'a, const N: usize>(address: Address) -> &'a [AtomicU32; N] {
    assert!(address.is_multiple_of(4 * N as u64), "a misaligned access at {address:#x}");
    // SAFETY: the caller's promise. While kernels run, all accesses to their memory are atomic.
    unsafe { &*std::ptr::with_exposed_provenance(address as usize) }
}

// Each ordering below is the one that the method's name promises; the kernels say what it pairs
// with. Weak accesses are relaxed atomics, so that a racing kernel is not undefined behaviour.
impl Thread for Emulated {
    /// A failed poll may cost a sleep, so look at the clock often.
    const POLLS_PER_CHECK: u32 = 4;

    fn thread_idx(self) -> u32 {
        self.place().thread_idx
    }

    fn block_idx(self) -> u32 {
        self.cluster_idx() * self.place().cluster.blocks.len() as u32 + self.block_in_cluster()
    }

    fn cluster_idx(self) -> u32 {
        self.place().cluster.index
    }

    fn block_in_cluster(self) -> u32 {
        self.place().block_in_cluster
    }

    fn world_size(self, world_size: u32) -> u32 {
        world_size
    }

    fn uniform(self, value: u32) -> u32 {
        value
    }

    fn opaque(self, value: u64) -> u64 {
        value
    }

    fn now_ns(self) -> u64 {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed().as_nanos() as u64
    }

    fn spin(self) {
        self.place().yielder.suspend(Wait::Poll);
    }

    // A stream runs one launch at a time, which dependent launch always permits.
    fn wait_for_previous_grid(self) {}

    fn release_next_grid(self) {}

    unsafe fn load(self, from: Target, otherwise: Pack) -> Pack {
        // SAFETY: the caller's promise.
        unsafe { Self::load_pack(from, otherwise, Ordering::Relaxed) }
    }

    unsafe fn load_streaming(self, from: Target, otherwise: Pack) -> Pack {
        // SAFETY: the caller's promise.
        unsafe { Self::load_pack(from, otherwise, Ordering::Relaxed) }
    }

    unsafe fn store_streaming(self, to: Target, pack: Pack) {
        // SAFETY: the caller's promise.
        unsafe { self.store_pack(to, pack) }
    }

    unsafe fn prefetch(self, _: Address, _: u32) {}

    unsafe fn load_relaxed_sys(self, from: Target, otherwise: Pack) -> Pack {
        // SAFETY: the caller's promise.
        unsafe { Self::load_pack(from, otherwise, Ordering::Relaxed) }
    }

    unsafe fn load_acquire_sys(self, from: Target, otherwise: Pack) -> Pack {
        // SAFETY: the caller's promise.
        unsafe { Self::load_pack(from, otherwise, Ordering::Acquire) }
    }

    unsafe fn store_relaxed_sys(self, to: Target, pack: Pack) {
        // SAFETY: the caller's promise.
        unsafe { self.store_pack(to, pack) }
    }

    unsafe fn multicast_relaxed_sys(self, to: Target, pack: Pack) {
        if !to.enabled {
            return;
        }
        let window = || multicast_members(to.address).expect("a multicast address");
        let (start, members) = self.place().cluster.grid.multicast.get_or_init(window);
        for member in members {
            // SAFETY: the same offset is valid in every member.
            unsafe { self.store_pack(Target::at(member + (to.address - start)), pack) };
        }
    }

    unsafe fn load_word_relaxed_sys(self, from: Address) -> u32 {
        // SAFETY: the caller's promise.
        let [word] = unsafe { words(from) };
        word.load(Ordering::Relaxed)
    }

    unsafe fn store_word_relaxed_sys(self, to: Address, value: u32) {
        // SAFETY: the caller's promise.
        let [word] = unsafe { words(to) };
        word.store(value, Ordering::Relaxed);
    }

    unsafe fn fetch_and_relaxed_sys(self, at: Address, mask: u32) -> u32 {
        // SAFETY: the caller's promise.
        let [word] = unsafe { words(at) };
        word.fetch_and(mask, Ordering::Relaxed)
    }

    fn fence_sys(self) {
        fence(Ordering::AcqRel);
    }

    fn shuffle_xor(self, value: u32, mask: u32) -> u32 {
        let place = self.place();
        let values = &place.warp.values[place.warp.barrier.generation.get() as usize % 2];
        values[place.lane() as usize].set(value);
        place.meet(&place.warp.barrier, 0);
        values[(place.lane() ^ mask) as usize].get()
    }

    fn ballot(self, vote: bool) -> u32 {
        let place = self.place();
        place.meet(&place.warp.barrier, u32::from(vote) << place.lane())
    }

    fn block_any(self, vote: bool) -> bool {
        self.place().meet(&self.place().block.barrier, vote.into()) != 0
    }

    fn block_sync(self) {
        self.block_any(false);
    }

    fn cluster_arrive_relaxed(self) {
        let place = self.place();
        let earlier = place.arrived.replace(Some(place.cluster.barrier.arrive(0)));
        assert!(earlier.is_none(), "two arrivals at a cluster barrier without a wait");
    }

    fn cluster_wait(self) {
        let place = self.place();
        let generation = place.arrived.take().expect("an arrival before a cluster wait");
        place.wait_for_change(&place.cluster.barrier.generation, generation);
    }

    fn load_shared(self, from: SharedOffset) -> u32 {
        self.place().block.word(from).get()
    }

    fn load_shared_pack(self, from: SharedOffset) -> Pack {
        Pack(from_fn(|i| self.load_shared(from + 4 * i as u32)))
    }

    fn store_shared(self, to: SharedOffset, word: u32) {
        self.place().block.word(to).set(word);
    }

    fn init_mbarrier(self, mbarrier: SharedOffset) {
        self.place().block.mbarrier(mbarrier).init();
    }

    fn expect_bytes(self, mbarrier: SharedOffset, bytes: u32) {
        self.place().block.mbarrier(mbarrier).expect(bytes);
    }

    fn store_async(self, block: u32, to: SharedOffset, word: u32, mbarrier: SharedOffset) {
        let block = &self.place().cluster.blocks[block as usize];
        assert!(block.exited.get() < block.barrier.threads, "a store to a block that has exited");
        block.word(to).set(word);
        block.mbarrier(mbarrier).complete(4);
    }

    fn wait_mbarrier(self, mbarrier: SharedOffset, parity: u32) {
        self.place().wait_for_change(self.place().block.mbarrier(mbarrier).phase, parity);
    }

    fn fma(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    fn sqrt(self, value: f32) -> f32 {
        value.sqrt()
    }

    fn widen_f16(self, bits: u16) -> f32 {
        f16::from_bits(bits).to_f32()
    }

    fn round_f16x2(self, low: f32, high: f32) -> u32 {
        bytemuck::cast([low, high].map(f16::from_f32))
    }

    fn round_bf16x2(self, low: f32, high: f32) -> u32 {
        bytemuck::cast([low, high].map(bf16::from_f32))
    }

    fn add_f16x2(self, a: u32, b: u32) -> u32 {
        let [a, b]: [[f16; 2]; 2] = bytemuck::cast([a, b]);
        bytemuck::cast([a[0] + b[0], a[1] + b[1]])
    }

    fn add_bf16x2(self, a: u32, b: u32) -> u32 {
        let [a, b]: [[bf16; 2]; 2] = bytemuck::cast([a, b]);
        bytemuck::cast([a[0] + b[0], a[1] + b[1]])
    }
}
