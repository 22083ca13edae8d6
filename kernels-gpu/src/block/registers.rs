//! Where the kernels trade speed for registers. A thread has 96, and the plain and fused calls must
//! not spill. Each rule was found with `cargo xtask check-ptx`, which fails if one stops holding.

use super::{Context, Elements, Tile};
use crate::abi::kernel::{Kernel, MAX_BLOCK_THREADS, MAX_LOADS, Rounds};
use crate::abi::needs::{Adder, Buffers, Needs};
use crate::abi::stages::Stages;
use crate::abi::{Constants, Generation, WARP_SIZE};
use crate::hardware::{Element, Thread};

impl Kernel {
    /// The launch bound, which decides how many registers a thread may have. Other GPUs' code than
    /// Hopper's, and compression, need more, so there the bound is only as large as the longest tile requires.
    pub fn most_threads(&self, generation: Generation) -> u32 {
        match generation != Generation::HOPPER || self.needs.compresses {
            true => self.block_threads(
                self.needs.most_data_threads().min(self.needs.longest_tile / self.packs),
            ),
            false => MAX_BLOCK_THREADS,
        }
    }

    /// How many of the kernel's largest blocks an SM must hold. With two, the next call can start
    /// beside this one. Only the basic one-shot on two ranks gets by with so few registers.
    pub fn blocks_per_sm(&self, constants: Constants) -> u32 {
        let is_basic = !self.has_spans && !constants.stages.has_more_than_norm();
        let is_lean =
            is_basic && self.needs.adder == Adder::EveryRank && self.rounds == Rounds::One;
        let is_hopper = constants.generation == Generation::HOPPER;
        if is_lean && is_hopper && self.packs == 2 && constants.world_size == 2 { 2 } else { 1 }
    }
}

impl<T: Thread> Context<T> {
    /// Whether this is two-shot's loop with no register spare: on many ranks, or with sums in f32.
    /// Group scales, a second norm, streams and older GPUs need more registers, so "many" starts sooner.
    pub(crate) fn lacks_registers(self) -> bool {
        let heavy = Stages::FP8_GROUP | Stages::FP8_PACKED | Stages::PRE_NORM;
        let is_heavy = self.has(heavy | Stages::HYPER_CONNECTIONS);
        let few = if self.is_before_hopper() | is_heavy { 4 } else { 8 };
        let holds_much = self.world_size > few || self.has(Stages::F32_RESIDUAL);
        let Needs { buffers, adder, .. } = self.needs();
        (buffers, adder) == (Buffers::Lamport, Adder::RunOwner)
            && !self.is_one_round()
            && holds_much
    }

    /// Whether the code is that of an older GPU, which takes more registers.
    pub(crate) fn is_before_hopper(self) -> bool {
        self.thread.constants().generation < Generation::HOPPER
    }

    /// Whether alarms and headers are [spread over cache lines](crate::abi::workspace), as host
    /// memory needs. Past 32 ranks a lane has several peers, and no registers for the addresses.
    pub(crate) fn spreads_polled_words(self) -> bool {
        let suits_host_memory = matches!(self.needs().buffers, Buffers::Flagged | Buffers::Copied);
        let may_spread = suits_host_memory && self.world_size <= WARP_SIZE;
        may_spread && self.args.group.layout.is_in_host_memory()
    }
}

impl<T: Thread, E: Element, const K: usize> Tile<T, E, K> {
    /// The tile, [unhoisted](Self::unhoisted) if its sums leave no registers to hold addresses in.
    pub(crate) fn for_loop(self) -> Self {
        if K as u32 * self.sums().packs() > 2 { self.unhoisted() } else { self }
    }

    /// Runs `load` now if there are registers for its result beside the addends that the thread is
    /// about to wait for. `operands` is how many packs would then be preloaded for each of the `K`.
    pub(crate) fn preload<const N: usize>(
        self,
        operands: u32,
        load: impl FnOnce() -> [Elements; N],
    ) -> Preloaded<N> {
        let (needs, packs) = (self.cx.needs(), K as u32);
        let adds_all = needs.adder == Adder::EveryRank;
        let addends = self.cx.world_size * if adds_all { packs } else { 1 };
        let has_room = match K {
            1 => operands <= 4 || addends < MAX_LOADS as u32,
            2 if self.cx.lacks_registers() => false,
            2 => operands <= 2 && addends <= MAX_LOADS as u32,
            _ if needs.buffers == Buffers::Staging => {
                operands == 1 && !self.cx.stages().has_more_than_norm()
            }
            _ => operands == 1 && E::PER_PACK == 8 && !adds_all,
        };
        if has_room { Preloaded::of(load()) } else { Preloaded::NONE }
    }
}

/// A thread's elements of an operand, if there were registers to load them ahead of their use.
#[derive(Clone, Copy)]
pub(crate) struct Preloaded<const K: usize> {
    elements: [Elements; K],
    is_loaded: bool,
}

impl<const K: usize> Preloaded<K> {
    pub(crate) const NONE: Self = Self { elements: [Elements::ZERO; K], is_loaded: false };

    pub(crate) fn of(elements: [Elements; K]) -> Self {
        Self { elements, is_loaded: true }
    }

    pub(crate) fn or_load(self, load: impl FnOnce() -> [Elements; K]) -> [Elements; K] {
        if self.is_loaded { self.elements } else { load() }
    }
}
