//! Paths by the names that plans print.

use allfuse_kernels::abi::needs::Buffers;
use allfuse_kernels::collective::{KERNELS, Path};
use itertools::Itertools;

pub(crate) fn path(name: &str) -> Path {
    KERNELS.iter().map(|listing| listing.path).find(|path| path.name == name).unwrap()
}

/// The paths of the all-reduce of rows whose kernels talk to their peers. The copied one has
/// [a model of its own](crate::verifier::lanes).
pub(crate) fn all_reduces() -> Vec<Path> {
    let listings = KERNELS.iter().filter(|listing| !listing.kernel.has_spans);
    listings
        .map(|listing| listing.path)
        .filter(|path| path.needs.buffers != Buffers::Copied)
        .unique()
        .collect()
}

pub(crate) fn is_flagged(path: Path) -> bool {
    path.needs.buffers == Buffers::Flagged
}
