//! Pipelined pulling: ranks read from one another's memory, once a handshake says that they may.
//!
//! There is no sentinel to put back, and every pack is stored once, which is what long inputs need.
//! An input in registered memory is read where it lies. Any other is first copied to a ring.
//!
//! The handshake of round `n + 1` publishes what was stored before the verdict of round `n`, for
//! use after its own verdict. So each stage runs [`LAG`] rounds behind the one that feeds it, and
//! no data warp waits for a fence. The handshakes also free a ring's slots, `2 * LAG` rounds later.
//! Their fence and acquire order everything, so the packs' own accesses can be relaxed.

use core::array::from_fn;
use core::marker::PhantomData;

use super::reduce::Addends;
use super::slices::{self, Share};
use crate::abi::layout::shared;
use crate::abi::workspace::{LINE_PACKS, RING_DEPTH, RUN_BYTES};
use crate::abi::{Address, PACK_BYTES, Pack};
use crate::block::{Context, Elements, Tile};
use crate::hardware::{Element, Thread};
use crate::sync::{Channel, Warp};

const LAG: u32 = RING_DEPTH / 2;

/// The tiles that the stages of a pipeline work on in one round.
#[derive(Clone, Copy)]
pub(crate) struct Round<T, E, const K: usize> {
    cx: Context<T>,
    number: u32,
    element: PhantomData<E>,
}

impl<T: Thread, E: Element, const K: usize> Round<T, E, K> {
    /// The tile to copy to the ring. Empty if there is none, or if the input is registered.
    pub(crate) fn to_stage(self) -> Tile<T, E, K> {
        let tile = Tile::new_or_empty(self.cx, self.number);
        tile.empty_if(self.cx.is_registered())
    }

    /// The tile whose addends every rank has published.
    pub(crate) fn to_add(self) -> Option<Tile<T, E, K>> {
        self.behind(addends_lag(self.cx))
    }

    /// The tile whose slices' sums every rank has published. Empty on a rank that gets no sum.
    pub(crate) fn to_gather(self) -> Option<Tile<T, E, K>> {
        self.behind(addends_lag(self.cx) + LAG).map(|tile| tile.empty_if(!self.cx.gets_sum()))
    }

    fn behind(self, lag: u32) -> Option<Tile<T, E, K>> {
        let round = self.number.wrapping_sub(lag);
        Some(Tile::new(self.cx, round)).filter(|_| self.cx.has_tile(round))
    }

    /// Whether the previous round stored anything for the peers. A registered input is complete
    /// when its rank's kernel starts, so the first handshake publishes all of it.
    fn has_news(self) -> bool {
        let (cx, before) = (self.cx, self.number.wrapping_sub(1));
        let has_addends = if cx.is_registered() { self.number == 0 } else { cx.has_tile(before) };
        let has_sums = cx.has_tile(before.wrapping_sub(addends_lag(cx)));
        has_addends || (has_sums && cx.needs().has_second_hop)
    }
}

/// The round in which the first tile's addends may be read.
fn addends_lag<T: Thread>(cx: Context<T>) -> u32 {
    if cx.is_registered() { 1 } else { LAG }
}

/// A warp's use of the rings.
pub(crate) struct Ring<'a, W, E, const K: usize> {
    warp: &'a mut W,
    element: PhantomData<E>,
}

impl<'a, T: Thread, W: Warp<Thread = T>, E: Element, const K: usize> Ring<'a, W, E, K> {
    pub(crate) fn new(warp: &'a mut W) -> Self {
        Self { warp, element: PhantomData }
    }

    /// Works through the rounds, until the last tile has left the pipeline.
    pub(crate) fn for_each_round(&mut self, mut work: impl FnMut(&mut Self, Round<T, E, K>)) {
        let cx = self.warp.cx();
        let lag = addends_lag(cx) + if cx.needs().has_second_hop { LAG } else { 0 };
        let mut number = 0;
        while number <= lag || cx.has_tile(number - lag) {
            work(self, Round { cx, number, element: PhantomData });
            number += 1;
        }
    }

    /// Starts a round. A handshake publishes the previous round's stores, and checks the peers.
    pub(crate) fn begin_round(&mut self, round: Round<T, E, K>) {
        self.warp.begin_round(round.number);
        if round.has_news() {
            if round.number != 0 {
                self.warp.publish();
            }
            self.warp.handshake();
        }
    }

    /// Copies this thread's packs to the ring of addends.
    pub(crate) fn stage(&mut self, tile: Tile<T, E, K>, own: [Pack; K]) {
        let cx = tile.cx;
        let start = in_ring(tile, tile.position(0)) + cx.distance_to(cx.rank());
        self.warp.carry((), |channel| {
            for k in 0..K {
                let to = channel.target(tile.holds(k), start + k as u64 * u64::from(RUN_BYTES));
                // SAFETY: a slot of this rank's ring of addends. Relaxed: `publish` releases it.
                unsafe { cx.uncached().store_relaxed_sys(to, own[k]) };
            }
        });
    }

    /// Reads this thread's packs of every rank, and adds them in rank order.
    pub(crate) fn sum_of_all(&mut self, tile: Tile<T, E, K>) -> [Elements; K] {
        self.warp.carry([Elements::ZERO; K], |channel| {
            let sums =
                pull_sums::<T, E, K>(channel, addend(tile, tile.position(0)), |k| tile.holds(k));
            finish_loading(tile.cx, sums.map(Elements::pack));
            confirm_input(channel);
            sums
        })
    }

    /// Reads this rank's slice of every rank's tile, adds them in rank order and stores the sums in
    /// the ring of sums.
    pub(crate) fn add_own_slice(&mut self, tile: Tile<T, E, K>) {
        let cx = tile.cx;
        self.warp.carry((), |channel| {
            slices::for_own(tile, |Share { exists, line, position }| {
                let [sum] = pull_sums::<T, E, 1>(channel, addend(tile, position), |_| exists);
                tile.for_halves(sum, |tile, pack| {
                    let to = channel.target(exists, slice_sum(tile, cx.rank(), line));
                    // SAFETY: a slot of this rank's ring of sums. Relaxed: `publish` releases it.
                    unsafe { cx.uncached().store_relaxed_sys(to, pack) };
                });
            });
        });
    }

    /// Reads this thread's sums from the ranks that added them.
    pub(crate) fn gather_sums(&mut self, tile: Tile<T, E, K>) -> [Elements; K] {
        let none = [Elements::ZERO; K];
        self.warp.carry(none, |channel| {
            let sums = tile.map_halves(none, |tile, _| {
                from_fn(|k| {
                    let (owner, line) = slices::locate(tile, k);
                    let from = channel.target(tile.holds(k), slice_sum(tile, owner, line));
                    // SAFETY: a slot of the owner's ring of sums. Relaxed: a handshake acquired it.
                    unsafe { tile.cx.uncached().load_relaxed_sys(from, Pack::ZERO) }
                })
            });
            confirm_input(channel);
            sums
        })
    }

    /// Gives `take` the packs of every source but this rank, before [`Self::confirm`] has confirmed them.
    /// `take` must store them, so that the loads have returned by then.
    pub(crate) fn read_other_sources(
        &mut self,
        tile: Tile<T, E, K>,
        take: impl Fn(Tile<T, E, K>, [Pack; K]),
    ) {
        let cx = tile.cx;
        self.warp.carry((), |channel| {
            for source in cx.other_sources() {
                let first = in_ring(tile, tile.position(0)) + cx.distance_to(source);
                let from =
                    |k| channel.target(tile.holds(k), first + k as u64 * u64::from(RUN_BYTES));
                // SAFETY: a slot of that rank's ring. Relaxed: a handshake acquired it.
                let load = |k| unsafe { cx.uncached().load_relaxed_sys(from(k), Pack::EMPTY) };
                take(tile.of_source(source), from_fn(load));
            }
        });
    }

    /// Ends a round whose results are stored already. Returns whether they are valid.
    pub(crate) fn confirm(&mut self) -> bool {
        self.warp.confirm()
    }

    /// Returns `sums` if every peer has been in the same call so far, and else NaN.
    pub(crate) fn end_round(&mut self, sums: [Elements; K]) -> [Elements; K] {
        self.warp.verdict(sums)
    }

    /// Ends a round in which the pipeline is still filling, and no tile comes out.
    pub(crate) fn end_filling_round(&mut self) {
        self.warp.barrier();
    }

    /// Waits until every peer has had its last verdict, and so has read this rank's addends.
    pub(crate) fn await_readers(self) {
        self.warp.handshake();
    }
}

/// Checks the alarm, which a rank raises before it gives up and overwrites its registered input.
/// This assumes that the load of the alarm does not overtake the loads of the input.
fn confirm_input<T: Thread>(channel: &mut Channel<T>) {
    if channel.cx.is_registered() {
        channel.check_alarm();
    }
}

/// Makes the loads behind `sums` return before the verdict, after which peers may overwrite their
/// addends. A barrier leaves loads in flight, but a store of their values waits for them. Only
/// `await_readers` needs this: the fence in `publish` precedes every other handshake.
fn finish_loading<T: Thread, const K: usize>(cx: Context<T>, sums: [Pack; K]) {
    let word = (0..K).fold(0, |word, k| word ^ sums[k].0[0]);
    cx.thread.store_shared(shared::sink(cx.thread.thread_idx()), word);
}

/// Adds, over all ranks, `K` packs that lie a run apart. `first` is the address of rank 0's first.
fn pull_sums<T: Thread, E: Element, const K: usize>(
    channel: &Channel<T>,
    first: Address,
    holds: impl Fn(usize) -> bool,
) -> [Elements; K] {
    let cx = channel.cx;
    Addends::new(cx).reduce::<E>(|batch| {
        batch.map(|addend| {
            let from = first + cx.distance_to(addend.rank) + addend.k as u64 * u64::from(RUN_BYTES);
            let from = channel.target(addend.exists & holds(addend.k), from);
            // SAFETY: a pack of that rank's input or ring. Relaxed: a handshake acquired it.
            unsafe { cx.uncached().load_relaxed_sys(from, Pack::ZERO) }
        })
    })
}

/// The address of rank 0's addend for a position of the tile.
fn addend<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>, position: u32) -> Address {
    let cx = tile.cx;
    cx.thread.opaque(match cx.is_registered() {
        true => cx.remote(0, cx.args.registered) + tile.offset_of(position),
        false => in_ring(tile, position),
    })
}

/// The address of a position of the tile in rank 0's ring of addends.
fn in_ring<T: Thread, E: Element, const K: usize>(tile: Tile<T, E, K>, position: u32) -> Address {
    let (cx, pack) = (tile.cx, tile.round % RING_DEPTH * tile.capacity() + position);
    cx.remote(0, cx.args.group.layout.ring_of_addends(cx.channel) + pack * PACK_BYTES)
}

/// The address at which `owner` keeps this lane's sum in a line of its slice.
fn slice_sum<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    owner: u32,
    line: u32,
) -> Address {
    let (cx, line) = (tile.cx, line * tile.sums().packs() + tile.half);
    let pack = (line * RING_DEPTH + tile.round % RING_DEPTH) * LINE_PACKS + cx.lane % LINE_PACKS;
    cx.remote(owner, cx.args.group.layout.ring_of_sums(cx.channel) + pack * PACK_BYTES)
}
