//! The two halves of an all-reduce whose addends the copy engines exchange.

use super::Algorithm;
use crate::abi::copies::{Half, is_staged};
use crate::abi::needs::{Adder, Buffers, Needs};
use crate::exchange::{stage, sum_of_copies};
use crate::fusion::{Epilogue, Prologue};
use crate::hardware::Element;
use crate::sync::Warp;

/// Before the copies, writes out an addend that is not the input as it lies. After them, adds up
/// every rank's.
pub(super) struct Copied;

impl Algorithm for Copied {
    const NAME: &str = "copied one-shot";
    const NEEDS: Needs = Needs::new(Buffers::Copied, Adder::EveryRank);

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        let cx = warp.cx();
        if is_staged(cx.stages()) && cx.args.copies.half == Half::Stage {
            return warp.for_each_tile::<E, K>(|warp, tile| {
                let own = input.load(tile);
                warp.begin_round(tile.round);
                stage(warp, tile, own);
                warp.confirm();
            });
        }
        warp.for_each_tile::<E, K>(|warp, tile| {
            warp.begin_round(tile.round);
            let operands = output.load(tile);
            let sum = sum_of_copies(warp, tile, || input.load(tile));
            output.store(tile, warp.verdict(sum), operands);
        });
    }
}
