//! Hyper-connections: the sum is mixed into a token's residual streams, and those into one row.
//!
//! ```text
//! stream[j] = rn(post[j] * sum + comb[0][j] * stream_in[0] + comb[1][j] * stream_in[1] + ...)
//! row       = rn(pre[0] * stream[0] + pre[1] * stream[1] + ...)
//! ```

use core::array::from_fn;
use core::hint::select_unpredictable;

use crate::abi::stages::{MAX_STREAMS, StreamArgs};
use crate::abi::{Address, PACK_BYTES, Pack};
use crate::block::{Elements, Preloaded, Tile, queued};
use crate::hardware::{Element, Target, Thread};

const N: u32 = MAX_STREAMS as u32;
/// Each lane holds one of the token's coefficients: first the rows of `comb`, and then these two.
const POST: u32 = N;
const PRE: u32 = N + 1;

/// What a thread loads before the sum is known.
#[derive(Clone, Copy)]
pub(super) struct Operands {
    coefficient: u32,
    /// The thread's first pack of each stream.
    first: Preloaded<MAX_STREAMS>,
}

impl Operands {
    pub(super) const NONE: Self = Self { coefficient: 0, first: Preloaded::NONE };
}

pub(super) fn load<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>) -> Operands {
    let first = tile.preload(N.div_ceil(K as u32), || load_streams(tile, 0));
    let coefficient = load_coefficient(tile);
    if K > 1 {
        prefetch(tile);
    }
    Operands { coefficient, first }
}

/// Starts fetching the warp's packs, a stream to a lane, since most are loaded only after the sum.
fn prefetch<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>) {
    let (args, stream, bytes) = (tile.cx.args, tile.lane, tile.packs_of_warp() * PACK_BYTES);
    if (stream < args.streams.count) & (bytes != 0) {
        let own = target(tile, args.streams.from, args.more.strides.residual_in, stream, 0).address;
        // SAFETY: the warp's packs are adjacent, and lie within the stream.
        unsafe { tile.cx.thread.prefetch(own - u64::from(tile.lane * PACK_BYTES), bytes) };
    }
}

/// The whole warp: writes the new streams, and returns the row that `pre` makes of them.
pub(super) fn mix<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    sum: [Elements; K],
    Operands { coefficient, first }: Operands,
) -> [Elements; K] {
    let (thread, args) = (tile.cx.thread, tile.cx.args);
    let (mut queue, mut streams) =
        (sum.map(Elements::pack), first.or_load(|| load_streams(tile, 0)));
    // Neither loop is unrolled, since no thread has the registers for all the products at once.
    for k in 0..tile.cx.rolled(K) {
        let mut row = E::widen(thread, E::IDENTITY);
        for to in 0..args.streams.count {
            let times = |factors: u32, pack: Pack| {
                let factor = f32::from_bits(thread.shuffle(coefficient, factors * N + to));
                E::map(E::widen(thread, pack), |value| factor * value)
            };
            let add = |a, b| E::zip(a, b, |a, b| a + b);
            let term = |from: u32| times(from, streams[from as usize].pack());
            let total = (0..N).fold(times(POST, queue[0]), |total, from| add(total, term(from)));
            let stream = E::round(thread, total);
            let at = target(tile, args.streams.to, args.more.strides.sum, to, k);
            // SAFETY: an enabled target lies within the tensor.
            unsafe { tile.cx.store_once(at, stream) };
            row = add(row, times(PRE, stream));
        }
        (queue, streams) = (queued(queue, E::round(thread, row)), load_streams(tile, k + 1));
    }
    queue.map(Elements::from)
}

/// This thread's `k`th pack of each stream. One that the call lacks is negative zeros, which add nothing.
fn load_streams<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    k: usize,
) -> [Elements; MAX_STREAMS] {
    let args = tile.cx.args;
    let from = |stream| target(tile, args.streams.from, args.more.strides.residual_in, stream, k);
    // SAFETY: an enabled target lies within the tensor.
    from_fn(|stream| unsafe { tile.cx.load_once(from(stream as u32), E::IDENTITY) }.into())
}

/// This thread's `k`th pack of a stream, in a tensor whose tokens are `stride` bytes apart.
fn target<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    tensor: Address,
    stride: u32,
    stream: u32,
    k: usize,
) -> Target {
    let pack = stream * tile.cx.args.tiling.row_packs + tile.index_in_row(k);
    let offset = u64::from(tile.row) * u64::from(stride) + u64::from(pack * PACK_BYTES);
    let exists = (stream < tile.cx.args.streams.count) & (k < K) & tile.holds(k);
    Target::when(exists, tensor.wrapping_add(offset))
}

/// This lane's coefficient, or 1 if the call lacks it.
fn load_coefficient<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>) -> u32 {
    let StreamArgs { post, comb, pre, count, .. } = tile.cx.args.streams;
    let (factors, to, token) = (tile.lane / N, tile.lane % N, u64::from(tile.row));
    // Branches would part the lanes, and each part would wait for its arguments in turn.
    let vector =
        select_unpredictable(factors == POST, post, select_unpredictable(factors == PRE, pre, 0));
    let tensor = select_unpredictable(factors < count, comb, vector);
    let row =
        select_unpredictable(factors < count, token * u64::from(count) + u64::from(factors), token);
    let at = tensor.wrapping_add(4 * (row * u64::from(count) + u64::from(to)));
    let from = Target::when((tensor != 0) & (to < count) & (tile.len != 0), at);
    // SAFETY: each tensor has `count` coefficients in each of a token's rows.
    unsafe { tile.cx.thread.load_word(from, 1.0_f32.to_bits()) }
}
