//! A whole pack at any even address: four words, or else three words between two halves.

use core::array::from_fn;

use crate::abi::Pack;
use crate::hardware::{Target, Thread};

/// Loads a pack, or returns zeros if the target is not enabled.
///
/// # Safety
/// An enabled target is even, and its pack lies in a tensor of the arguments.
pub(super) unsafe fn load(thread: impl Thread, from: Target) -> Pack {
    let parts = Parts::of(from);
    // SAFETY: each part is aligned, and lies within the pack.
    let (words, head, tail): ([u32; 4], _, _) = unsafe {
        let words = from_fn(|i| thread.load_word(parts.word(i), 0));
        (words, thread.load_half(parts.half(0)), thread.load_half(parts.half(14)))
    };
    let [a, b, c, _] = words;
    let shifted = [head | a << 16, a >> 16 | b << 16, b >> 16 | c << 16, c >> 16 | tail << 16];
    Pack(from_fn(|i| if parts.has_halves { shifted[i] } else { words[i] }))
}

/// # Safety
/// As for [`load`].
pub(super) unsafe fn store(thread: impl Thread, to: Target, Pack(words): Pack) {
    let (parts, [a, b, c, d]) = (Parts::of(to), words);
    let shifted = [a >> 16 | b << 16, b >> 16 | c << 16, c >> 16 | d << 16, 0];
    // SAFETY: each part is aligned, and lies within the pack.
    unsafe {
        for i in 0..4 {
            thread.store_word(parts.word(i), if parts.has_halves { shifted[i] } else { words[i] });
        }
        thread.store_half(parts.half(0), a);
        thread.store_half(parts.half(14), d >> 16);
    }
}

/// The aligned accesses that cover a pack.
#[derive(Clone, Copy)]
struct Parts {
    pack: Target,
    has_halves: bool,
}

impl Parts {
    fn of(pack: Target) -> Self {
        Self { pack, has_halves: !pack.address.is_multiple_of(4) }
    }

    fn word(self, i: usize) -> Target {
        let address = self.pack.address.wrapping_add(self.pack.address % 4 + 4 * i as u64);
        Target::when(self.pack.enabled & ((i < 3) | !self.has_halves), address)
    }

    fn half(self, offset: u64) -> Target {
        Target::when(self.pack.enabled & self.has_halves, self.pack.address.wrapping_add(offset))
    }
}
