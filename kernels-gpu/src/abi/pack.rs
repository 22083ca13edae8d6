//! The unit of every transfer.

/// The size of a [`Pack`].
pub const PACK_BYTES: u32 = 16;

/// The word that marks a slot as empty. It is a NaN in every element type, so signed zeros and
/// subnormals travel unchanged.
pub const SENTINEL: u32 = u32::MAX;

/// Sixteen bytes of a row: the widest access that a thread can make.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C, align(16))]
pub struct Pack(pub [u32; 4]);

impl Pack {
    /// An empty slot. Also a pack of NaNs.
    pub const EMPTY: Self = Self([SENTINEL; 4]);
    /// All bits clear.
    pub const ZERO: Self = Self([0; 4]);

    /// Replaces any sentinel word with another NaN, which a receiver cannot take for an empty slot.
    pub fn sendable(self) -> Self {
        Self(self.0.map(|word| word.min(SENTINEL - 1)))
    }

    /// What [`Self::sendable`] can lose: the lowest bit of each word.
    pub(crate) fn low_bits(self) -> Self {
        Self(self.0.map(|word| word & 1))
    }

    /// Whether a word is the sentinel or its replacement, which [`Self::sendable`] makes equal.
    pub(crate) fn is_ambiguous(self) -> bool {
        self.largest_word() >= SENTINEL - 1
    }

    /// Undoes [`Self::sendable`].
    pub(crate) fn with_low_bits(self, low_bits: Self) -> Self {
        Self(core::array::from_fn(|i| self.0[i] | low_bits.0[i]))
    }

    /// Whether all of the pack has been written. Its words may land one at a time, in any order.
    pub fn has_arrived(self) -> bool {
        self.largest_word() != SENTINEL
    }

    /// Whether every pack [has arrived](Self::has_arrived).
    pub fn all_arrived<const N: usize>(packs: &[Self; N]) -> bool {
        (0..N).fold(true, |all, i| all & packs[i].has_arrived())
    }

    fn largest_word(self) -> u32 {
        let [a, b, c, d] = self.0;
        a.max(b).max(c.max(d))
    }
}
