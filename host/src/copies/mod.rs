//! The exchange of addends by the copy engines, which holds no SM.
//!
//! Each rank has two *lanes*: streams of its own, one that sends and one that receives. An addend is
//! cut into [pieces], which pass through a few slots of shared memory. The lanes wait for one another
//! at [gates], which lie in host memory so that a host can always end those waits.

mod gates;
mod lanes;
pub(crate) mod pieces;

pub(crate) use gates::{Gates, Map};
pub(crate) use lanes::{Landing, Lanes};
pub(crate) use pieces::Transfer;

/// The pieces that a rank can have sent before its peers have read the first.
pub(crate) const SLOTS: usize = 4;
pub(crate) const SLOT_BYTES: usize = 2 << 20;
/// An ordinary call has no scratch of its caller's, so its rows take turns in two buffers of this size.
pub(crate) const CHUNK_BYTES: usize = 4 << 20;
/// All that a rank holds for its copies, but for the gates.
pub(crate) const WORKSPACE_BYTES: usize = SLOTS * SLOT_BYTES + 2 * CHUNK_BYTES;
