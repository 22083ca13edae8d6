//! Kernels that stage benchmarks and tests. No collective needs them.

use crate::abi::{Address, PACK_BYTES, Pack, SENTINEL};
use crate::hardware::{Target, Thread};

/// The arguments of [`gate`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct GateArgs {
    /// A word of host memory: the sentinel while the gate is closed.
    pub latch: Address,
}

/// Holds its stream until the host opens the gate.
///
/// # Safety
/// The latch must be readable.
pub unsafe fn gate<T: Thread>(thread: T, args: &GateArgs) {
    // SAFETY: the caller's promise. Relaxed: the latch guards no data.
    while unsafe { thread.load_word_relaxed_sys(Target::at(args.latch), 0) } == SENTINEL {
        thread.spin();
    }
}

/// The arguments of [`producer`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ProducerArgs {
    /// The packs to copy.
    pub from: Address,
    /// The destination.
    pub to: Address,
    /// The number of packs.
    pub packs: u64,
    /// How long to wait before copying.
    pub delay_ns: u64,
    /// The number of threads in a block.
    pub block_threads: u32,
    /// The number of threads in the grid.
    pub grid_threads: u32,
}

/// Imitates the kernel before a collective: releases the next kernel at once, and writes late.
///
/// # Safety
/// `from` and `to` must each hold `packs` packs.
pub unsafe fn producer<T: Thread>(thread: T, args: &ProducerArgs) {
    thread.wait_for_previous_grid();
    thread.release_next_grid();
    let start_ns = thread.now_ns();
    while thread.now_ns().saturating_sub(start_ns) < args.delay_ns {
        thread.spin();
    }
    let mut pack = u64::from(thread.cluster_idx() * args.block_threads + thread.thread_idx());
    while pack < args.packs {
        let offset = pack * u64::from(PACK_BYTES);
        let (from, to) = (Target::at(args.from + offset), Target::at(args.to + offset));
        // SAFETY: the caller's promise.
        unsafe { thread.store(to, thread.load(from, Pack::ZERO)) };
        pack += u64::from(args.grid_threads);
    }
}

/// The arguments of [`flush`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct FlushArgs {
    /// The packs to read.
    pub from: Address,
    /// The number of packs.
    pub packs: u32,
    /// Zero, which the assembler must not know: it would drop loads whose values go nowhere.
    pub zero: u32,
    /// The number of threads in a block.
    pub block_threads: u32,
    /// The number of threads in the grid.
    pub grid_threads: u32,
}

/// The loads that a thread of [`flush`] has in flight.
pub const FLUSH_LOADS: usize = 8;

/// Reads memory and writes nothing, to fill the L2 cache as a GEMM's weights do.
///
/// # Safety
/// `from` must hold `packs` packs, and `zero` must be zero.
pub unsafe fn flush<T: Thread>(thread: T, args: &FlushArgs) {
    let mut first = thread.cluster_idx() * args.block_threads + thread.thread_idx();
    let mut bits = 0;
    while first < args.packs {
        let packs: [Pack; FLUSH_LOADS] = core::array::from_fn(|load| {
            let pack = first + load as u32 * args.grid_threads;
            let address = args.from + u64::from(pack) * u64::from(PACK_BYTES);
            // SAFETY: the caller's promise.
            unsafe { thread.load(Target::when(pack < args.packs, address), Pack::ZERO) }
        });
        bits = packs.iter().fold(bits, |bits, Pack([a, b, c, d])| bits | a | b | c | d);
        first += FLUSH_LOADS as u32 * args.grid_threads;
    }
    // SAFETY: `zero` is zero, so the store is never enabled.
    unsafe { thread.store_word(Target::when(bits & args.zero != 0, args.from), bits) };
}
