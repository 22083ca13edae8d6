//! Pulling: ranks read their addends from one another's memory, once a handshake says they may.
//!
//! There is no sentinel to put back, and every pack is stored once instead of once for each peer,
//! which is what long inputs need. An input in registered memory is read where it lies. Any other
//! is first copied to a ring in the block's channel.
//!
//! The handshake of round `n + 1` publishes what was stored before the verdict of round `n`, for
//! use after its own verdict. So each stage runs [`LAG`] rounds behind the one that feeds it, and
//! no data warp waits for a fence. The same handshakes free the rings' places, `2 * LAG` rounds on.
//! They are why relaxed accesses suffice here.

use core::array::from_fn;

use super::reduce::{Addends, WIDTH};
use super::slices::{self, LINE_PACKS, Share, slice_capacity};
use super::{Link, Strategy};
use crate::context::Context;
use crate::element::Element;
use crate::hardware::{Address, Target, Thread};
use crate::layout::{MAX_TILE_PACKS, RING_DEPTH, shared};
use crate::pack::{PACK_BYTES, Pack};
use crate::tile::{RUN_BYTES, Tile};

const LAG: u32 = RING_DEPTH / 2;

/// Every rank reads and adds all of every tile.
pub struct PullOneStage;

impl Strategy for PullOneStage {
    const STREAMS: bool = true;
    const IS_PIPELINE: bool = true;
    const PEERS_READ_TO_THE_END: bool = true;

    fn fetches(packs_per_thread: u32, world_size: u32) -> u32 {
        packs_per_thread * world_size
    }

    fn lead<T: Thread>(cx: Context<T>) -> u32 {
        addends_lead(cx)
    }

    fn shakes_hands<T: Thread>(cx: Context<T>, round: u32) -> bool {
        publishes_addends(cx, round)
    }

    fn send<T: Thread, E: Element, const K: usize>(
        link: &Link<T>,
        tile: Tile<T, K>,
        own: [Pack; K],
    ) {
        stage(link, tile, own);
    }

    fn receive<T: Thread, E: Element, const K: usize>(
        link: &mut Link<T>,
        tile: Tile<T, K>,
        _: [Pack; K],
    ) -> [Pack; K] {
        let sums = pull_sums::<T, E, K>(tile.cx, addend(tile, tile.position(0)), |k| tile.holds(k));
        finish_loading(tile.cx, sums);
        link.confirm_pull();
        sums
    }
}

/// Every rank reads and adds one slice of each tile, then reads the other slices' sums.
pub struct PullTwoStage;

impl PullTwoStage {
    /// The longest tile of a registered input, which needs only the ring of sums. From four ranks
    /// on, the slices are short enough to allow twice the usual.
    pub const fn longest_registered_tile(world_size: u32) -> u32 {
        if world_size >= 4 { 2 * MAX_TILE_PACKS } else { MAX_TILE_PACKS }
    }
}

impl Strategy for PullTwoStage {
    const STREAMS: bool = true;
    const IS_PIPELINE: bool = true;

    fn fetches(packs_per_thread: u32, _: u32) -> u32 {
        packs_per_thread
    }

    fn lead<T: Thread>(cx: Context<T>) -> u32 {
        addends_lead(cx) + LAG
    }

    fn shakes_hands<T: Thread>(cx: Context<T>, round: u32) -> bool {
        publishes_addends(cx, round) || cx.has_tile(round.wrapping_sub(addends_lead(cx) + 1))
    }

    fn send<T: Thread, E: Element, const K: usize>(
        link: &Link<T>,
        ahead: Tile<T, K>,
        own: [Pack; K],
    ) {
        let cx = ahead.cx;
        // Staging last overlaps the load of `own` with the adding, if the registers can be spared.
        let has_room = K <= 4 && cx.world_size <= WIDTH as u32;
        if !has_room {
            stage(link, ahead, own);
        }
        let tile = Tile::<T, K>::new_or_empty(cx, ahead.round.wrapping_sub(addends_lead(cx)));
        slices::for_own(tile, |Share { exists, line, position }| {
            let [sum] = pull_sums::<T, E, 1>(cx, addend(tile, position), |_| exists);
            let to = Target::when(exists & !link.is_broken(), slice_sum(tile, cx.rank(), line));
            // SAFETY: a place in this rank's ring of sums.
            unsafe { cx.thread.store_relaxed_sys(to, sum) };
        });
        if has_room {
            stage(link, ahead, own);
        }
    }

    fn receive<T: Thread, E: Element, const K: usize>(
        link: &mut Link<T>,
        tile: Tile<T, K>,
        _: [Pack; K],
    ) -> [Pack; K] {
        let sums = from_fn(|k| {
            let (owner, line) = slices::locate(tile, k);
            let from = Target::when(tile.holds(k), slice_sum(tile, owner, line));
            // SAFETY: a place in the owner's ring of sums.
            unsafe { tile.cx.thread.load_relaxed_sys(from, Pack::ZERO) }
        });
        link.confirm_pull();
        sums
    }
}

/// Has the loads behind these sums return before the verdict, after which the peers hear that they
/// may overwrite their addends. A barrier alone lets loads stay in flight, but not a store of them.
fn finish_loading<T: Thread, const K: usize>(cx: Context<T>, sums: [Pack; K]) {
    let word = (0..K).fold(0, |word, k| word ^ sums[k].0[0]);
    cx.thread.store_shared(shared::sink(cx.thread.thread_idx()), word);
}

/// The round in which the first tile's addends may be read. A registered input is complete when
/// its rank's kernel starts, so the first handshake publishes all of it.
fn addends_lead<T: Thread>(cx: Context<T>) -> u32 {
    if cx.is_registered() { 1 } else { LAG }
}

fn publishes_addends<T: Thread>(cx: Context<T>, round: u32) -> bool {
    if cx.is_registered() { round == 0 } else { cx.has_tile(round.wrapping_sub(1)) }
}

/// Copies this thread's packs to the ring, unless the peers can read them where they are.
fn stage<T: Thread, const K: usize>(link: &Link<T>, tile: Tile<T, K>, own: [Pack; K]) {
    let cx = tile.cx;
    if cx.is_registered() || link.is_broken() {
        return;
    }
    let start = addend(tile, tile.position(0)) + cx.distance_to(cx.rank());
    for k in 0..K {
        let to = Target::when(tile.holds(k), start + k as u64 * u64::from(RUN_BYTES));
        // SAFETY: a place in this rank's ring of addends.
        unsafe { cx.thread.store_relaxed_sys(to, own[k]) };
    }
}

/// Adds, over all ranks, the packs that lie a run apart from rank 0's `first`.
fn pull_sums<T: Thread, E: Element, const K: usize>(
    cx: Context<T>,
    first: Address,
    holds: impl Fn(usize) -> bool,
) -> [Pack; K] {
    Addends::new(cx).reduce::<E>(|addends| {
        from_fn(|i| {
            let addend = addends[i];
            let from = first + cx.distance_to(addend.rank) + addend.k as u64 * u64::from(RUN_BYTES);
            let from = Target::when(addend.exists & holds(addend.k), from);
            // SAFETY: a pack of that rank's registered input, or of its ring of addends.
            unsafe { cx.thread.load_relaxed_sys(from, Pack::ZERO) }
        })
    })
}

/// Where rank 0's addend for a position of the tile lies.
fn addend<T: Thread, const K: usize>(tile: Tile<T, K>, position: u32) -> Address {
    let cx = tile.cx;
    let in_ring = (tile.round % RING_DEPTH * tile.capacity() + position) * PACK_BYTES;
    cx.thread.opaque(match cx.is_registered() {
        true => cx.remote(0, cx.args.registered) + tile.offset_of(position),
        false => cx.remote(0, cx.channel + cx.args.group.layout.rings() + in_ring),
    })
}

/// Where `owner` keeps this lane's sum in a line of its slice. The place of this ring is fixed,
/// because peers may still be reading it while the next call fills the ring of addends.
fn slice_sum<T: Thread, const K: usize>(tile: Tile<T, K>, owner: u32, line: u32) -> Address {
    let cx = tile.cx;
    let pack = RING_DEPTH * (MAX_TILE_PACKS + line * LINE_PACKS)
        + tile.round % RING_DEPTH * LINE_PACKS
        + cx.lane() % LINE_PACKS;
    cx.remote(owner, cx.channel + cx.args.group.layout.rings() + pack * PACK_BYTES)
}

/// The number of packs in a channel's two rings.
pub(crate) const fn ring_packs(world_size: u32) -> u32 {
    let longest = PullTwoStage::longest_registered_tile(world_size);
    RING_DEPTH * (MAX_TILE_PACKS + slice_capacity(longest, world_size))
}
