//! The lock that lets one communicator at a time fill a context's SMs.
//!
//! The lock is one word of device memory for each context. Zero means free. Any other value is a
//! *claim*: the holder's count of lost attempts in the upper bits, and its id in the lower. The
//! larger claim has priority, so a call that keeps losing wins in the end.

const ID_BITS: u32 = 21;
const MOST_ATTEMPTS: u32 = u32::MAX >> ID_BITS;

pub(crate) const FREE: u32 = 0;

/// A communicator's id, from a random number that its ranks share. Never zero, which means free.
pub const fn owner_id(random: u32) -> u32 {
    1 + random % ((1 << ID_BITS) - 1)
}

pub(crate) fn claim(owner_id: u32, lost_attempts: u32) -> u32 {
    lost_attempts.min(MOST_ATTEMPTS) << ID_BITS | owner_id
}

pub(crate) const fn owner_of(claim: u32) -> u32 {
    claim % (1 << ID_BITS)
}
