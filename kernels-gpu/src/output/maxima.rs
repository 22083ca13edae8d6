//! The largest of one word per pack, over each group of a row or over the whole row.
//!
//! Within a run that takes only shuffles. Where a group crosses runs, each warp hands every block
//! of the cluster the maxima at the two ends of its runs. One buffer serves all rounds: no warp
//! gets to the next exchange before all have passed the next round's verdict.

use core::array::from_fn;

use crate::context::Context;
use crate::hardware::{Thread, WARP_SIZE};
use crate::layout::{MAX_CLUSTER_SIZE, shared};
use crate::stages::Stages;
use crate::tile::Tile;

/// The end of a run at which a group may have begun earlier.
const HEAD: u32 = 0;
/// The end at which it may go on.
const TAIL: u32 = 1;

/// Every thread, before it arrives at the cluster's barrier.
pub(super) fn prepare<T: Thread>(cx: Context<T>) {
    let exchanges = cx.has(Stages::FP8_TOKEN | Stages::FP8_GROUP | Stages::FP8_PACKED);
    if exchanges && cx.args.tiling.cluster_size > 1 && cx.is_control_warp() && cx.lane() == 0 {
        cx.thread.init_mbarrier(shared::MAXIMA_MBARRIER);
    }
}

/// The data warps: the row's maximum. The word of a pack outside the row must be zero.
pub(super) fn of_row<T: Thread, const K: usize>(tile: Tile<T, K>, words: [u32; K]) -> u32 {
    let cx = tile.cx;
    exchange(tile, [words.map(|word| cx.thread.warp_max(word))]);
    let (mut run, mut most) = (cx.lane(), 0);
    while run < runs(cx) {
        most = most.max(cx.thread.load_shared(shared::run_max(HEAD, run)));
        run += WARP_SIZE;
    }
    cx.thread.warp_max(most)
}

/// The data warps: the maximum of the group that each of this thread's packs belongs to.
pub(super) fn of_groups<T: Thread, const K: usize>(tile: Tile<T, K>, words: [u32; K]) -> [u32; K] {
    let (cx, size) = (tile.cx, tile.cx.args.staged.quant.group_packs);
    let mut maxima = words;
    if size.is_power_of_two() && size <= WARP_SIZE {
        for log in 0..WARP_SIZE.ilog2() {
            if 1 << log < size {
                maxima = maxima.map(|most| most.max(cx.thread.shuffle_xor(most, 1 << log)));
            }
        }
        return maxima;
    }

    // Such groups are rare, so nothing of theirs is worth a register in the rest of the round.
    let (tile, size) = (tile.afresh(), tile.renew(size));
    let cx = tile.cx;
    let starts: [_; K] = from_fn(|k| cx.args.staged.quant.per_group.divide(tile.place(k)) * size);
    let mut step = 1;
    while step < WARP_SIZE {
        for k in 0..K {
            // The group's lanes form a ring, and each step doubles the stretch that a lane has seen.
            let run_start = tile.place(k) - cx.lane();
            let first = starts[k].saturating_sub(run_start);
            let end = (starts[k] + size - run_start).min(WARP_SIZE);
            let ahead = cx.lane() + step;
            let lane = if ahead < end { ahead } else { (ahead - end + first).min(end - 1) };
            maxima[k] = maxima[k].max(cx.thread.shuffle(maxima[k], lane));
        }
        step *= 2;
    }
    exchange(tile, [0, WARP_SIZE - 1].map(|lane| maxima.map(|most| cx.thread.shuffle(most, lane))));
    for k in 0..K {
        let (mut run, last) = (starts[k] / WARP_SIZE, (starts[k] + size - 1) / WARP_SIZE);
        if tile.holds(k) && run < last {
            maxima[k] = cx.thread.load_shared(shared::run_max(TAIL, run));
            while run < last {
                run += 1;
                maxima[k] = maxima[k].max(cx.thread.load_shared(shared::run_max(HEAD, run)));
            }
        }
    }
    maxima
}

fn runs<T: Thread>(cx: Context<T>) -> u32 {
    cx.args.tiling.row_packs.div_ceil(WARP_SIZE)
}

/// Gives every block the words for the heads, and perhaps the tails, of all the row's runs.
///
/// The wait has no deadline of its own: every data warp of the cluster comes here, whatever its
/// verdict, and waits for nothing on the way that has none.
fn exchange<T: Thread, const K: usize, const ENDS: usize>(
    tile: Tile<T, K>,
    ends: [[u32; K]; ENDS],
) {
    let Context { thread, args, .. } = tile.cx;
    let (runs, blocks) = (runs(tile.cx), args.tiling.cluster_size);
    // Each lane delivers one of the warp's runs to one block.
    let (k, block) = (tile.cx.lane() / MAX_CLUSTER_SIZE, tile.cx.lane() % MAX_CLUSTER_SIZE);
    let run = tile.place(0) / WARP_SIZE + k;
    for end in 0..ENDS {
        // A choice among the words would become an index into local memory.
        let word = (0..K).fold(0, |word, i| word | (ends[end][i] * u32::from(k == i as u32)));
        let to = shared::run_max(end as u32, run);
        if k < K as u32 && run < runs && block < blocks {
            match blocks {
                1 => thread.store_shared(to, word),
                _ => thread.store_async(block, to, word, shared::MAXIMA_MBARRIER),
            }
        }
    }
    if blocks == 1 {
        return thread.sync_first(args.tiling.data_threads);
    }
    if thread.thread_idx() == 0 {
        thread.expect_bytes(shared::MAXIMA_MBARRIER, ENDS as u32 * runs * 4);
    }
    thread.wait_mbarrier(shared::MAXIMA_MBARRIER, tile.round % 2);
}
