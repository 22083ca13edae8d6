//! What the transfer kernel's record says of a message.

use allfuse_kernels::abi::fault::{Cause, Finding};
use allfuse_kernels::abi::messages::SIZE_PART_BITS;

use super::Fault;

/// The fault that `rank` has found in a transfer.
pub(super) fn diagnose(rank: usize, finding: Finding, departed: Option<usize>) -> Fault {
    let [low, high, peer_low, peer_high] = finding.header.call().0.map(|word| word as usize);
    let (peer, bytes) = (finding.peer as usize, high << SIZE_PART_BITS | low);
    match finding.cause {
        Cause::Mismatch => {
            let sent = peer_high << SIZE_PART_BITS | peer_low;
            Fault::WrongMessage { rank, peer, expected: bytes, sent }
        }
        Cause::Timeout | Cause::Alarm if finding.peer != Finding::NOBODY => {
            let is_send = finding.header.label() != 0;
            Fault::Undelivered { rank, peer, bytes, is_send, has_peer_left: departed == Some(peer) }
        }
        _ => Fault::Aborted { rank },
    }
}
