//! The words of host memory that the lanes wait for, and how a host ends those waits.
//!
//! A gate is 64 bits that a lane waits to see at or above a value. Lanes only write its lower half.
//! The host *cancels* by setting the upper halves of its rank's gates, which opens them until a reset.
//! It needs no driver for that, so nothing that is stuck on the GPU can hold it up.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use allfuse_kernels::abi::copies::state;
use allfuse_kernels::abi::kernel::MAX_WORLD;
use allfuse_kernels::abi::workspace::LINE_BYTES;
use itertools::iproduct;
use parking_lot::Mutex;

use super::SLOTS;
use crate::DeviceAddress;
use crate::platform::Shared;
use crate::platform::sharing::Window;

/// The addresses of the words, as one rank sees them. A rank waits only for words of its own page.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Map {
    pub pages: Window,
    pub rank: u32,
    pub world_size: u32,
}

impl Map {
    /// Every rank's state lies at the start of rank 0's page, so that one copy reads them all.
    const PROGRESS: u32 = (MAX_WORLD * state::BYTES).next_multiple_of(LINE_BYTES);
    const GATES: u32 = Self::PROGRESS + LINE_BYTES;
    const ENTRY_BYTES: u32 = 32;
    pub(crate) const PAGE_BYTES: usize =
        (Self::GATES + SLOTS as u32 * MAX_WORLD * Self::ENTRY_BYTES) as usize;

    /// The other ranks, from the next one on.
    pub(crate) fn peers(self) -> impl Iterator<Item = u32> + Clone {
        (1..self.world_size).map(move |distance| (self.rank + distance) % self.world_size)
    }

    /// The two gates at which `receiver` waits for a piece in a slot of `sender`.
    pub(crate) fn full(self, receiver: u32, slot: usize, sender: u32) -> [DeviceAddress; 2] {
        [0, 8].map(|offset| self.entry(receiver, slot, sender) + offset)
    }

    /// The gate at which `sender` waits until `receiver` has read a slot.
    pub(crate) fn free(self, sender: u32, slot: usize, receiver: u32) -> DeviceAddress {
        self.entry(sender, slot, receiver) + 16
    }

    /// A word of a rank's [`state`].
    pub(crate) fn state(self, rank: u32, word: u32) -> DeviceAddress {
        self.pages.base + u64::from(rank * state::BYTES + word)
    }

    /// Not zero while the sending lane is within a transfer.
    pub(super) fn is_sending(self) -> DeviceAddress {
        self.pages.of_rank(self.rank) + u64::from(Self::PROGRESS)
    }

    /// Not zero while the receiving lane is within a transfer.
    pub(super) fn is_receiving(self) -> DeviceAddress {
        self.is_sending() + 4
    }

    /// The receiving lane sets this word after each piece, and the host clears it.
    pub(super) fn has_advanced(self) -> DeviceAddress {
        self.is_sending() + 8
    }

    #[cfg(test)]
    pub(crate) fn is_progress(offset: u64) -> bool {
        (Self::PROGRESS.into()..Self::GATES.into()).contains(&offset)
    }

    /// The stores that make this rank's words fresh: every slot is free.
    pub(crate) fn resetting(self) -> impl Iterator<Item = (DeviceAddress, u32)> {
        let state = [state::IS_CANCELLED, state::HAS_SENT].map(|word| self.state(self.rank, word));
        let words = [self.is_sending(), self.is_receiving(), self.has_advanced()];
        let gates = self.gates().flat_map(|(gate, fresh)| [(gate, fresh), (gate + 4, 0)]);
        state.into_iter().chain(words).map(|at| (at, 0)).chain(gates)
    }

    /// The stores that cancel this rank, in their order. Whoever reads a piece that passed an opened
    /// gate then finds both words of the sender's state set.
    pub(crate) fn cancelling(self) -> impl Iterator<Item = (DeviceAddress, u32)> {
        let state = [(state::HAS_SENT, 0), (state::IS_CANCELLED, 1)];
        let state = state.map(|(word, value)| (self.state(self.rank, word), value));
        state.into_iter().chain(self.gates().map(|(gate, _)| (gate + 4, 1)))
    }

    /// This rank's gates, each with its fresh value.
    fn gates(self) -> impl Iterator<Item = (DeviceAddress, u32)> {
        iproduct!(0..SLOTS, self.peers()).flat_map(move |(slot, peer)| {
            let [first, second] = self.full(self.rank, slot, peer);
            [(first, 0), (second, 0), (self.free(self.rank, slot, peer), 1)]
        })
    }

    fn entry(self, owner: u32, slot: usize, peer: u32) -> DeviceAddress {
        let index = slot as u32 * self.world_size + peer;
        self.pages.of_rank(owner) + u64::from(Self::GATES + index * Self::ENTRY_BYTES)
    }
}

/// A host's hold on its rank's gates.
#[derive(derive_more::Debug)]
#[debug("{map:?}")]
pub(crate) struct Gates {
    pub map: Map,
    /// The longest wait before any piece has come, and afterwards.
    timeouts: [Duration; 2],
    stall: Mutex<Stall>,
    _pages: Shared,
}

/// For how long the lanes have been within a transfer that has not advanced.
struct Stall {
    length: Duration,
    last_look: Instant,
    has_ever_advanced: bool,
}

impl Gates {
    /// # Safety
    /// `pages` keeps the map's window mapped in this process.
    pub(crate) unsafe fn new(map: Map, timeouts: [Duration; 2], pages: Shared) -> Self {
        let stall =
            Stall { length: Duration::ZERO, last_look: Instant::now(), has_ever_advanced: false };
        let gates = Self { map, timeouts, stall: Mutex::new(stall), _pages: pages };
        gates.reset();
        gates
    }

    /// No rank's lanes may be running.
    pub(crate) fn reset(&self) {
        let mut stall = self.stall.lock();
        stall.length = Duration::ZERO;
        self.store(self.map.resetting());
    }

    /// Gives the next wait the first call's timeout, or the usual one. The lanes must be idle.
    pub(crate) fn set_awaits_first_call(&self, awaits_first_call: bool) {
        let mut stall = self.stall.lock();
        self.store([(self.map.has_advanced(), 0)].into_iter());
        stall.has_ever_advanced = !awaits_first_call;
    }

    /// Ends every wait of this rank's lanes, now and until a reset. What they bring is then refused.
    pub(crate) fn cancel(&self) {
        // Cancelling twice would erase that a piece was sent in between.
        let _one_at_a_time = self.stall.lock();
        if !self.is_set(self.map.state(self.map.rank, state::IS_CANCELLED)) {
            self.store(self.map.cancelling());
        }
    }

    /// Times the lanes' waits, when it is called regularly. Returns whether they are in vain: one has
    /// lasted for the timeout, or a peer has gone on without waiting.
    pub(crate) fn are_waits_vain(&self) -> bool {
        let (map, stall) = (self.map, &mut *self.stall.lock());
        let step = std::mem::replace(&mut stall.last_look, Instant::now()).elapsed();
        let is_busy = self.is_set(map.is_sending()) || self.is_set(map.is_receiving());
        // Relaxed: the word guards no other data.
        let has_advanced = self.word(map.has_advanced()).swap(0, Ordering::Relaxed) != 0;
        stall.has_ever_advanced |= has_advanced;
        let timeout = self.timeouts[usize::from(stall.has_ever_advanced)];
        // A job that was paused as a whole has lost no rank, so a long step counts for little.
        let longer = stall.length + step.min(timeout / 4);
        stall.length = if is_busy && !has_advanced { longer } else { Duration::ZERO };
        let has_gone_on = |peer| {
            let word = |offset| self.is_set(map.state(peer, offset));
            state::may_spoil(word(state::IS_CANCELLED), word(state::HAS_SENT), false)
        };
        stall.length > timeout || (is_busy && map.peers().any(has_gone_on))
    }

    /// For how long the lanes have been waiting for `peer`, if that has been long.
    pub(crate) fn wait_for(&self, peer: u32) -> Option<Duration> {
        let (map, length) = (self.map, self.stall.lock().length);
        let has_sent = (0..SLOTS).any(|slot| self.is_set(map.full(map.rank, slot, peer)[0]));
        let has_read = (0..SLOTS).all(|slot| self.is_set(map.free(map.rank, slot, peer)));
        let is_late = (self.is_set(map.is_receiving()) && !has_sent)
            || (self.is_set(map.is_sending()) && !has_read);
        (is_late && peer != map.rank && !length.is_zero()).then_some(length)
    }

    fn store(&self, stores: impl Iterator<Item = (DeviceAddress, u32)>) {
        // Release: pairs with the lanes' waits, and keeps these stores in their order.
        stores.for_each(|(at, value)| self.word(at).store(value, Ordering::Release));
    }

    fn is_set(&self, at: DeviceAddress) -> bool {
        // Relaxed: the host only decides from these words when to stop waiting.
        self.word(at).load(Ordering::Relaxed) != 0
    }

    fn word(&self, at: DeviceAddress) -> &AtomicU32 {
        // SAFETY: the map gives aligned words of the pages, which `self` keeps mapped.
        unsafe { AtomicU32::from_ptr(std::ptr::with_exposed_provenance_mut(at as usize)) }
    }
}
