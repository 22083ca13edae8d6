//! Collectives on rows whose columns are spread over the ranks, and stay where they are.
//!
//! A rank reduces its part of a row to one pack. A round takes a band of rows, with a lane for each
//! row's pack, so that one exchange serves them all.

use core::marker::PhantomData;

use super::Algorithm;
use crate::abi::Pack;
use crate::abi::needs::{Adder, Buffers, Needs};
use crate::block::{Elements, Select, Tile};
use crate::exchange::{Flagged, Slots};
use crate::fusion::{Epilogue, Prologue, Summary};
use crate::hardware::{Element, Thread};
use crate::sync::Warp;

/// Every rank posts its packs, and reads and combines all the ranks'.
pub(super) struct Summarize<S>(PhantomData<S>);

impl<S: Summary> Algorithm for Summarize<S> {
    const NAME: &str = "summary";
    const NEEDS: Needs =
        Needs { has_bands: true, ..Needs::new(Buffers::Flagged, Adder::Summaries) };

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        warp.for_each_tile::<E, K>(|warp, band| {
            let own = summarize(warp, band, input);

            let mut buffers = Flagged::new(warp);
            buffers.post_summaries(band, own);
            buffers.announce();
            let all = buffers.fold_summaries(band, own, S::NONE, S::combine);

            store(band, buffers.verdict([all.into(); K]), output, output.load(band));
        });
    }
}

/// Summary in one round: every rank sends its packs to all the others, and combines theirs.
pub(super) struct PushedSummary<S>(PhantomData<S>);

impl<S: Summary> Algorithm for PushedSummary<S> {
    const NAME: &str = "pushed summary";
    const NEEDS: Needs =
        Needs { has_bands: true, ..Needs::new(Buffers::Lamport, Adder::Summaries) };

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        warp.for_each_tile::<E, K>(|warp, band| {
            let operands = output.load(band);
            let own = summarize(warp, band, input);
            warp.await_row(); // After a timeout on a row, the peers must get nothing.

            let mut slots = Slots::new(warp, band);
            slots.send_summaries(own);
            let all = slots.fold_summaries(own, S::NONE, S::combine);

            store(band, slots.end_round([all.into(); K]), output, operands);
        });
    }
}

/// Starts the round. Returns the summary of the band's `n`th row to lane `n`.
fn summarize<W: Warp, E: Element, const K: usize>(
    warp: &mut W,
    band: Tile<W::Thread, E, K>,
    input: impl Prologue,
) -> Pack {
    // The prologue talks to the row's other blocks, so the block must know its turn first.
    warp.begin_round(band.round);
    warp.quick_barrier();
    let mut own = Pack::ZERO;
    band.for_each_of_band(|tile| {
        own = Pack::select(tile.lane == tile.slot, input.load(tile)[0], own)
    });
    own
}

/// Finishes each row of a band with its lane's summary. `operands` are those of the first row.
fn store<T: Thread, E: Element, const K: usize, O: Epilogue>(
    band: Tile<T, E, K>,
    all: [Elements; K],
    output: O,
    mut operands: O::Operands<K>,
) {
    if !band.needs_summaries() {
        return;
    }
    band.for_each_of_band(|tile| {
        output.store(tile, [all[0].pack().of_lane(tile.cx.thread, tile.slot).into(); K], operands);
        let next = tile.next_of_band();
        if next.slot != 0 {
            operands = output.load(next);
        }
    });
}
