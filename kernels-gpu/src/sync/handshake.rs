//! The exchange of headers, a peer to each lane of the control warp.
//!
//! Equal headers show that the peers' packs belong to this call. Handshakes alternate between two
//! sets of slots, and the top bit of every word is a flag that flips with each use of a set. So a
//! slot is never cleared: a peer overwrites it two handshakes later, which it can only begin after
//! this rank has read the slot and answered in the one between.

use core::cell::Cell;

use super::deadline::wait_and_report;
use super::{Channel, give_up};
use crate::abi::fault::{Cause, Finding, Header};
use crate::abi::layout::host_page;
use crate::abi::{Context, workspace};
use crate::hardware::{Address, PACK_BYTES, Pack, SENTINEL, Target, Thread, WARP_SIZE, rarely};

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
    /// Counts the channel's next one. A fresh slot has the flag set, so it starts clear.
    pub(super) fn next(channel: &mut Channel<T>) -> Self {
        let (cx, earlier, is_broken) = (channel.cx, channel.epoch.handshakes, channel.is_broken);
        channel.epoch.count_handshake();
        Self { cx, set: earlier % 2, flag: earlier / 2 % 2 * FLAG, is_broken }
    }

    /// Works out this lane's addresses and header while the turn word, which says the set, is on its way.
    pub(super) fn precompute(cx: Context<T>) {
        cx.thread.compute_now(first_slot(cx, cx.lane, cx.rank()));
        cx.thread.compute_now(first_slot(cx, cx.rank(), cx.lane));
        let Header([_, Pack([low, high, ..])]) = cx.header();
        [low, high].into_iter().for_each(|word| cx.thread.compute_now(word.into()));
    }

    /// The whole warp. Tells `note` what is wrong with each header that this lane waited for.
    pub(super) fn run(mut self, mut note: impl FnMut(Option<Finding>)) {
        let cx = self.cx;
        // The shuffle changes nothing, but keeps many peers' addresses from being held between rounds.
        let is_tight = cx.has_bands() && cx.world_size > WARP_SIZE;
        let afresh = |peer| if is_tight { cx.thread.shuffle(peer, cx.lane) } else { peer };
        cx.for_ranks_of_lane(|peer| self.send(afresh(peer)));
        cx.for_ranks_of_lane(|peer| {
            let finding = self.receive(peer);
            note(finding);
            // Or each further 32 peers would be given the whole timeout again.
            self.is_broken |= cx.world_size > WARP_SIZE && cx.thread.spread(finding.is_some());
        });
    }

    fn send(self, peer: u32) {
        let (slots, Header(packs)) =
            (self.slots(peer, self.cx.rank()), self.flip(self.cx.header()));
        for i in 0..packs.len() {
            // SAFETY: this rank's header slot on the peer.
            // Relaxed: the fence in `publish`, or the previous kernel's end, is its release.
            unsafe { self.cx.thread.store_relaxed_sys(slots[i], packs[i]) };
        }
    }

    fn receive(self, peer: u32) -> Option<Finding> {
        let (cx, [call_slot, label_slot]) = (self.cx, self.slots(self.cx.rank(), peer));
        let expected = self.flip(cx.header());
        let (mut found, difference) = (expected, Cell::new(0));
        let has_arrived = || {
            let Header([call, label]) = found;
            // SAFETY: a header slot of this rank. The acquire is last, as later loads wait for it.
            found = unsafe {
                let label = cx.thread.load_relaxed_sys(label_slot, label);
                let call = match cx.is_one_round() {
                    // Relaxed: all that the peer has to publish, its previous kernel's end completed.
                    true => cx.thread.load_relaxed_sys(call_slot, call),
                    // Acquire: pairs with the fence in `publish`, which comes only between rounds.
                    false => cx.thread.load_acquire_sys(call_slot, call),
                };
                Header([call, label])
            };
            difference.set(differing_bits(found, expected));
            difference.get() & FLAG == 0
        };
        let mut was_reported = false;
        wait_and_report(cx, has_arrived, |waited_ns| {
            let is_late = difference.get() & FLAG != 0;
            self.report_wait(peer, if is_late { (waited_ns >> 20) as u32 } else { SENTINEL });
            was_reported = true;
        });
        if was_reported {
            rarely();
            self.report_wait(peer, SENTINEL);
        }
        if difference.get() == 0 {
            return None;
        }
        rarely();
        match difference.get() {
            1..FLAG => {
                Some(Finding { cause: Cause::Mismatch, peer, header: self.flip(found).trimmed() })
            }
            _ => Some(Finding { peer, ..Finding::of(Cause::Timeout) }),
        }
    }

    /// Lets the host warn of a late rank. One block speaks for the call.
    fn report_wait(self, peer: u32, word: u32) {
        let cx = self.cx;
        let address = give_up::on_host(cx, host_page::waiting_for(peer));
        let to = Target::when((cx.channel == 0) & (peer < cx.world_size), address);
        // SAFETY: that peer's word of the host's page. Relaxed: it guards no other data.
        unsafe { cx.thread.store_word_relaxed_sys(to, word) };
    }

    /// Adds this handshake's flag to a header, or takes it off.
    fn flip(self, Header(packs): Header) -> Header {
        Header(packs.map(|Pack(words)| Pack(words.map(|word| word ^ self.flag))))
    }

    /// The packs on `receiver` for the header from `sender`, if they are two ranks.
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

/// The same slot of set 0.
fn first_slot<T: Thread>(cx: Context<T>, receiver: u32, sender: u32) -> Address {
    cx.thread.opaque(cx.remote(receiver, workspace::header(cx.world_size, cx.channel, sender)))
}

/// The bits in which any two corresponding words differ.
fn differing_bits(Header(a): Header, Header(b): Header) -> u32 {
    (0..8).fold(0, |bits, i| bits | (a[i / 4].0[i % 4] ^ b[i / 4].0[i % 4]))
}
