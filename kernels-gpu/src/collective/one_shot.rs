//! All-reduce in one hop: the lowest latency, and the most bytes.
//!
//! A *tile* is a block's part of a row, of which each thread holds `K` packs of 16 bytes. A *slot*
//! holds one pack in the receiver's memory. The receiver polls until the slot's sentinel is gone.

use super::Algorithm;
use crate::abi::needs::{Adder, Buffers, Needs};
use crate::exchange::Slots;
use crate::fusion::{Epilogue, Prologue};
use crate::hardware::Element;
use crate::sync::Warp;

/// Every rank sends its tile to all the others, and each adds them up.
pub(super) struct OneShot;

impl Algorithm for OneShot {
    const NAME: &str = "one-shot";
    const NEEDS: Needs = Needs::new(Buffers::Lamport, Adder::EveryRank);

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        warp.for_each_tile::<E, K>(|warp, tile| {
            let own = input.load(tile);
            let operands = output.load(tile); // Early, so that the exchange hides the latency.

            let mut slots = Slots::begin_round(warp, tile);
            slots.send_to_all(own);
            let sum = slots.sum_of_all(own);
            let sum = slots.end_round(sum); // NaN if a peer is missing, or in another call.

            output.store(tile, sum, operands);
        });
    }
}
