//! All-reduce by pulling within a round. This suits inputs too long for Lamport slots, which take
//! two stores a pack for each peer, and too short to fill a [pipeline](super::pull).

use super::Algorithm;
use crate::abi::needs::{Adder, Buffers, Needs};
use crate::exchange::{Staging, for_owned_runs};
use crate::fusion::{Epilogue, Prologue};
use crate::hardware::Element;
use crate::sync::Warp;

/// Every rank posts its tile, then reads all the others' and adds them up.
pub(super) struct PostedOneStage;

impl Algorithm for PostedOneStage {
    const NAME: &str = "one-stage posted pull";
    const NEEDS: Needs = Needs::new(Buffers::Staging, Adder::EveryRank);

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        warp.for_each_tile::<E, K>(|warp, tile| {
            let own = input.load(tile);
            let operands = output.load(tile);

            let mut staging = Staging::begin_round(warp, tile);
            staging.post(tile, own);
            staging.announce();
            let sum = staging.sum_of_all(tile, own);
            let sum = staging.end_round(sum);

            output.store(tile, sum, operands);
        });
    }
}

/// The runs of a tile are dealt to the ranks. Each reads and adds its own, posts those sums, and
/// reads the others' sums.
pub(super) struct PostedTwoStage;

impl Algorithm for PostedTwoStage {
    const NAME: &str = "two-stage posted pull";
    const NEEDS: Needs = Needs {
        streams: true,
        holds_f32_sums: false,
        ..Needs::new(Buffers::Staging, Adder::RunOwner)
    };

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        warp.for_each_tile::<E, K>(|warp, tile| {
            let own = input.load(tile);

            let mut staging = Staging::begin_round(warp, tile);
            staging.post_for_owners(tile, own);
            staging.announce();
            let owned_sums = for_owned_runs(tile, own, |run, addend| {
                let sum = staging.sum_of_run(tile, run, addend);
                staging.post_sum(tile, run, sum);
                sum
            });
            let operands = output.load(tile);
            staging.announce();
            let sum = staging.gather_sums(tile, owned_sums);
            let sum = staging.end_round(sum);

            output.store(tile, sum, operands);
        });
    }
}
