//! The sum over a row of one non-negative number per pack, across the blocks of a cluster.
//!
//! A warp adds each aligned run of 32 packs in a fixed tree, every block receives all the run sums,
//! and every thread adds those in another fixed tree. The order depends on the row's length alone,
//! not on who held which run: that is what makes results identical in any batch.

use crate::context::Context;
use crate::hardware::{Thread, WARP_SIZE};
use crate::layout::shared;
use crate::protocol::Link;
use crate::tile::Tile;

/// The run sums are read in groups of this many, padded with zeros.
const GROUP: u32 = 32;
/// What a block sends in place of its sums after a bad verdict. No real total is negative.
const POISON: f32 = f32::NEG_INFINITY;

fn runs<T: Thread>(cx: Context<T>) -> u32 {
    cx.args.tiling.row_packs.div_ceil(WARP_SIZE)
}

fn is_cluster<T: Thread>(cx: Context<T>) -> bool {
    cx.args.tiling.cluster_size > 1
}

/// Every thread: readies shared memory. The barrier of the block's turn orders this before its use.
pub(super) fn prepare<T: Thread>(cx: Context<T>) {
    let padding = runs(cx) + cx.lane();
    if cx.is_control_warp() {
        for round in 0..2 {
            if padding < runs(cx).next_multiple_of(GROUP) {
                cx.thread.store_shared(shared::run_sum(round, padding), 0);
            }
            if is_cluster(cx) && cx.lane() == 0 {
                cx.thread.init_mbarrier(shared::mbarrier(round));
            }
        }
    }
    if is_cluster(cx) {
        cx.thread.cluster_arrive_relaxed();
    }
}

/// Every thread, once: waits until the other blocks have started and can be stored to.
pub(super) fn join<T: Thread>(cx: Context<T>) {
    if is_cluster(cx) {
        cx.thread.cluster_wait();
    }
}

/// The data warps: opens the round.
pub(super) fn expect<T: Thread, const K: usize>(tile: Tile<T, K>) {
    let cx = tile.cx;
    if tile.round == 0 {
        join(cx);
    }
    if is_cluster(cx) && cx.thread.thread_idx() == 0 {
        cx.thread.expect_bytes(shared::mbarrier(tile.round), runs(cx) * 4);
    }
}

/// The data warps: hands their runs' sums to the cluster. Takes the round's verdict, unless it is
/// given, and returns it.
///
/// The addend of a pack outside the row must be zero.
pub(super) fn contribute<T: Thread, const K: usize>(
    link: &mut Link<T>,
    tile: Tile<T, K>,
    addends: [f32; K],
    verdict: Option<bool>,
) -> bool {
    let cx = tile.cx;
    // Each lane delivers one of the warp's runs to one block.
    let lanes_per_run = WARP_SIZE / K as u32;
    let (k, block) = (cx.lane() / lanes_per_run, cx.lane() % lanes_per_run);
    let sum = run_sums(cx, addends);
    let run = tile.column() / WARP_SIZE + tile.first_run() + k;
    let delivers = (run < runs(cx)) & (block < cx.args.tiling.cluster_size);
    let to = shared::run_sum(tile.round, run);

    // A lone block needs no mbarrier: a barrier publishes its sums, if need be the verdict's.
    if delivers & !is_cluster(cx) {
        cx.thread.store_shared(to, sum.to_bits());
    }
    if verdict.is_some() && !is_cluster(cx) {
        cx.thread.sync_first(cx.args.tiling.data_threads);
    }
    let is_good = verdict.unwrap_or_else(|| link.verdict());
    if delivers & is_cluster(cx) {
        let sum = if is_good { sum } else { POISON };
        cx.thread.store_async(block, to, sum.to_bits(), shared::mbarrier(tile.round));
    }
    is_good
}

/// The data warps: the row's total, unless this block's verdict or another's was bad.
///
/// The wait has no deadline of its own: every block of the cluster is running, and contributes once
/// its bounded waits have ended.
pub(super) fn total<T: Thread, const K: usize>(tile: Tile<T, K>, is_good: bool) -> Option<f32> {
    let cx = tile.cx;
    if is_cluster(cx) {
        cx.thread.wait_mbarrier(shared::mbarrier(tile.round), tile.round / 2 % 2);
    }
    let four = |run| {
        let pack = cx.thread.load_shared_pack(shared::run_sum(tile.round, run));
        let [a, b, c, d] = pack.0.map(f32::from_bits);
        (a + b) + (c + d)
    };
    // Four lanes share a group: loads and adds are quicker than three more shuffles.
    let mut run = cx.lane() % 4 * 8;
    let mut sum = four(run) + four(run + 4);
    while run + GROUP < runs(cx).next_multiple_of(GROUP) {
        run += GROUP;
        sum += four(run) + four(run + 4);
    }
    sum += partners(cx.thread, sum, 2);
    sum += partners(cx.thread, sum, 1);
    Some(sum).filter(|&total| is_good & (total != POISON))
}

/// Adds each of `K` runs across the warp. The lanes of the `k`th part of the warp get run `k`.
///
/// The tree is the same for any `K`. While a lane still has several runs, it keeps half of them at
/// each level and hands its partner the other half, which takes fewer shuffles than a tree each.
fn run_sums<T: Thread, const K: usize>(cx: Context<T>, mut sums: [f32; K]) -> f32 {
    for level in 0..WARP_SIZE.ilog2() {
        let mask = (WARP_SIZE / 2) >> level;
        let half = (K / 2) >> level;
        let is_upper = half > 0 && cx.lane() & mask != 0;
        for i in 0..half.max(1) {
            let (lower, upper) = (sums[i], sums[i + half]);
            let (kept, handed) = if is_upper { (upper, lower) } else { (lower, upper) };
            sums[i] = kept + partners(cx.thread, handed, mask);
        }
    }
    sums[0]
}

/// The value of the lane that differs in these bits. Both add the same, as addition commutes.
fn partners(thread: impl Thread, value: f32, mask: u32) -> f32 {
    f32::from_bits(thread.shuffle_xor(value.to_bits(), mask))
}
