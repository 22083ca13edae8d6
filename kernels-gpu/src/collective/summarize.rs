//! Collectives on rows whose columns are spread over the ranks, and stay where they are.

use core::marker::PhantomData;

use super::Algorithm;
use crate::abi::needs::{Adder, Buffers, Needs};
use crate::exchange::{Flagged, Slots};
use crate::fusion::{Epilogue, Prologue, Summary};
use crate::hardware::Element;
use crate::sync::Warp;

/// Every rank reduces its part of a row to one pack, and reads and combines all the ranks' packs.
pub(super) struct Summarize<S>(PhantomData<S>);

impl<S: Summary> Algorithm for Summarize<S> {
    const NAME: &str = "summary";
    const NEEDS: Needs = Needs::new(Buffers::Flagged, Adder::Summaries);

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        warp.for_each_tile::<E, K>(|warp, tile| {
            // The prologue talks to the row's other blocks, so the block must know its turn first.
            warp.begin_round(tile.round);
            warp.quick_barrier();
            let own = input.load(tile)[0];

            let mut buffers = Flagged::new(warp);
            buffers.post_summary(tile, own);
            buffers.announce();
            let all = buffers.fold_summaries(tile, own, S::NONE, S::combine);

            output.store(tile, buffers.verdict([all.into(); K]), output.load(tile));
        });
    }
}

/// Summary for decode: every rank sends its one pack to all the others, and combines theirs.
pub(super) struct PushedSummary<S>(PhantomData<S>);

impl<S: Summary> Algorithm for PushedSummary<S> {
    const NAME: &str = "pushed summary";
    const NEEDS: Needs = Needs::new(Buffers::Lamport, Adder::Summaries);

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        warp.for_each_tile::<E, K>(|warp, tile| {
            let operands = output.load(tile);
            // The prologue talks to the row's other blocks, so the block must know its turn first.
            warp.begin_round(tile.round);
            warp.quick_barrier();
            let own = input.load(tile)[0];
            warp.await_row(); // After a timeout on the row, the peers must get nothing.

            let mut slots = Slots::new(warp, tile);
            slots.send_summary(own);
            let all = slots.fold_summaries(own, S::NONE, S::combine);

            output.store(tile, slots.end_round([all.into(); K]), operands);
        });
    }
}
