//! Up to a pack of bytes, at any address.

use core::array::from_fn;

use crate::abi::{Address, PACK_BYTES, Pack};
use crate::hardware::{Target, Thread, rarely};

/// Some adjacent bytes of a tensor of the arguments.
#[derive(Clone, Copy)]
pub(super) struct Bytes {
    pub address: Address,
    count: u32,
}

impl Bytes {
    /// # Safety
    /// The first `count` bytes at `address`, and at most a pack, lie in a tensor of the arguments.
    pub(super) unsafe fn new(address: Address, count: u64) -> Self {
        Self { address, count: count.min(PACK_BYTES.into()) as u32 }
    }

    /// Loads the bytes, padded with zeros to a pack.
    pub(super) fn load(self, thread: impl Thread) -> Pack {
        // SAFETY: each enabled access is aligned, and lies within the bytes.
        unsafe {
            let pack = thread.load(Target::when(self.is_pack(), self.address), Pack::ZERO);
            if self.is_pack() || self.count == 0 {
                return pack;
            }
            rarely();
            let byte = |i: usize| thread.load_byte(self.at(i as u32)) << (i % 4 * 8);
            Pack(from_fn(|word| (0..4).fold(0, |bytes, i| bytes | byte(4 * word + i))))
        }
    }

    /// Stores the first bytes of `pack`.
    pub(super) fn store(self, thread: impl Thread, mut pack: Pack) {
        // SAFETY: each enabled access is aligned, and lies within the bytes.
        unsafe {
            thread.store(Target::when(self.is_pack(), self.address), pack);
            let mut done = if self.is_pack() { PACK_BYTES } else { 0 };
            while done < self.count {
                rarely();
                let Pack([word, b, c, d]) = pack;
                (0..4).for_each(|i| thread.store_byte(self.at(done + i), word >> (8 * i)));
                // Shifts the words down, since an index would put the pack in local memory.
                (pack, done) = (Pack([b, c, d, 0]), done + 4);
            }
        }
    }

    pub(super) fn is_pack(self) -> bool {
        (self.count == PACK_BYTES) & self.address.is_multiple_of(PACK_BYTES.into())
    }

    fn at(self, offset: u32) -> Target {
        Target::when(offset < self.count, self.address + u64::from(offset))
    }
}
