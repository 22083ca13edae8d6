//! The sum over ranks: in f32, ranks ascending, rounded once unless the residual is f32. Every
//! algorithm reduces through here, with any operation, so all give the same bits.

use core::array::from_fn;

use super::mean::Overflows;
use crate::abi::Pack;
use crate::abi::kernel::MAX_LOADS;
use crate::abi::spans::Operation;
use crate::block::{Context, Elements, Numbers, PackOfNumbers, Precision, Select, Tile, extreme};
use crate::hardware::{Element, Thread, rarely};

/// One of the packs that a thread adds.
#[derive(Clone, Copy)]
pub(super) struct Addend {
    pub rank: u32,
    /// Which of the thread's sums the pack goes into.
    pub k: usize,
    /// False for the addends that only pad a batch.
    pub exists: bool,
}

impl Addend {
    /// The value to use where the addend is not fetched: this rank's pack, or zero for padding.
    pub(super) fn stand_in<const K: usize>(self, own: [Pack; K]) -> Pack {
        if self.exists { own[self.k] } else { Pack::ZERO }
    }

    /// The tile as it is gathered from the addend's rank.
    pub(super) fn tile<T: Thread, E: Element, const K: usize>(
        self,
        tile: Tile<T, E, K>,
    ) -> Tile<T, E, K> {
        tile.of_source(self.rank).empty_if(!self.exists)
    }
}

/// Iterates over `K` packs for each rank, ranks ascending, a batch at a time.
#[derive(Clone, Copy)]
pub(super) struct Addends<T, const K: usize> {
    cx: Context<T>,
    /// With more addends than this, batches are halved to save registers.
    most_at_once: u32,
}

impl<T: Thread, const K: usize> Addends<T, K> {
    pub(super) fn new(cx: Context<T>) -> Self {
        // With several packs, the f32 sums that outlive a batch take two registers for each word.
        if K > 1 { Self::with_few_registers(cx) } else { Self { cx, most_at_once: u32::MAX } }
    }

    /// For a thread that holds other packs in registers meanwhile.
    pub(super) fn with_few_registers(cx: Context<T>) -> Self {
        Self { cx, most_at_once: MAX_LOADS as u32 }
    }

    /// For a thread that has no registers to spare.
    pub(super) fn with_fewest_registers(cx: Context<T>) -> Self {
        Self { cx, most_at_once: MAX_LOADS as u32 / 2 }
    }

    /// For a thread that holds its next tile meanwhile, and may have packs to expand too.
    pub(super) fn for_posting(cx: Context<T>) -> Self {
        if cx.compresses() { Self::with_fewest_registers(cx) } else { Self::with_few_registers(cx) }
    }

    /// Returns the `K` sums of the batches that `fetch` loads.
    pub(super) fn reduce<E: Element>(
        self,
        mut fetch: impl FnMut([Addend; MAX_LOADS]) -> [Pack; MAX_LOADS],
    ) -> [Elements; K] {
        if self.cx.kernel.has_any_type {
            return self.reduce_any_type(fetch);
        }
        let (thread, operation) = (self.cx.thread, self.cx.operation());
        let mut sums = [E::map(E::widen(thread, E::IDENTITY), |zero| identity(operation, zero)); K];
        let mut overflows = Overflows::NONE;
        self.for_each(|addends| {
            let mut packs = fetch(addends);
            if operation == Operation::Sum {
                for i in 0..MAX_LOADS {
                    if addends[i].exists {
                        sums[i % K] = E::zip(sums[i % K], E::widen(thread, packs[i]), |a, b| a + b);
                    }
                }
                return;
            }
            rarely();
            // `opaque` keeps the loop rolled, since unrolled it would take most of the time to compile.
            let ranks =
                (0..MAX_LOADS / K).fold(0, |ranks, i| ranks + u64::from(addends[i * K].exists));
            for rank in 0..thread.opaque(ranks) as u32 {
                let values: [_; K] = from_fn(|k| E::widen(thread, packs[k]));
                sums = match operation {
                    Operation::Mean => from_fn(|k| overflows.add::<E>(k, sums[k], values[k])),
                    _ => from_fn(|k| {
                        E::zip(sums[k], values[k], |a, b| extreme(thread, operation, a, b))
                    }),
                };
                // The compiler would peel the loop until a constant had filled the queue.
                let filler = Pack([rank; 4]);
                let is_in_batch = |i: usize| i < MAX_LOADS && i / K < self.batch_ranks() as usize;
                packs = from_fn(|i| {
                    Pack::select(is_in_batch(i + K), packs[(i + K) % MAX_LOADS], filler)
                });
            }
        });
        if operation == Operation::Mean {
            sums = from_fn(|k| overflows.divide::<E>(k, sums[k], self.cx.world_size));
        }
        sums.map(|sum| Precision::<T, E>::of_sums(self.cx).round(sum))
    }

    /// Like `reduce`, in the element type that the arguments name.
    fn reduce_any_type(
        self,
        mut fetch: impl FnMut([Addend; MAX_LOADS]) -> [Pack; MAX_LOADS],
    ) -> [Elements; K] {
        let (cx, mut results) = (self.cx, [PackOfNumbers::ZERO; K]);
        let (thread, operation, of) = (cx.thread, cx.operation(), cx.args.numbers.number_type);
        // One loop, which `opaque` keeps rolled, holds the only copy of every type's code.
        let (batch, mut queue) = ((MAX_LOADS / 2).div_ceil(K) as u32, [Pack::ZERO; MAX_LOADS]);
        for rank in 0..thread.opaque(cx.world_size.into()) as u32 {
            if rank.is_multiple_of(batch) {
                queue = fetch(self.batch(rank, batch));
            }
            for k in 0..K {
                results[k] = results[k].fold(thread, of, queue[k], |earlier, later| {
                    if rank == 0 { later } else { earlier.combine(thread, later, of, operation) }
                });
            }
            queue = from_fn(|i| {
                if i + K < MAX_LOADS / 2 { queue[(i + K) % MAX_LOADS] } else { Pack::ZERO }
            });
        }
        let is_mean = operation == Operation::Mean;
        let finish = |sums: Numbers| if is_mean { sums.divide(of, cx.world_size) } else { sums };
        results.map(|numbers| numbers.narrow(thread, of, finish).into())
    }

    pub(super) fn for_each(self, mut visit: impl FnMut([Addend; MAX_LOADS])) {
        let batch = self.batch_ranks();
        self.cx.for_batches_of_ranks(batch, |first| visit(self.batch(first, batch)));
    }

    /// The number of ranks in a batch.
    fn batch_ranks(self) -> u32 {
        let is_halved = K as u32 * self.cx.world_size > self.most_at_once;
        ((MAX_LOADS / K) as u32) >> u32::from(is_halved)
    }

    /// The addends of `ranks` ranks from `first` on.
    fn batch(self, first: u32, ranks: u32) -> [Addend; MAX_LOADS] {
        from_fn(|i| {
            let rank = first + (i / K) as u32;
            Addend { rank, k: i % K, exists: ((i / K) as u32) < ranks && rank < self.cx.world_size }
        })
    }
}

/// The operation's identity. For a sum that is `zero`, which must be -0 to keep signed zeros.
fn identity(operation: Operation, zero: f32) -> f32 {
    match operation {
        Operation::Sum | Operation::Mean => zero,
        Operation::Max => f32::NEG_INFINITY,
        Operation::Min => f32::INFINITY,
        Operation::Product => 1.0,
    }
}
