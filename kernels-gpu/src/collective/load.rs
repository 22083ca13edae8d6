//! The PTX of one entry point, as the driver gets it.

use alloc::string::String;

use super::{KERNELS, TRANSFER};
use crate::abi::grouped::MAX_MEMBER_TILE_PACKS;
use crate::abi::kernel::{MAX_BLOCK_THREADS, runs_in_clusters};
use crate::abi::layout::shared;
use crate::abi::{Constants, WARP_SIZE, messages};
use crate::hardware::specialize::{Launches, Malformed, specialize};

/// Takes an entry point out of its module's text, and settles its constants and its launch bounds.
pub fn ptx_of(module: &str, entry: &str, constants: Constants) -> Result<String, Malformed> {
    let listings = KERNELS.iter().filter(|listing| entry.rsplit("__").next() == Some(listing.name));
    let mut kernels = listings.map(|listing| listing.kernel);
    let kernel = kernels.find(|kernel| kernel.needs.compresses == constants.compresses);
    let of_transfer = messages::most_warps(constants.generation) * WARP_SIZE;
    let unlisted = if entry == TRANSFER { of_transfer } else { MAX_BLOCK_THREADS };
    let most_threads = kernel.map_or(unlisted, |kernel| {
        let alone = kernel.most_threads(constants.generation);
        let of_member = kernel.block_threads(MAX_MEMBER_TILE_PACKS / kernel.packs);
        if entry.starts_with("grouped__") { alone.min(of_member) } else { alone }
    });
    let (in_clusters, shared_bytes) = (runs_in_clusters(constants), shared::bytes(constants));
    let blocks_per_sm = kernel.map_or(1, |kernel| kernel.blocks_per_sm(constants));
    specialize(
        module,
        entry,
        constants,
        Launches { most_threads, blocks_per_sm, in_clusters, shared_bytes },
    )
}
