//! All-reduce by pulling in a pipeline, for long inputs. In each round every stage works on a
//! different tile, so that no stage waits for the fence and the handshake between two stages.

use super::Algorithm;
use crate::abi::needs::{Adder, Buffers, Needs};
use crate::exchange::Ring;
use crate::fusion::{Epilogue, Prologue};
use crate::hardware::Element;
use crate::sync::Warp;

/// Every rank stages its tiles, and later reads all the others' and adds them up.
pub(super) struct PullOneStage;

impl Algorithm for PullOneStage {
    const NAME: &str = "one-stage pull";
    const NEEDS: Needs = Needs::new(Buffers::Ring, Adder::EveryRank);

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        let mut ring = Ring::<_, E, K>::new(warp);
        ring.for_each_round(|ring, round| {
            let own = input.load(round.to_stage());
            ring.begin_round(round);
            ring.stage(round.to_stage(), own);
            if let Some(tile) = round.to_add() {
                let operands = output.load(tile);
                let sum = ring.sum_of_all(tile);
                output.store(tile, ring.end_round(sum), operands);
            } else {
                ring.end_filling_round();
            }
        });
        ring.await_readers();
    }
}

/// Every rank stages its tiles, later adds one slice of all the ranks', and later still reads the
/// other slices' sums.
pub(super) struct PullTwoStage;

impl Algorithm for PullTwoStage {
    const NAME: &str = "two-stage pull";
    const NEEDS: Needs = Needs::new(Buffers::Ring, Adder::RunOwner);

    fn run<E: Element, const K: usize>(
        warp: &mut impl Warp,
        input: impl Prologue,
        output: impl Epilogue,
    ) {
        let mut ring = Ring::<_, E, K>::new(warp);
        ring.for_each_round(|ring, round| {
            let own = input.load(round.to_stage());
            ring.begin_round(round);
            if let Some(tile) = round.to_add() {
                ring.add_own_slice(tile); // Hides the latency of the input.
            }
            ring.stage(round.to_stage(), own);
            if let Some(tile) = round.to_gather() {
                let operands = output.load(tile);
                let sum = ring.gather_sums(tile);
                output.store(tile, ring.end_round(sum), operands);
            } else {
                ring.end_filling_round();
            }
        });
    }
}
