//! The exchange of headers, with a peer to each lane of the control warp.
//!
//! Equal headers show that the peers' packs belong to this call. Handshakes alternate between two
//! sets of slots, and the top bit of every word is a flag that flips with each use of a set. So a
//! slot is never cleared: a peer overwrites it two handshakes later, which it can only begin after
//! this rank has read the slot and answered in the one between.

use core::cell::Cell;

use super::deadline::wait_for_peer;
use super::{Channel, settings};
use crate::abi::args::LaunchFlags;
use crate::abi::epoch::Epoch;
use crate::abi::fault::{Cause, Finding, Header};
use crate::abi::{Address, PACK_BYTES, Pack, WARP_SIZE, workspace};
use crate::block::Context;
use crate::hardware::{Target, Thread, rarely};

const FLAG: u32 = 1 << 31;

/// One handshake of a channel.
#[derive(Clone, Copy)]
pub(super) struct Handshake<T> {
    cx: Context<T>,
    set: u32,
    flag: u32,
    /// A lane whose channel is broken sends nothing and waits for nothing.
    is_broken: bool,
}

impl<T: Thread> Handshake<T> {
    /// Takes the channel's next handshake, and counts it in the epoch.
    pub(super) fn next(channel: &mut Channel<T>) -> Self {
        let (cx, (set, flag)) = (channel.cx, set_and_flag(channel.epoch));
        channel.epoch.count_handshake();
        Self { cx, set, flag, is_broken: channel.is_broken }
    }

    /// Computes this lane's addresses and header while the turn word is still being loaded.
    pub(super) fn precompute(cx: Context<T>) {
        cx.thread.compute_now(first_slot(cx, cx.lane, cx.rank()));
        cx.thread.compute_now(first_slot(cx, cx.rank(), cx.lane));
        let Header([_, Pack([low, high, ..])]) = cx.header();
        [low, high].into_iter().for_each(|word| cx.thread.compute_now(word.into()));
    }

    /// The whole warp: sends and awaits headers. Tells `note` of each that is wrong or missing.
    pub(super) fn run(mut self, mut note: impl FnMut(Finding)) {
        let cx = self.cx;
        cx.for_ranks_of_lane(|peer| self.send(peer));
        cx.for_ranks_of_lane(|peer| {
            let is_right = self.receive(peer, &mut note);
            // After one failure the warp stops waiting, or each 32 peers would get a new timeout.
            self.is_broken |= cx.world_size > WARP_SIZE && cx.thread.spread(!is_right);
        });
    }

    fn send(self, peer: u32) {
        let (slots, Header(packs)) =
            (self.slots(peer, self.cx.rank()), self.flip(settings::header(self.cx)));
        for i in 0..packs.len() {
            // SAFETY: this rank's header slot on the peer.
            // Relaxed: the fence in `publish`, or the previous kernel's end, is its release.
            unsafe { self.cx.thread.store_relaxed_sys(slots[i], packs[i]) };
        }
    }

    /// Returns whether the header was right. Returning an `Option<Finding>` would leave undefined
    /// words, for which the assembler keeps registers from round to round.
    fn receive(self, peer: u32, note: impl FnOnce(Finding)) -> bool {
        let (cx, [call_slot, label_slot]) = (self.cx, self.slots(self.cx.rank(), peer));
        let expected = self.flip(settings::header(cx));
        let ignored = if cx.args.launch.contains(LaunchFlags::IGNORES_NUMBERS) { !FLAG } else { 0 };
        let (mut found, difference) = (expected, Cell::new(0));
        let has_arrived = || {
            let Header([call, label]) = found;
            // SAFETY: this rank's header slot. The acquire is last, since later loads wait for it.
            found = unsafe {
                let label = cx.thread.load_relaxed_sys(label_slot, label);
                let call = match cx.is_one_round() {
                    // Relaxed: the end of the peer's previous kernel published all there is.
                    true => cx.thread.load_relaxed_sys(call_slot, call),
                    // Acquire: pairs with the fence in `publish`, which comes only between rounds.
                    false => cx.thread.load_acquire_sys(call_slot, call),
                };
                Header([call, label])
            };
            difference.set(differing_bits(found, expected, ignored));
            difference.get() & FLAG == 0
        };
        wait_for_peer(cx, peer, has_arrived);
        if difference.get() == 0 {
            return true;
        }
        rarely();
        note(match difference.get() {
            1..FLAG => Finding { cause: Cause::Mismatch, peer, header: self.flip(found).trimmed() },
            _ => Finding { peer, ..Finding::of(Cause::Timeout) },
        });
        false
    }

    /// Adds this handshake's flag to a header, or removes it.
    fn flip(self, Header(packs): Header) -> Header {
        Header(packs.map(|Pack(words)| Pack(words.map(|word| word ^ self.flag))))
    }

    /// The two packs on `receiver` for the header from `sender`. Disabled unless they are peers.
    fn slots(self, receiver: u32, sender: u32) -> [Target; 2] {
        let cx = self.cx;
        let are_peers = (receiver != sender) & (receiver.max(sender) < cx.world_size);
        let set = self.set * workspace::header_set_bytes(cx.world_size);
        let slot = first_slot(cx, receiver, sender) + u64::from(set);
        [
            0,
            if cx.spreads_polled_words() {
                workspace::header_spread(cx.world_size)
            } else {
                PACK_BYTES
            },
        ]
        .map(|pack| Target::when(are_peers & !self.is_broken, slot + u64::from(pack)))
    }
}

/// Whether `peer` has sent the header that follows `epoch`, and so is running its call. Also true
/// if `peer` is this rank or past the last.
pub(super) fn has_begun<T: Thread>(cx: Context<T>, epoch: Epoch, peer: u32) -> bool {
    let (set, flag) = set_and_flag(epoch);
    let slot = first_slot(cx, cx.rank(), peer)
        + u64::from(set * workspace::header_set_bytes(cx.world_size));
    let from = Target::when(cx.is_peer(peer), slot);
    // SAFETY: a header slot of this rank. Relaxed: the call's own handshake reads it again.
    let Pack([number, ..]) = unsafe { cx.thread.load_relaxed_sys(from, Pack([flag; 4])) };
    number & FLAG == flag
}

/// The set and flag of the next handshake. A fresh slot has the flag's bit, so the first has not.
fn set_and_flag(epoch: Epoch) -> (u32, u32) {
    (epoch.handshakes % 2, epoch.handshakes / 2 % 2 * FLAG)
}

/// The address on `receiver` of the slot for the header from `sender`, in set 0.
fn first_slot<T: Thread>(cx: Context<T>, receiver: u32, sender: u32) -> Address {
    cx.thread.opaque(cx.remote(receiver, workspace::header(cx.world_size, cx.channel, sender)))
}

/// The OR of the differences between two headers' words, without the `ignored` bits of word 0.
fn differing_bits(Header(a): Header, Header(b): Header, ignored: u32) -> u32 {
    let difference = |i: usize| a[i / 4].0[i % 4] ^ b[i / 4].0[i % 4];
    (1..8).fold(difference(0) & !ignored, |bits, i| bits | difference(i))
}
