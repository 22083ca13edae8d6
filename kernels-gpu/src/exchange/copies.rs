//! Addends that the copy engines exchange, between this rank's two kernels.
//!
//! The stream orders each kernel with the copies, so every access here is a weak one to the rank's own
//! memory, and nothing waits.

use super::reduce::{Addend, Addends};
use crate::abi::Pack;
use crate::abi::copies::{Half, is_staged, state};
use crate::abi::fault::{Cause, Finding};
use crate::abi::stages::Stages;
use crate::block::{Context, Elements, Tile};
use crate::hardware::{Element, Target, Thread};
use crate::sync::{Warp, has_given_up, is_alarmed};

/// Writes this thread's packs of the rank's own addend to the scratch.
pub(crate) fn stage<W: Warp, E: Element, const K: usize>(
    warp: &mut W,
    tile: Tile<W::Thread, E, K>,
    own: [Pack; K],
) {
    warp.carry((), |_| {
        for k in 0..K {
            // SAFETY: the scratch has this rank's addend too, in a call that stages it.
            unsafe { tile.cx.thread.store(in_scratch(tile, tile.cx.rank(), k), own[k]) };
        }
    });
}

/// Adds every rank's packs in rank order. `load_own` is called unless this rank's were staged.
pub(crate) fn sum_of_copies<W: Warp, E: Element, const K: usize>(
    warp: &mut W,
    tile: Tile<W::Thread, E, K>,
    load_own: impl FnOnce() -> [Pack; K],
) -> [Elements; K] {
    let (cx, has_own_copy) = (tile.cx, is_staged(tile.cx.stages()));
    warp.carry([Elements::ZERO; K], |_| {
        let own = if has_own_copy { [Pack::ZERO; K] } else { load_own() };
        Addends::new(cx).reduce::<E>(|batch| {
            batch.map(|addend @ Addend { rank, k, exists }| {
                let is_copied = exists & (has_own_copy | (rank != cx.rank()));
                let from = in_scratch(tile, rank, k).only_if(is_copied);
                // SAFETY: an enabled target lies in that rank's addend in the scratch.
                unsafe { tile.cx.load_once(from, addend.stand_in(own)) }
            })
        })
    })
}

/// The control warp: finds out whether the scratch may hold anything but the peers' addends.
pub(crate) fn inspect_copies<T: Thread>(cx: Context<T>) -> Option<Finding> {
    let (copies, mut is_spoiled) = (&cx.args.copies, has_given_up(cx));
    // A peer can find a bad expert index in a later chunk, after the handshake. That has ended well
    // unless the rank has given up, so the workspace is mapped.
    if cx.stages().intersects(Stages::EXPERTS) {
        is_spoiled |= is_alarmed(cx, !is_spoiled & (copies.half == Half::Add));
    }
    cx.for_ranks_of_lane(|rank| {
        let exists = (rank < cx.world_size) & (copies.half == Half::Add);
        let word = |offset| {
            let from =
                Target::when(exists, copies.states + u64::from(rank * state::BYTES + offset));
            // SAFETY: an enabled target lies in that rank's state.
            unsafe { cx.thread.load_word(from, 0) != 0 }
        };
        is_spoiled |=
            state::may_spoil(word(state::IS_CANCELLED), word(state::HAS_SENT), rank == cx.rank());
    });
    (cx.thread.ballot(is_spoiled) != 0).then_some(Finding::of(Cause::Timeout))
}

/// This thread's `k`th pack in the addend of `rank`.
fn in_scratch<T: Thread, E: Element, const K: usize>(
    tile: Tile<T, E, K>,
    rank: u32,
    k: usize,
) -> Target {
    let (cx, copies) = (tile.cx, &tile.cx.args.copies);
    let index = if rank > cx.rank() { rank } else { rank + cx.world_size } - cx.rank() - 1;
    let offset = u64::from(index) * copies.stride + tile.offset_of(tile.position(k));
    Target::when(tile.holds(k), copies.addends.wrapping_add(offset))
}
