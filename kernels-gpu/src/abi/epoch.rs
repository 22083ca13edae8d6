//! A channel's turn words: whose turn it is, and the state that one call hands to the next.
//!
//! Each of the two words holds a ticket in its upper bits and part of the `Epoch` in its lower. A
//! call may use the channel only if both hold its ticket, so it never mixes two calls' states.

/// The low bits hold the state. Tickets wrap in the rest, and are only compared for equality.
const STATE_BITS: u32 = 12;
/// Set in the first word by every call that succeeds. Until then the first call's timeout applies.
pub const HAS_RUN: u32 = 1 << (STATE_BITS - 1);

/// The turn words with which the host closes a channel.
pub const NOBODYS_TURN: [u32; 2] = nobodys_turn(0);

/// Turn words that no ticket matches, even if a running call still passes `first` on.
pub(crate) const fn nobodys_turn(first: u32) -> [u32; 2] {
    [first, first ^ (1 << 31)]
}

/// The state of a channel's protocols. Every thread of a block advances its own copy.
#[derive(Clone, Copy, Default)]
pub(crate) struct Epoch {
    /// The number of handshakes so far. Only the low two bits matter.
    pub handshakes: u32,
    /// The staging buffer that is filled next: 0 or 1.
    pub staging_buffer: u32,
    /// How many runs of the other staging buffer are yet to be cleared.
    pub stale_runs: u32,
    /// The Lamport buffer that is filled next: 0 to 2.
    pub lamport_buffer: u32,
    /// How many rows of the previous Lamport buffer are yet to be cleared.
    pub stale_rows: u32,
    /// Whether multicast filled the stale rows, which then hold this rank's own packs too.
    pub was_multicast: bool,
}

impl Epoch {
    pub(crate) fn decode([first, second]: [u32; 2]) -> Self {
        Self {
            handshakes: first,
            staging_buffer: (first >> 2) % 2,
            stale_runs: (first >> 3) % 64,
            lamport_buffer: second % 4,
            was_multicast: (second >> 2) % 2 != 0,
            stale_rows: (second >> 3) % 256,
        }
    }

    pub(crate) fn count_handshake(&mut self) {
        self.handshakes = self.handshakes.wrapping_add(1);
    }

    /// The turn words that hand this state to a ticket.
    pub(crate) fn encode(self, ticket: u32) -> [u32; 2] {
        let first = (self.handshakes % 4) | self.staging_buffer << 2 | self.stale_runs << 3;
        let second =
            self.lamport_buffer | u32::from(self.was_multicast) << 2 | self.stale_rows << 3;
        [first | HAS_RUN, second].map(|state| ticket << STATE_BITS | state)
    }
}

/// Whether turn words give the channel to this ticket.
pub(crate) fn is_turn_of(ticket: u32, [first, second]: [u32; 2]) -> bool {
    let ticket = ticket << STATE_BITS;
    ((first ^ ticket) | (second ^ ticket)) >> STATE_BITS == 0
}
