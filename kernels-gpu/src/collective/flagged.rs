//! All-reduce through host memory, and of flat tensors. While one tile is written out, the previous
//! one is read in.

use super::Algorithm;
use crate::abi::Pack;
use crate::abi::needs::{Adder, Buffers, Needs};
use crate::exchange::{Flagged, for_owned_runs};
use crate::fusion::{Epilogue, Prologue};
use crate::hardware::Element;
use crate::sync::Warp;

/// Every rank posts its tile, and in the next round reads all the others' and adds them up.
pub(super) struct FlaggedOneStage;

impl Algorithm for FlaggedOneStage {
    const NAME: &str = "flagged one-shot";
    const NEEDS: Needs = Needs::new(Buffers::Flagged, Adder::EveryRank);

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        let mut own = [Pack::ZERO; K];
        Flagged::<_, E, K>::new(warp).for_each_round(|buffers, next, previous| {
            let next_own = input.load(next);
            buffers.begin_round(next);
            buffers.post(next.in_turns(), next_own);
            let is_early = previous.is_some() && next.may_be_announced_early();
            if let Some(tile) = previous {
                let operands = output.load(tile);
                let sum = buffers.announcing_if(is_early, |it| it.sum_of_all(tile.in_turns(), own));
                output.store(tile, buffers.verdict(sum), operands);
            }
            if next.exists() && !is_early {
                buffers.announce();
            }
            own = next_own;
        });
    }
}

/// The runs of a tile are dealt to the ranks. Every rank posts the others' runs, and in the next
/// round reads and adds its own, posts those sums, and reads the others' sums.
pub(super) struct FlaggedTwoStage;

impl Algorithm for FlaggedTwoStage {
    const NAME: &str = "flagged two-shot";
    const NEEDS: Needs = Needs::new(Buffers::Flagged, Adder::RunOwner);

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        // A tile of 16-bit elements must leave half the buffer for the second halves of f32 sums.
        const { assert!(E::PER_PACK == 4 || K <= 2) };
        let mut own = [Pack::ZERO; K];
        Flagged::<_, E, K>::new(warp).for_each_round(|buffers, next, previous| {
            let next_own = input.load(next);
            buffers.begin_round(next);
            buffers.post_for_owners(next, next_own);
            if let Some(tile) = previous {
                let owned_sums = for_owned_runs(tile, own, |run, addend| {
                    let sum = buffers.sum_of_run(tile, run, addend);
                    buffers.post_sum(tile, run, sum);
                    sum
                });
                buffers.announce(); // Also announces the next tile's addends.
                let operands = output.load(tile);
                let sum = buffers.gather_sums(tile, owned_sums);
                output.store(tile, buffers.verdict(sum), operands);
            } else {
                buffers.announce();
            }
            own = next_own;
        });
    }
}
