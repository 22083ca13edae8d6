//! Giving up: stopping every rank, and telling the host why.
//!
//! The first block of a rank to give up writes a record to every rank and raises their alarms.
//! Those that are running then give up too, and write theirs. After a short roll call each rank
//! copies the records to its host. The ranks without one are the missing ones: who was waiting for
//! whom would not tell, since a live rank falls silent as soon as it waits for a dead one.

use core::array::from_fn;

use crate::context::Context;
use crate::hardware::{Address, Target, Thread};
use crate::layout::{Layout, host_page};
use crate::pack::{PACK_BYTES, Pack, SENTINEL};

/// The longest roll call. It allows for ranks that take turns on one GPU.
const ROLL_CALL_NS: u64 = 250_000_000;

/// Why a rank gave up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Cause {
    /// A peer's header differed.
    Mismatch,
    /// An index named no row of the experts.
    ExpertIndex,
    /// Another kernel of this rank held the channel.
    Overlap,
    /// The host aborted.
    Abort,
    /// A deadline passed.
    Timeout,
    /// Another rank gave up first.
    Alarm,
}

/// What a block found wrong.
#[derive(Clone, Copy, Debug)]
pub struct Finding {
    /// Why it gave up.
    pub cause: Cause,
    /// The rank whose header differed or never came, or [`Self::NOBODY`].
    pub peer: u32,
    /// The header that differed. For a bad index: its token, slot and value, and the number of rows.
    pub header: Pack,
}

impl Finding {
    /// In place of a rank.
    pub const NOBODY: u32 = SENTINEL - 1;

    pub(super) const fn of(cause: Cause) -> Self {
        Self { cause, peer: Self::NOBODY, header: Pack::ZERO }
    }
}

/// A finding and the header of the call it was made in, as three Lamport slots.
#[derive(Clone, Copy, Debug)]
pub struct Record(pub [Pack; 3]);

impl Record {
    fn new(call: Pack, finding: Finding) -> Self {
        Self([call, Pack([finding.cause as u32, finding.peer, 0, 0]), finding.header.sendable()])
    }

    /// The call's header and the finding, if the whole record has arrived.
    pub fn decode(self) -> Option<(Pack, Finding)> {
        use Cause::*;
        let [call, Pack([cause, peer, ..]), header] = self.0;
        let cause = *[Mismatch, ExpertIndex, Overlap, Abort, Timeout, Alarm].get(cause as usize)?;
        self.has_arrived().then_some((call, Finding { cause, peer, header }))
    }

    fn has_arrived(self) -> bool {
        Pack::all_arrived(&self.0)
    }

    /// # Safety
    /// A record lies at `from`.
    unsafe fn load(thread: impl Thread, from: Address) -> Self {
        // SAFETY: the caller's promise.
        Self(from_fn(|i| unsafe { thread.load_relaxed_sys(pack_of(from, i), Pack::EMPTY) }))
    }

    /// # Safety
    /// A record lies at `to`.
    unsafe fn store(self, thread: impl Thread, to: Address) {
        for i in 0..self.0.len() {
            // SAFETY: the caller's promise.
            unsafe { thread.store_relaxed_sys(pack_of(to, i), self.0[i]) };
        }
    }
}

fn pack_of(record: Address, i: usize) -> Target {
    Target::at(record + i as u64 * u64::from(PACK_BYTES))
}

pub(super) fn alarm_is_raised<T: Thread>(cx: Context<T>) -> bool {
    // SAFETY: a word of this rank's workspace. Relaxed: it guards no other data.
    unsafe { cx.thread.load_word_relaxed_sys(cx.local(Layout::ALARM)) != SENTINEL }
}

pub(super) fn host_aborted<T: Thread>(cx: Context<T>) -> bool {
    // SAFETY: a word of the host's page. Relaxed: it guards no other data.
    unsafe { cx.thread.load_word_relaxed_sys(cx.on_host(host_page::ABORT)) != SENTINEL }
}

/// Stops every rank. Returns whether this thread is the first of its rank, which must `report`.
pub(super) fn raise<T: Thread>(cx: Context<T>, mut finding: Finding) -> bool {
    // Before the election: the losers warn the peers, whose alarms come back.
    let was_alarmed = alarm_is_raised(cx);
    // SAFETY: a word of this rank's workspace. Relaxed: it only elects one thread.
    if unsafe { cx.thread.fetch_add_relaxed_sys(cx.local(Layout::REPORTER), 1) } != SENTINEL {
        return false;
    }
    // A wait does not say why it ended, nor a missed turn whether an earlier call gave up.
    if finding.cause == Cause::Timeout && host_aborted(cx) {
        finding.cause = Cause::Abort;
    } else if finding.cause != Cause::Mismatch && was_alarmed {
        finding.cause = Cause::Alarm;
    }
    let record = Record::new(cx.args.header, finding);
    for rank in 0..cx.args.group.world_size {
        // SAFETY: this rank's record and the alarm, in that rank's workspace.
        // Relaxed: the roll call waits for each word of a record.
        unsafe {
            record.store(cx.thread, cx.remote(rank, Layout::record(cx.rank())));
            cx.thread.store_word_relaxed_sys(cx.remote(rank, Layout::ALARM), 0);
        }
    }
    true
}

/// Warns the peers that read this rank's input, before NaNs or the next kernel replace it. Every
/// block does so for itself: the rank's first may be held up, or belong to another stream.
pub(super) fn withdraw_input<T: Thread>(cx: Context<T>) {
    for peer in (0..cx.args.group.world_size).filter(|&peer| peer != cx.rank()) {
        // SAFETY: the alarm in that rank's workspace.
        unsafe { cx.thread.store_word_relaxed_sys(cx.remote(peer, Layout::ALARM), 0) };
    }
    // Completes the alarms before the input changes, for each reader's `Link::confirm_pull`.
    cx.thread.fence_sys();
}

/// Calls the roll and hands the records to the host.
pub(super) fn report<T: Thread>(cx: Context<T>) {
    let thread = cx.thread;
    let start_ns = thread.now_ns();
    let roll_call_ns = ROLL_CALL_NS.min(cx.args.group.timeout_ns);
    for rank in 0..cx.args.group.world_size {
        let record = loop {
            // SAFETY: a record of this rank's workspace.
            let record = unsafe { Record::load(thread, cx.local(Layout::record(rank))) };
            if record.has_arrived() || thread.now_ns().wrapping_sub(start_ns) >= roll_call_ns {
                break record;
            }
            thread.spin();
        };
        // SAFETY: a record of the host's page.
        unsafe { record.store(thread, cx.on_host(host_page::record(rank))) };
    }
    // Releases the records to the host's acquiring load of the word below.
    thread.fence_sys();
    // SAFETY: a word of the host's page.
    unsafe { thread.store_word_relaxed_sys(cx.on_host(host_page::REPORTED), 0) };
}
