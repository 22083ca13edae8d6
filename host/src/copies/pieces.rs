//! The protocol of the lanes: a rank copies each piece to a slot of its own, and its peers copy it on
//! to their scratch.
//!
//! Every transfer starts at slot 0 and leaves the gates as it found them, so a graph can replay it.
//! A piece is announced by a *tag*, which is a hash of its call. A receiver waits for that very tag,
//! so it never takes another call's piece for its own.

use allfuse_kernels::abi::copies::state;
use arrayvec::ArrayVec;

use super::gates::Map;
use super::{SLOT_BYTES, SLOTS};
use crate::platform::Access::{self, Await, Store};
use crate::platform::Lane;
use crate::platform::sharing::Window;
use crate::{DeviceAddress, Result};

/// A peer can copy a piece in while the next goes out, so a transfer has this many if they are long enough.
const FEWEST_PIECES: usize = 2;
/// A shorter piece takes less time than its gates.
const SHORTEST_PIECE: usize = 512 << 10;
const TAGS: u32 = 1 << 31;

type Accesses = ArrayVec<Access, 255>;

/// The exchange of one addend with every peer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    /// A hash of all that the ranks compare of the call.
    pub name: u32,
    pub from: DeviceAddress,
    /// Where the peers' addends go, end to end, from the next rank's on.
    pub to: DeviceAddress,
    /// Where every rank's [`state`] goes, after the last piece.
    pub states: DeviceAddress,
    /// The size of an addend: not zero.
    pub bytes: usize,
}

/// A part of a transfer that fits a slot.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    transfer: Transfer,
    pub slot: usize,
    offset: usize,
    bytes: usize,
}

impl Transfer {
    pub(crate) fn pieces(self) -> impl Iterator<Item = Piece> {
        let count = self.bytes.div_ceil(SLOT_BYTES).max(FEWEST_PIECES);
        let longest = self.bytes.div_ceil(count).next_multiple_of(4096).max(SHORTEST_PIECE);
        (0..self.bytes).step_by(longest).enumerate().map(move |(index, offset)| {
            let bytes = longest.min(self.bytes - offset);
            Piece { transfer: self, slot: index % SLOTS, offset, bytes }
        })
    }
}

impl Piece {
    /// Waits until every peer has read the slot, fills it, and announces it.
    ///
    /// # Safety
    /// The transfer's memory, the gates and the slots must stay mapped until the lane has run this.
    pub(crate) unsafe fn send(
        self,
        lane: &(impl Lane + ?Sized),
        map: Map,
        slots: Window,
    ) -> Result<()> {
        let free = map.peers().map(|peer| map.free(map.rank, self.slot, peer));
        let mut before = Accesses::from_iter(self.is_first().then_some(Store(map.is_sending(), 1)));
        before.extend(free.flat_map(|gate| [Await(gate, 1), Store(gate, 0)]));
        before.push(Store(map.state(map.rank, state::HAS_SENT), 1));

        let mut after = Accesses::new();
        for peer in map.peers() {
            let ([first, second], [tag, complement]) =
                (map.full(peer, self.slot, map.rank), self.tag());
            // The peer waits for the first word and then for the second, so the second needs no clearing.
            after.extend([Store(second, complement), Store(first, tag)]);
        }
        after.extend(self.is_last().then_some(Store(map.is_sending(), 0)));

        let from = self.transfer.from + self.offset as u64;
        // SAFETY: the caller's promise.
        unsafe {
            lane.access(&before)?;
            lane.copy(self.slot_of(map.rank, slots), from, self.bytes)?;
            lane.access(&after)
        }
    }

    /// For each peer: waits for its piece, copies it to the scratch, and frees its slot.
    ///
    /// # Safety
    /// As for [`Self::send`].
    pub(crate) unsafe fn receive(
        self,
        lane: &(impl Lane + ?Sized),
        map: Map,
        slots: Window,
    ) -> Result<()> {
        let Transfer { to, states, bytes: stride, .. } = self.transfer;
        let mut accesses =
            Accesses::from_iter(self.is_first().then_some(Store(map.is_receiving(), 1)));
        for (index, peer) in map.peers().enumerate() {
            let ([first, second], [tag, complement]) =
                (map.full(map.rank, self.slot, peer), self.tag());
            accesses.extend([Await(first, tag), Await(second, complement)]);
            let to = to + (index * stride + self.offset) as u64;
            // SAFETY: the caller's promise.
            unsafe {
                lane.access(&accesses.take())?;
                lane.copy(to, self.slot_of(peer, slots), self.bytes)?;
            }
            accesses.extend([Store(first, 0), Store(map.free(peer, self.slot, map.rank), 1)]);
        }
        accesses.push(Store(map.has_advanced(), 1));
        accesses.extend(self.is_last().then_some(Store(map.is_receiving(), 0)));
        // SAFETY: the caller's promise.
        unsafe {
            lane.access(&accesses)?;
            if self.is_last() {
                lane.copy(states, map.state(0, 0), (map.world_size * state::BYTES) as usize)?;
            }
        }
        Ok(())
    }

    /// A lane can only wait for "at least". Both words are that high only if they hold this tag.
    fn tag(self) -> [u32; 2] {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.transfer.name);
        hasher.update(&self.offset.to_le_bytes());
        let tag = 1 + hasher.finalize() % (TAGS - 1);
        [tag, TAGS - tag]
    }

    fn slot_of(self, rank: u32, slots: Window) -> DeviceAddress {
        slots.of_rank(rank) + (self.slot * SLOT_BYTES) as u64
    }

    fn is_first(self) -> bool {
        self.offset == 0
    }

    fn is_last(self) -> bool {
        self.offset + self.bytes == self.transfer.bytes
    }
}
