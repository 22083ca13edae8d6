//! The sum over a row of one number per pack, across the blocks that share it.
//!
//! A warp adds each aligned run of 32 packs in a fixed tree, every block receives all the run sums,
//! and every thread adds those in another fixed tree. The order depends on the row's length alone,
//! not on which warp held which run, so a row's bits are the same in any batch.

use core::array::from_fn;

use super::inbox::{self, Inbox};
use crate::abi::WARP_SIZE;
use crate::abi::args::Tiling;
use crate::abi::layout::shared;
use crate::abi::needs::Adder;
use crate::abi::stages::Stages;
use crate::block::{Context, Role, Tile};
use crate::hardware::{Element, Thread};

/// The run sums are read in groups of this many, padded with zeros.
const GROUP: u32 = 32;

/// The sums that a tile can take, in their order. Each has its own array in shared memory.
///
/// An array can be reused for the next tile if another sum comes between, since all warps have read
/// it by then. Only `Squares` may be a tile's only sum, so it alternates between two arrays.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Total {
    /// The squares of the norm before the residual add.
    PreSquares = 2,
    /// LayerNorm's first pass.
    Elements,
    /// LayerNorm's deviations from its rough mean, which are summed together with `Squares`.
    Deviations,
    /// The squares of the last norm.
    Squares,
}

impl Total {
    fn is_taken<T: Thread>(self, cx: Context<T>) -> bool {
        match self {
            Self::PreSquares => cx.has(Stages::PRE_NORM),
            Self::Elements | Self::Deviations => cx.has(Stages::LAYER_NORM),
            Self::Squares => true,
        }
    }

    fn is_first<T: Thread>(self, cx: Context<T>) -> bool {
        let follows = |other: Self| (other as u32) < self as u32 && other.is_taken(cx);
        !follows(Self::PreSquares) && !follows(Self::Elements)
    }

    /// The number of tiles from one use of an array to the next.
    fn period(self) -> u32 {
        if self == Self::Squares { 2 } else { 1 }
    }

    fn array(self, number: u32) -> u32 {
        if self == Self::Squares { number % 2 } else { self as u32 }
    }
}

/// The number of runs in a row.
///
/// In a band of summaries no barrier comes between two rows. So the warps past the row's end deliver zeros,
/// which change no sum, and then none can fall behind until its array is used again.
pub(super) fn runs<T: Thread>(cx: Context<T>) -> u32 {
    let Tiling { row_packs, data_threads, cluster_size, .. } = cx.args.tiling;
    let is_summary = cx.needs().adder == Adder::Summaries;
    let packs = if is_summary { cluster_size * data_threads * cx.kernel.packs } else { row_packs };
    // Quicker than `div_ceil`, which guards against overflow.
    (packs + (WARP_SIZE - 1)) >> WARP_SIZE.ilog2()
}

/// Whether several blocks share the row, and can store to one another's shared memory.
pub(super) fn is_cluster<T: Thread>(cx: Context<T>) -> bool {
    cx.thread.constants().generation.has_clusters() && cx.args.tiling.cluster_size > 1
}

/// Every thread, at the start: readies shared memory. The turn's barrier comes before any use.
pub(crate) fn prepare<T: Thread>(cx: Context<T>) {
    if cx.role() == Role::Control {
        let ready = |array| {
            let padding = runs(cx) + cx.lane;
            if padding < runs(cx).next_multiple_of(GROUP) {
                cx.thread.store_shared(shared::run_sum(array, padding), 0);
            }
            if is_cluster(cx) && cx.lane == 0 {
                cx.thread.init_mbarrier(shared::mbarrier(array));
            }
        };
        (0..if cx.is_one_round() && !cx.needs().has_bands { 1 } else { 2 }).for_each(ready);
        let ready_if_taken = |total: Total| total.is_taken(cx).then(|| ready(total.array(0)));
        _ = [Total::PreSquares, Total::Elements, Total::Deviations].map(ready_if_taken);
    }
    if is_cluster(cx) {
        cx.thread.cluster_arrive_relaxed();
    }
}

/// Every thread, once: waits until the cluster's other blocks have prepared their shared memory.
/// The data warps call this from their first [`total`].
pub(crate) fn join<T: Thread>(cx: Context<T>) {
    if is_cluster(cx) {
        cx.thread.cluster_wait();
    }
}

/// The data warps: the sum over the tile's row. The addend of a pack outside the row must be zero.
pub(crate) fn total<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    total: Total,
    addends: [f32; K],
) -> f32 {
    totals(tile, [(total, addends)])[0]
}

/// Like [`total`], for several sums in the time of one.
///
/// In a cluster the wait needs no deadline: every block of the cluster is running, and gets here
/// once its own bounded waits have ended.
pub(crate) fn totals<T: Thread, E: Element, const K: usize, const N: usize>(
    tile: Tile<T, E, K>,
    totals: [(Total, [f32; K]); N],
) -> [f32; N] {
    // Every tile of a band of summaries takes its sums, and otherwise only one in a round does.
    let (cx, number) = (tile.cx, tile.number);
    let per_round = if cx.needs().adder == Adder::Summaries { cx.band_rows() } else { 1 };
    if number == 0 && totals[0].0.is_first(cx) {
        join(cx);
    }
    // Each lane delivers one of the warp's runs to one block.
    let lanes_per_run = WARP_SIZE / K as u32;
    let lane = if cx.lacks_registers() { tile.unhoist(cx.lane) } else { cx.lane };
    let (k, block) = (lane / lanes_per_run, lane % lanes_per_run);
    let run = tile.column() / WARP_SIZE + tile.run(0) + k;
    let delivers = (run < runs(cx)) & (block < cx.args.tiling.cluster_size);
    let (arrays, periods) =
        (totals.map(|sum| sum.0.array(number)), totals.map(|sum| sum.0.period()));
    let to = arrays.map(|array| shared::run_sum(array, run));
    let sums = totals.map(|(_, addends)| run_sums(cx, addends).to_bits());

    if inbox::is_used(cx) {
        let inboxes = periods.map(|period| Inbox::new(cx, number, period, per_round));
        if delivers {
            (0..N).for_each(|i| inboxes[i].send(block, to[i], sums[i]));
        }
        (0..N).for_each(|i| inboxes[i].receive(shared::run_sum(arrays[i], 0), runs(cx)));
        cx.sync_data_warps();
    } else if is_cluster(cx) {
        let mbarriers = arrays.map(shared::mbarrier);
        if delivers {
            (0..N).for_each(|i| cx.thread.store_async(block, to[i], sums[i], mbarriers[i]));
        }
        if cx.thread.thread_idx() == 0 {
            (0..N).for_each(|i| cx.thread.expect_bytes(mbarriers[i], runs(cx) * 4));
        }
        (0..N).for_each(|i| cx.thread.wait_mbarrier(mbarriers[i], number / periods[i] % 2));
    } else {
        if delivers {
            (0..N).for_each(|i| cx.thread.store_shared(to[i], sums[i]));
        }
        cx.sync_data_warps();
    }
    from_fn(|i| add_runs(cx, arrays[i]))
}

/// Adds the sums of all the row's runs.
fn add_runs<T: Thread>(cx: Context<T>, array: u32) -> f32 {
    let four = |run| {
        let pack = cx.thread.load_shared_pack(shared::run_sum(array, run));
        let [a, b, c, d] = pack.0.map(f32::from_bits);
        (a + b) + (c + d)
    };
    // Four lanes share a group: loads and adds are quicker than three more shuffles.
    let quarter = |group| four(group + cx.lane % 4 * 8) + four(group + cx.lane % 4 * 8 + 4);
    let (mut sum, mut group) = (quarter(0), GROUP);
    while group < runs(cx) {
        sum += quarter(group);
        group += GROUP;
    }
    sum += from_partner(cx.thread, sum, 2);
    sum + from_partner(cx.thread, sum, 1)
}

/// Adds each of `K` runs across the warp. The lanes of the `k`th part of the warp get run `k`.
///
/// The tree is the same for any `K`. While a lane still has several runs, it keeps half of them at
/// each level and hands its partner the other half, which takes fewer shuffles than `K` trees.
fn run_sums<T: Thread, const K: usize>(cx: Context<T>, mut sums: [f32; K]) -> f32 {
    for level in 0..WARP_SIZE.ilog2() {
        let mask = (WARP_SIZE / 2) >> level;
        let half = (K / 2) >> level;
        let is_upper = half > 0 && cx.lane & mask != 0;
        for i in 0..half.max(1) {
            let (lower, upper) = (sums[i], sums[i + half]);
            let (kept, handed) = if is_upper { (upper, lower) } else { (lower, upper) };
            sums[i] = kept + from_partner(cx.thread, handed, mask);
        }
    }
    sums[0]
}

/// The value of the lane whose index differs by `mask`. Addition commutes, so both get equal sums.
fn from_partner(thread: impl Thread, value: f32, mask: u32) -> f32 {
    f32::from_bits(thread.shuffle_xor(value.to_bits(), mask))
}
