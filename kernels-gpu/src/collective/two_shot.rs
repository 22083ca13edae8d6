//! All-reduce in two hops: a reduce-scatter, then an all-gather.
//!
//! Tiles and slots are as in [one-shot](super::one_shot). A *run* is a warp's 32 adjacent packs.

use super::Algorithm;
use crate::abi::needs::{Adder, Buffers, Needs};
use crate::exchange::{Slots, for_owned_runs};
use crate::fusion::{Epilogue, Prologue};
use crate::hardware::Element;
use crate::sync::Warp;

/// The runs of a tile are dealt to the ranks. Every rank sends each run to its owner, which adds
/// them up and sends the sum to all the others.
pub(super) struct TwoShot;

impl Algorithm for TwoShot {
    const NAME: &str = "two-shot";
    const NEEDS: Needs = Needs::new(Buffers::Lamport, Adder::RunOwner);

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        warp.for_each_tile::<E, K>(|warp, tile| {
            let own = input.load(tile);
            let operands = output.load(tile); // Early, so that the exchange hides the latency.

            let mut slots = Slots::begin_round(warp, tile);
            slots.send_to_owners(own);
            let owned_sums = for_owned_runs(tile, own, |run, addend| {
                let sum = slots.sum_of_run(run, addend);
                slots.send_sum_to_all(run, sum);
                sum
            });
            let sum = slots.gather_sums(owned_sums);
            let sum = slots.end_round(sum); // NaN if a peer is missing, or in another call.

            output.store(tile, sum, operands);
        });
    }
}
