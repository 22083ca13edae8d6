//! One short function for each algorithm, and the table of the kernels that are made from them.
//!
//! A block works through its tiles, one in each round. A tile is part of a row, and is cut into
//! runs of 32 packs, one pack to each lane of a warp. Every warp runs the algorithm's function. The
//! control warp does so with no packs: it does the handshakes and attends the barriers.

mod copied;
mod entry;
mod flagged;
mod gather;
mod grouped;
#[cfg(not(target_arch = "nvptx64"))]
mod load;
mod messages;
mod one_shot;
mod posted;
mod pull;
mod roles;
mod scatter;
mod summarize;
mod table;
mod two_shot;

pub use entry::{ADMISSION, Entry, Path, TRANSFER};
#[cfg(not(target_arch = "nvptx64"))]
pub use load::ptx_of;
pub use table::{Family, GROUPED, KERNELS, Listing, find};

use crate::abi::needs::Needs;
use crate::fusion::{Epilogue, Prologue};
use crate::hardware::Element;
use crate::sync::Warp;

/// The steps that turn every rank's tensor of `E` into a result, with `K` packs a thread.
trait Algorithm {
    /// The name that plans print and tuning files hold.
    const NAME: &str;
    const NEEDS: Needs;

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    );
}
