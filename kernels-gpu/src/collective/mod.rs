//! One short function for each algorithm, and the table of the kernels that are made from them.
//!
//! A block works through its tiles, one in each round. A tile is part of a row, and is cut into
//! runs of 32 packs, one pack to each lane of a warp. The function is what each warp does. The
//! control warp runs it too, with no packs: it does the handshakes and attends the barriers.

mod entry;
mod flagged;
mod gather;
#[cfg(not(target_arch = "nvptx64"))]
mod load;
mod one_shot;
mod posted;
mod pull;
mod roles;
mod scatter;
mod summarize;
mod table;
mod two_shot;

pub use entry::{ADMISSION, Entry, Path};
#[cfg(not(target_arch = "nvptx64"))]
pub use load::ptx_of;
pub use table::{Family, KERNELS, Listing, find};

use crate::abi::needs::Needs;
use crate::fusion::{Epilogue, Prologue};
use crate::hardware::Element;
use crate::sync::Warp;

/// A way to turn every rank's tensor of `E` into a result, with `K` packs a thread.
trait Algorithm {
    /// As plans print it. Tuning files hold these names.
    const NAME: &str;
    const NEEDS: Needs;

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    );
}
