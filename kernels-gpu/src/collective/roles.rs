//! The top of every kernel: each warp takes up its role.

use super::Algorithm;
use crate::abi::Pack;
use crate::abi::args::LaunchFlags;
use crate::abi::layout::private;
use crate::block::{Context, Role, Tile};
use crate::exchange::{clear_beside_the_call, inspect_copies, round_addends};
use crate::fusion::{Fusion, Idle, Prologue};
use crate::hardware::{Element, Target, Thread};
use crate::sync::{ControlWarp, DataWarp, Warp};

pub(super) fn run<A: Algorithm, T: Thread, E: Element, const K: usize>(
    cx: Context<T>,
    fusion: impl Fusion,
) {
    match cx.role() {
        Role::Data => {
            fusion.prepare(cx);
            let mut warp = DataWarp::start(cx);
            A::run::<E, K>(&mut warp, ForWire(fusion), fusion);
            warp.await_row();
            cx.thread.release_next_grid();
            await_exit(cx);
        }
        Role::Control => {
            let inspect = |round| {
                // Streaming has enough loads in flight, and prefetches only add to the traffic.
                if !A::NEEDS.streams && cx.has_tile(round + 1) && cx.lane == 0 {
                    fusion.prefetch(Tile::<T, E, K>::new(cx, round + 1));
                }
                let mut finding =
                    (cx.is_copied() && round == 0).then(|| inspect_copies(cx)).flatten();
                Tile::<T, E, K>::new_or_empty(cx, round)
                    .for_each_of_band(|tile| finding = finding.or(fusion.inspect(tile)));
                finding
            };
            let mut warp = ControlWarp::start(cx, || fusion.prepare(cx), inspect);
            A::run::<E, K>(&mut warp, Idle, Idle);
            warp.await_row();
            warp.finish();
            fusion.finish(cx);
            cx.thread.release_next_grid();
            if await_exit(cx) {
                count_exit(cx);
            }
        }
        Role::Clearing => {
            fusion.prepare(cx);
            clear_beside_the_call(cx);
            fusion.finish(cx);
            // One thread's release counts for its block, and this warp has not waited for the peers.
            await_exit(cx);
        }
    }
}

/// A prologue whose addends are rounded to what the call's wire can carry.
#[derive(Clone, Copy)]
struct ForWire<P>(P);

impl<P: Prologue> Prologue for ForWire<P> {
    fn load<T: Thread, E: Element, const K: usize>(self, tile: Tile<T, E, K>) -> [Pack; K] {
        round_addends::<T, E, K>(tile.cx, self.0.load(tile))
    }
}

/// Every warp, at its end: if the block counts its exit, waits for all warps and returns true.
pub(super) fn await_exit<T: Thread>(cx: Context<T>) -> bool {
    let counts_exit = cx.args.launch.contains(LaunchFlags::COUNTS_EXITS);
    if counts_exit {
        cx.sync_block();
    }
    counts_exit
}

/// Tells the host that the block is done with all memory.
pub(super) fn count_exit<T: Thread>(cx: Context<T>) {
    let exits = Target::when(cx.lane == 0, cx.private(private::exits(cx.channel)));
    // SAFETY: this channel's counter. Relaxed: the host reads the counter with a copy, which takes
    // far longer than the block's last stores.
    unsafe { cx.thread.increment_relaxed_gpu(exits) };
}
