//! Collectives in which each row belongs to one rank, its owner.

use core::array::from_fn;

use super::Algorithm;
use crate::abi::Pack;
use crate::abi::needs::{Adder, Buffers, Needs};
use crate::block::Select;
use crate::exchange::{Flagged, Slots};
use crate::fusion::{Epilogue, Prologue};
use crate::hardware::Element;
use crate::sync::Warp;

/// Reduce-scatter, and reduce. Every rank posts the rows of a band that others own, then reads and
/// adds up its own.
pub(super) struct Scatter;

impl Algorithm for Scatter {
    const NAME: &str = "scatter";
    const NEEDS: Needs =
        Needs { has_bands: true, streams: true, ..Needs::new(Buffers::Flagged, Adder::RowOwner) };

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        warp.for_each_tile::<E, K>(|warp, band| {
            let mut buffers = Flagged::new(warp);
            buffers.begin_round(band);
            band.for_each_of_band(|tile| {
                buffers.post(tile.unless_owned(), input.load(tile.unless_owned()));
            });
            buffers.announce();
            band.for_each_owned_of_band(|share| {
                let sum = buffers.sum_by_runs(share, input.load(share));
                output.store(share, buffers.verdict(sum), output.load(share));
            });
        });
    }
}

/// Scatter through Lamport slots: every rank sends the tiles of a band to their owners, and adds up its own.
pub(super) struct PushedScatter;

impl Algorithm for PushedScatter {
    const NAME: &str = "pushed scatter";
    const NEEDS: Needs = Needs { has_bands: true, ..Needs::new(Buffers::Lamport, Adder::RowOwner) };

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        warp.for_each_tile::<E, K>(|warp, band| {
            let mut own = input.load(band);

            let mut slots = Slots::begin_round(warp, band);
            slots.send_to_row_owner(band, own);
            band.for_each_later_of_band(|tile| {
                let packs = input.load(tile);
                slots.send_to_row_owner(tile, packs);
                own = from_fn(|k| Pack::select(tile.owner == tile.cx.rank(), packs[k], own[k]));
            });
            let share = band.owned_of_band(0);
            let operands = output.load(share);
            let sum = slots.sum_of_owned_row(share, own);
            let sum = slots.end_round(sum);

            output.store(share, sum, operands);
        });
    }
}

/// A reduce-scatter and an all-gather, with the owner's part of the epilogue between them.
pub(super) struct Sharded;

impl Algorithm for Sharded {
    const NAME: &str = "scatter and gather";
    const NEEDS: Needs = Needs {
        has_second_hop: true,
        has_bands: true,
        streams: true,
        ..Needs::new(Buffers::Flagged, Adder::RowOwner)
    };

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        warp.for_each_tile::<E, K>(|warp, band| {
            let mut buffers = Flagged::new(warp);
            let (share, sum) = buffers.reduce_scatter(band, |tile| input.load(tile));
            let result = output.store_share(share, buffers.verdict(sum));
            buffers.post(share, result);
            buffers.announce();

            buffers.read_results(band, result, |tile, packs| output.store_gathered(tile, packs));
        });
    }
}

/// The sharded norm through Lamport slots: the other ranks send a tile to its owner, which sends back its norm.
pub(super) struct PushedSharded;

impl Algorithm for PushedSharded {
    const NAME: &str = "pushed scatter and gather";
    const NEEDS: Needs = Needs { has_second_hop: true, ..PushedScatter::NEEDS };

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        warp.for_each_tile::<E, K>(|warp, tile| {
            let (own, share) = (input.load(tile), tile.if_owned());

            let mut slots = Slots::begin_round(warp, tile);
            slots.send_to_row_owner(tile, own);
            let sum = slots.sum_of_owned_row(share, own);
            let result = output.store_share(share, slots.verdict(sum));
            let result = slots.result_of_owner(result);

            output.store_gathered(tile, slots.retire().verdict(result));
        });
    }
}

/// The sharded norm for decode, in one hop: as one-shot, but a row's owner also sends its residual, so
/// that every rank can finish the row.
pub(super) struct OneHopSharded;

impl Algorithm for OneHopSharded {
    const NAME: &str = "one-shot with residuals";
    const NEEDS: Needs =
        Needs { shares_residual: true, ..Needs::new(Buffers::Lamport, Adder::EveryRank) };

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        warp.for_each_tile::<E, K>(|warp, tile| {
            let (own, operands) = (input.load(tile), output.load(tile));

            let mut slots = Slots::begin_round(warp, tile);
            slots.send_to_all(own);
            let operands = output.map_residual(tile, operands, |own| slots.residual_of_owner(own));
            let sum = slots.sum_of_all(own);

            output.store(tile, slots.end_round(sum), operands);
        });
    }
}
