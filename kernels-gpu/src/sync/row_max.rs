//! The largest of one word per pack, over each group of a row or over the whole row.
//!
//! A group within a run takes only shuffles. Where groups cross runs, each warp sends every block
//! of the row the maxima at both ends of its runs. One set of slots serves all rounds: no warp
//! reaches the next exchange before all have contributed to the next row's sum. The rows of a band
//! have no sum between them, so they alternate between two sets.

use core::array::from_fn;

use super::inbox::{self, Inbox};
use super::row_sum::{is_cluster, runs};
use crate::abi::kernel::MAX_CLUSTER_SIZE;
use crate::abi::layout::shared;
use crate::abi::{Divisor, WARP_SIZE};
use crate::block::{Context, Role, Tile};
use crate::hardware::{Element, SharedOffset, Thread};

/// The first lane's end of a run, whose group may have begun in an earlier run.
const HEAD: u32 = 0;
/// The last lane's end of a run, whose group may go on in the next run.
const TAIL: u32 = 1;

/// Every thread, before [`row_sum::prepare`](super::row_sum::prepare), whose barrier covers both.
pub(crate) fn prepare<T: Thread>(cx: Context<T>) {
    if is_cluster(cx) && cx.role() == Role::Control && cx.lane == 0 {
        (0..sets(cx)).for_each(|set| cx.thread.init_mbarrier(shared::maxima_mbarrier(set)));
    }
}

fn sets<T: Thread>(cx: Context<T>) -> u32 {
    if cx.needs().has_bands { 2 } else { 1 }
}

fn run_max<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    end: u32,
    run: u32,
) -> SharedOffset {
    shared::run_max(tile.number % sets(tile.cx), end, run)
}

/// The data warps: the row's maximum. The word of a pack outside the row must be zero.
pub(crate) fn of_row<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    words: [u32; K],
) -> u32 {
    let cx = tile.cx;
    exchange(tile, [words.map(|word| cx.thread.warp_max(word))]);
    let (mut run, mut most) = (cx.lane, 0);
    while run < runs(cx) {
        most = most.max(cx.thread.load_shared(run_max(tile, HEAD, run)));
        run += WARP_SIZE;
    }
    cx.thread.warp_max(most)
}

/// The whole warp: the maximum of each `size` adjacent lanes. `size` is a power of two.
pub(crate) fn of_lanes<const K: usize>(
    thread: impl Thread,
    words: [u32; K],
    size: u32,
) -> [u32; K] {
    let mut maxima = words;
    for log in 0..WARP_SIZE.ilog2() {
        if 1 << log < size {
            maxima = maxima.map(|most| most.max(thread.shuffle_xor(most, 1 << log)));
        }
    }
    maxima
}

/// The data warps: for each of this thread's packs, the maximum of its group of `size` packs.
pub(crate) fn of_groups<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    words: [u32; K],
    size: u32,
    per_group: Divisor,
) -> [u32; K] {
    if size.is_power_of_two() && size <= WARP_SIZE {
        return of_lanes(tile.cx.thread, words, size);
    }

    // Groups that cross runs are rare, so they get no registers in the rest of the round.
    let (tile, size) = (tile.unhoisted(), tile.unhoist(size));
    let (cx, mut maxima) = (tile.cx, words);
    let starts: [_; K] = from_fn(|k| per_group.divide(tile.index_in_row(k)) * size);
    let mut step = 1;
    while step < WARP_SIZE {
        for k in 0..K {
            // A group's lanes form a ring, and each step doubles the part that a lane has seen.
            let run_start = tile.index_in_row(k) - tile.lane;
            let first = starts[k].saturating_sub(run_start);
            let end = (starts[k] + size - run_start).min(WARP_SIZE);
            let ahead = tile.lane + step;
            let lane = if ahead < end { ahead } else { (ahead - end + first).min(end - 1) };
            maxima[k] = maxima[k].max(cx.thread.shuffle(maxima[k], lane));
        }
        step *= 2;
    }
    exchange(tile, [0, WARP_SIZE - 1].map(|lane| maxima.map(|most| cx.thread.shuffle(most, lane))));
    for k in 0..K {
        let (mut run, last) = (starts[k] / WARP_SIZE, (starts[k] + size - 1) / WARP_SIZE);
        if tile.holds(k) && run < last {
            maxima[k] = cx.thread.load_shared(run_max(tile, TAIL, run));
            while run < last {
                run += 1;
                maxima[k] = maxima[k].max(cx.thread.load_shared(run_max(tile, HEAD, run)));
            }
        }
    }
    maxima
}

/// Sends every block the word at the head of each run, and at the tail too if `ENDS` is 2.
///
/// In a cluster the wait needs no deadline: every data warp of the cluster gets here once its own
/// bounded waits have ended.
fn exchange<T: Thread, E: Element, const K: usize, const ENDS: usize>(
    tile: Tile<T, E, K>,
    ends: [[u32; K]; ENDS],
) {
    let (cx, thread) = (tile.cx, tile.cx.thread);
    let (number, sets) = (tile.number, sets(cx));
    if inbox::is_used(cx) {
        let inbox = Inbox::new(cx, number, sets, cx.band_rows());
        deliver(tile, ends, |block, to, word| inbox.send(block, to, word));
        for end in 0..ENDS as u32 {
            inbox.receive(run_max(tile, end, 0), runs(cx));
        }
        cx.sync_data_warps();
    } else if is_cluster(cx) {
        if cx.needs().has_bands {
            // Without this barrier, a warp that has no run could fall an mbarrier phase behind.
            cx.sync_data_warps();
        }
        let mbarrier = shared::maxima_mbarrier(number % sets);
        deliver(tile, ends, |block, to, word| thread.store_async(block, to, word, mbarrier));
        if thread.thread_idx() == 0 {
            thread.expect_bytes(mbarrier, ENDS as u32 * runs(cx) * 4);
        }
        thread.wait_mbarrier(mbarrier, number / sets % 2);
    } else {
        deliver(tile, ends, |_, to, word| thread.store_shared(to, word));
        cx.sync_data_warps();
    }
}

/// Has each lane call `store` for one of the warp's runs and one of the row's blocks.
fn deliver<T: Thread, E: Element, const K: usize, const ENDS: usize>(
    tile: Tile<T, E, K>,
    ends: [[u32; K]; ENDS],
    store: impl Fn(u32, SharedOffset, u32),
) {
    let (k, block) = (tile.lane / MAX_CLUSTER_SIZE, tile.lane % MAX_CLUSTER_SIZE);
    let run = tile.index_in_row(0) / WARP_SIZE + k;
    for end in 0..ENDS {
        // Multiplies instead of selecting, which would become an index into local memory.
        let word = (0..K).fold(0, |word, i| word | (ends[end][i] * u32::from(k == i as u32)));
        if k < K as u32 && run < runs(tile.cx) && block < tile.cx.args.tiling.cluster_size {
            store(block, run_max(tile, end as u32, run), word);
        }
    }
}
