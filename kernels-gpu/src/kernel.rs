//! The all-reduce kernel: every strategy, element type and fusion is an instance of it.

use crate::args::Args;
use crate::context::Context;
use crate::element::Element;
use crate::hardware::Thread;
use crate::output::Output;
use crate::pack::Pack;
use crate::protocol::{Control, Link, Strategy, WIDTH};
use crate::tile::Tile;

/// Sums a tensor of `E` over all ranks by strategy `S`, and hands it to `O`. Each thread carries
/// `K` packs at a time.
///
/// # Safety
/// The launch must have the shape that `args.tiling` describes, the tensors must cover it, and
/// every workspace must have a channel for each block with room for a tile under `S`.
pub unsafe fn all_reduce<T: Thread, E: Element, S: Strategy, O: Output, const K: usize>(
    thread: T,
    args: &Args,
) {
    // SAFETY: the caller's promise.
    let cx = unsafe { Context::new(thread, args) };
    O::prepare(cx);
    if cx.is_control_warp() {
        supervise::<T, O, K>(Tile::first(cx));
    } else {
        carry::<T, E, S, O, K>(Tile::first(cx));
    }
    thread.release_next_grid();
}

/// The data warps: send each tile, receive its sum and write the outputs.
fn carry<T: Thread, E: Element, S: Strategy, O: Output, const K: usize>(mut tile: Tile<T, K>) {
    let mut link = Link::new(tile.cx);
    loop {
        await_inputs(tile.cx);
        let own = tile.load(tile.cx.args.input, Pack::ZERO);
        if tile.round == 0 {
            link.open();
        }
        let own = own.map(Pack::sendable);
        S::send(&link, tile, own);
        // These loads cost nothing while the packs are on their way, if the registers can be spared.
        let has_room = S::polls(K as u32, tile.cx.world_size) <= WIDTH as u32;
        let operands = has_room.then(|| O::load::<T, E, K>(tile));
        let sum = S::receive::<T, E, K>(&mut link, tile, own);
        let operands = operands.unwrap_or_else(|| O::load::<T, E, K>(tile));
        O::finish::<T, E, K>(&mut link, tile, sum, operands);

        if tile.is_last() {
            return;
        }
        tile = tile.next();
    }
}

/// The control warp: vouch for each round, and look ahead to the next.
fn supervise<T: Thread, O: Output, const K: usize>(mut tile: Tile<T, K>) {
    let cx = tile.cx;
    let mut control = Control::new(cx);
    let verdicts_due = loop {
        await_inputs(cx);
        if (tile.round == 0 && !control.claim()) || !control.shake_hands() {
            break tile.rounds_after() + 1;
        }
        if !tile.is_last() && cx.lane() == 0 {
            tile.next().prefetch(cx.args.input);
            O::prefetch(tile.next());
        }
        if !control.vouch() {
            break tile.rounds_after();
        }
        if tile.is_last() {
            control.release();
            return O::join(cx);
        }
        control.publish_clears();
        tile = tile.next();
    };
    control.give_up(verdicts_due);
    O::join(cx);
}

/// Nothing in global memory is touched before this: the previous kernel may still be writing.
///
/// Only the first round waits. Standing inside the loops, it has the compilers hoist the address
/// arithmetic in front of it, where that overlaps the previous kernel.
fn await_inputs<T: Thread>(cx: Context<T>) {
    cx.thread.wait_for_previous_grid();
    if cx.args.release_early {
        cx.thread.release_next_grid();
    }
}
