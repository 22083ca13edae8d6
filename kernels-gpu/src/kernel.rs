//! The all-reduce kernel: every strategy, element type and fusion is an instance of it.

use crate::args::Args;
use crate::context::Context;
use crate::element::Element;
use crate::hardware::Thread;
use crate::input::Input;
use crate::output::Output;
use crate::pack::Pack;
use crate::protocol::{Control, Link, Strategy, Turn, WIDTH};
use crate::tile::Tile;

/// Sums the tensor of `E` that `I` gives over all ranks by strategy `S`, and hands it to `O`. Each
/// thread carries `K` packs at a time.
///
/// # Safety
/// The launch must have the shape that `args.tiling` describes, the tensors must cover it, and
/// every workspace must have a channel for each block with room for a tile under `S`.
pub unsafe fn all_reduce<
    T: Thread,
    E: Element,
    I: Input,
    S: Strategy,
    O: Output,
    const K: usize,
>(
    thread: T,
    args: &Args,
) {
    // SAFETY: the caller's promise.
    let cx = unsafe { Context::new(thread, args, S::STREAMS) };
    O::prepare(cx);
    if cx.is_control_warp() {
        supervise::<T, I, S, O, K>(cx);
        O::join(cx);
    } else {
        carry::<T, E, I, S, O, K>(cx);
    }
    thread.release_next_grid();
}

/// The data warps: send each tile, receive its sum and write the outputs.
fn carry<T: Thread, E: Element, I: Input, S: Strategy, O: Output, const K: usize>(cx: Context<T>) {
    let lead = S::lead(cx);
    let mut link = Link::new(cx);
    let mut ahead = Tile::new(cx, 0);
    for round in rounds::<T, S>(cx) {
        // No tensor is touched before this. Only the first round waits, but inside the loop it has
        // the compilers hoist the address arithmetic to where that overlaps the previous kernel.
        cx.thread.wait_for_previous_grid();
        let ask = || (round == 0).then(|| Turn::ask(cx));
        let turn = if I::BRANCHES { None } else { ask() };
        let is_sent = !S::IS_PIPELINE || (ahead.len != 0 && !cx.is_registered());
        let loaded = if is_sent { I::load::<T, E, K>(ahead) } else { I::nothing() };
        if let Some(turn) = if I::BRANCHES { ask() } else { turn } {
            link.open(turn);
        }
        let own = if is_sent { I::finish::<T, E, K>(ahead, loaded) } else { [Pack::ZERO; K] };
        S::send::<T, E, K>(&link, sparing::<T, E, O, K>(ahead), own);

        if round < lead {
            link.verdict();
        } else {
            let tile = if S::IS_PIPELINE { Tile::new(cx, round - lead) } else { ahead };
            complete::<T, E, S, O, K>(&mut link, sparing::<T, E, O, K>(tile), own);
        }
        ahead = if S::IS_PIPELINE {
            Tile::new_or_empty(cx, round + 1)
        } else {
            Tile::new(cx, round + 1)
        };
    }
}

/// The tile, without addresses held between rounds where registers matter more than latency.
fn sparing<T: Thread, E: Element, O: Output, const K: usize>(tile: Tile<T, K>) -> Tile<T, K> {
    if O::NEEDS_REGISTERS && (K > 1 || E::PER_PACK == 4) { tile.afresh() } else { tile }
}

fn complete<T: Thread, E: Element, S: Strategy, O: Output, const K: usize>(
    link: &mut Link<T>,
    tile: Tile<T, K>,
    own: [Pack; K],
) {
    let own = S::relay::<T, E, K>(link, tile, own);
    // These loads cost nothing while the packs are on their way, if the registers can be spared.
    let has_room = S::fetches(K as u32, tile.cx.world_size) <= WIDTH as u32;
    let has_room = has_room && !(O::NEEDS_REGISTERS && K == 4 && E::PER_PACK == 4);
    let operands = has_room.then(|| O::load::<T, E, K>(tile));
    let sum = S::receive::<T, E, K>(link, tile, own);
    let operands = operands.unwrap_or_else(|| O::load::<T, E, K>(tile));
    O::finish::<T, E, K>(link, tile, sum, operands);
}

/// The control warp: see every round through, or else give up.
fn supervise<T: Thread, I: Input, S: Strategy, O: Output, const K: usize>(cx: Context<T>) {
    let mut control = Control::new(cx);
    let is_read_in_place = S::IS_PIPELINE && cx.is_registered();
    let all_went_well = rounds::<T, S>(cx)
        .all(|round| supervise_round::<T, I, S, O, K>(cx, &mut control, round))
        && control.close(S::PEERS_READ_TO_THE_END, is_read_in_place);
    if !all_went_well {
        // The block meets before and after each announcement, and for the verdict.
        let meetings = rounds::<T, S>(cx).count() as u32 * (1 + 2 * S::ANNOUNCEMENTS);
        control.give_up(meetings, is_read_in_place);
    }
}

/// Looks ahead to the next round, and vouches for this one. Returns whether all is well.
fn supervise_round<T: Thread, I: Input, S: Strategy, O: Output, const K: usize>(
    cx: Context<T>,
    control: &mut Control<T>,
    round: u32,
) -> bool {
    // Streaming has enough loads in flight, and prefetches only add to the cache's traffic.
    let looks_ahead = !S::STREAMS && cx.has_tile(round + 1);
    cx.thread.wait_for_previous_grid();
    if looks_ahead && cx.lane() == 0 {
        let next = Tile::<T, K>::new(cx, round + 1);
        I::prefetch(next);
        O::prefetch(next);
    }
    let tile = Tile::<T, K>::new_or_empty(cx, round);
    if (round == 0 && !control.open()) || !control.accepts(I::inspect(tile)) {
        return false;
    }
    if !S::shakes_hands(cx, round) {
        return control.vouch();
    }
    if round != 0 {
        control.publish();
    }
    let peers_agree = match S::ANNOUNCEMENTS {
        0 => control.shake_hands(),
        _ => control.announce::<S>(tile.capacity()),
    };
    peers_agree && control.vouch()
}

/// The numbers of the block's rounds, of which there is at least one.
fn rounds<T: Thread, S: Strategy>(cx: Context<T>) -> impl Iterator<Item = u32> {
    let lead = S::lead(cx);
    (0..).take_while(move |&round| round <= lead || cx.has_tile(round - lead))
}
