//! A stand-in for a suspended rank's registered memory, for graphs that are replayed anyway.
//!
//! Such a graph's kernels give up, but still read their inputs and write NaN to their outputs. An
//! unmapped address would ruin the context, so one small allocation is mapped there over and over.

use std::ops::Range;

use crate::Result;
use crate::platform::sharing::{HandleKind, Held, Sharing};

/// A process can have only so many mappings. This many granules of 2 MiB, a GPU's granularity,
/// cover the most memory that can be registered.
const MAX_MAPPINGS: usize = 1025;

/// Maps scratch memory at these offsets from `base`, widened to whole granules. The mappings keep
/// that memory alive.
///
/// # Safety
/// The granules must be unmapped, and within a reservation that outlives the result.
pub(super) unsafe fn cover(
    sharing: &dyn Sharing,
    base: u64,
    offsets: Range<usize>,
) -> Result<Vec<Held<()>>> {
    let mut mappings = Vec::new();
    if offsets.is_empty() {
        return Ok(mappings);
    }
    let granule = sharing.granularity()?;
    let mut start = offsets.start / granule * granule;
    let granules = (offsets.end - start).div_ceil(granule);
    let end = start + granules * granule;
    // An allocation can only be mapped whole, so single granules cover the remainder.
    for bytes in [granules.div_ceil(MAX_MAPPINGS) * granule, granule] {
        if start == end {
            break;
        }
        let memory = sharing.allocate(bytes, HandleKind::InProcess)?;
        while start + bytes <= end {
            // SAFETY: the caller's promise.
            mappings.push(unsafe { sharing.map(&memory, base + start as u64, bytes) }?);
            start += bytes;
        }
    }
    Ok(mappings)
}
