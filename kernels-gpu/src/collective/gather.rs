//! All-gather and broadcast. Every bit pattern arrives as it was.

use super::Algorithm;
use crate::abi::Pack;
use crate::abi::needs::{Adder, Buffers, MAX_DATA_THREADS, Needs};
use crate::block::Tile;
use crate::exchange::{Flagged, Ring, Slots};
use crate::fusion::{Epilogue, Prologue};
use crate::hardware::{Element, Thread, rarely};
use crate::sync::Warp;

/// Every source posts a band of tiles, and every rank reads those of all other sources.
pub(super) struct Gather;

impl Algorithm for Gather {
    const NAME: &str = "gather";
    const NEEDS: Needs =
        Needs { has_bands: true, streams: true, ..Needs::new(Buffers::Flagged, Adder::Nobody) };

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        warp.for_each_tile::<E, K>(|warp, band| {
            warp.begin_round(band.round);
            let mut buffers = Flagged::new(warp);
            band.for_each_of_band(|tile| {
                let own_tile = tile.of_own_source();
                let own = input.load(own_tile);
                buffers.post(own_tile, own);
                store(output, own_tile.empty_if(tile.cx.gathers_in_place()), own);
            });
            buffers.announce();
            band.for_each_of_band(|tile| {
                buffers.read_other_sources(tile, |tile, packs| store(output, tile, packs));
            });
            if !warp.confirm() {
                band.for_each_of_band(|tile| spoil(output, tile));
            }
        });
    }
}

/// Gather for long broadcasts, in a [pipeline](super::pull): every source stages its tiles, and every
/// rank later reads those of all other sources.
pub(super) struct PullGather;

impl Algorithm for PullGather {
    const NAME: &str = "pipelined gather";
    const NEEDS: Needs = Needs::new(Buffers::Ring, Adder::Nobody);

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        let mut ring = Ring::<_, E, K>::new(warp);
        ring.for_each_round(|ring, round| {
            let own_tile = round.to_stage().of_own_source();
            let own = input.load(own_tile);
            ring.begin_round(round);
            ring.stage(own_tile, own);
            store(output, own_tile.empty_if(own_tile.cx.gathers_in_place()), own);
            let Some(tile) = round.to_add() else { return ring.end_filling_round() };
            ring.read_other_sources(tile, |tile, packs| store(output, tile, packs));
            if !ring.confirm() {
                spoil(output, tile);
            }
        });
        ring.await_readers();
    }
}

/// Gather for decode: every source sends its tile to all the other ranks.
pub(super) struct PushedGather;

impl Algorithm for PushedGather {
    const NAME: &str = "pushed gather";
    const NEEDS: Needs = Needs {
        // On some GPUs a larger block would have too few registers.
        longest_tile: MAX_DATA_THREADS / 2,
        ..Needs::new(Buffers::Lamport, Adder::Nobody)
    };

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        warp.for_each_tile::<E, K>(|warp, tile| {
            let own = input.load(tile.of_own_source());

            let mut slots = Slots::begin_round(warp, tile);
            slots.send_exactly(own);
            slots.receive_each_source(own, |tile, packs| store(output, tile, packs));
            if !slots.retire().confirm() {
                spoil(output, tile);
            }
        });
    }
}

fn store<T: Thread, E: Element, const K: usize>(
    output: impl Epilogue,
    tile: Tile<T, E, K>,
    packs: [Pack; K],
) {
    output.store(tile, packs.map(Into::into), output.load(tile));
}

/// After a fault, overwrites the output. No thread could hold all sources' packs until the verdict.
fn spoil<T: Thread, E: Element, const K: usize>(output: impl Epilogue, tile: Tile<T, E, K>) {
    rarely();
    (0..tile.cx.world_size).for_each(|rank| store(output, tile.of_source(rank), [Pack::EMPTY; K]));
}
