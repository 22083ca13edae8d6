//! The sum over ranks: in f32, ranks ascending, rounded once. Every strategy adds through here.

use core::array::from_fn;

use crate::context::Context;
use crate::element::Element;
use crate::hardware::Thread;
use crate::pack::Pack;

/// The most accesses that a thread has in flight for one step, and so the registers it spends.
pub const WIDTH: usize = 8;

/// One of the packs that a thread adds.
#[derive(Clone, Copy)]
pub(super) struct Addend {
    pub rank: u32,
    /// Which of the thread's sums it goes into.
    pub k: usize,
    /// False for those that only fill up a batch.
    pub exists: bool,
}

/// Makes `K` sums, of addends that `fetch` brings a batch at a time.
pub(super) fn reduce<T: Thread, E: Element, const K: usize>(
    cx: Context<T>,
    mut fetch: impl FnMut([Addend; WIDTH]) -> [Pack; WIDTH],
) -> [Pack; K] {
    let mut sums = [E::widen(cx.thread, E::IDENTITY); K];
    for_addends::<T, K>(cx, |addends| {
        let packs = fetch(addends);
        for i in 0..WIDTH {
            if addends[i].exists {
                sums[i % K] = E::zip(sums[i % K], E::widen(cx.thread, packs[i]), |a, b| a + b);
            }
        }
    });
    sums.map(|sum| E::round(cx.thread, sum))
}

/// Visits `K` packs for each rank, ranks ascending, a batch at a time.
pub(super) fn for_addends<T: Thread, const K: usize>(
    cx: Context<T>,
    mut visit: impl FnMut([Addend; WIDTH]),
) {
    // Sums that outlive a batch take two registers for each word, which leaves fewer to fetch with.
    let is_tight = K > 1 && K as u32 * cx.world_size > WIDTH as u32;
    let batch = ((WIDTH / K) as u32) >> u32::from(is_tight);
    cx.for_batches_of_ranks(batch, |first| {
        visit(from_fn(|i| {
            let rank = first + (i / K) as u32;
            Addend { rank, k: i % K, exists: ((i / K) as u32) < batch && rank < cx.world_size }
        }));
    });
}
