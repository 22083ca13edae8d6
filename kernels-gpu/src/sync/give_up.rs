//! Giving up: stopping every rank, and telling the host why.
//!
//! The first block of a rank to give up writes a record to every rank and raises their alarms.
//! Running ranks then give up too, and write theirs. After a short roll call each rank copies the
//! records to its host, which blames the ranks that left none. Blaming whoever was waited for would
//! be wrong, since a live rank falls silent as soon as it waits for a dead one.

use core::array::from_fn;

use super::settings::{self, Settings, on_host};
use super::stop;
use crate::abi::fault::{Cause, Finding, RECORD_PACKS, Record};
use crate::abi::layout::{host_page, private};
use crate::abi::{Address, PACK_BYTES, Pack, SENTINEL, workspace};
use crate::block::Context;
use crate::hardware::{Target, Thread};

/// The longest roll call. The margin is for ranks that take turns on one GPU.
const ROLL_CALL_NS: u64 = 250_000_000;

/// How far one lane of the control warp has got with giving up.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Progress {
    Running,
    /// Another lane raised the alarm for the block.
    Silent,
    /// This lane raised the alarm for the block, and another block reports for the rank.
    Speaking,
    /// This lane reports for the rank, and must call the roll.
    Reporting,
}

/// A reading of this rank's alarm word.
#[derive(Clone, Copy)]
pub(super) struct Alarm(u32);

impl Alarm {
    pub(super) const SILENT: Self = Self(SENTINEL);

    pub(super) fn is_raised(self) -> bool {
        self.0 != SENTINEL
    }
}

/// Reads the alarm if `enabled`, which must be false while the workspace may be unmapped.
pub(super) fn load_alarm<T: Thread>(cx: Context<T>, enabled: bool) -> Alarm {
    let own = workspace::channel_alarm(cx.world_size, cx.channel);
    // A copied call can have more blocks than host memory has channels.
    let has_own = cx.spreads_polled_words() && !cx.is_copied();
    let from = Target::when(enabled, cx.local(if has_own { own } else { workspace::ALARM }));
    // SAFETY: a word of this rank's workspace. Relaxed: the alarm guards no other data.
    Alarm(unsafe { cx.thread.load_word_relaxed_sys(from, SENTINEL) })
}

/// Whether any rank has raised the alarm. `enabled` is as for [`load_alarm`].
pub(crate) fn is_alarmed<T: Thread>(cx: Context<T>, enabled: bool) -> bool {
    load_alarm(cx, enabled).is_raised()
}

/// Whether an earlier kernel of this rank has given up.
pub(crate) fn has_given_up<T: Thread>(cx: Context<T>) -> bool {
    settings::word(cx, private::REPORTERS) != 0
}

/// One thread of a block: stops every rank.
pub(super) fn raise_alarm<T: Thread>(cx: Context<T>, mut finding: Finding) -> Progress {
    let is_mapped = settings::word(cx, private::UNMAPPED) == 0;
    // Read before the election, whose losers may warn the peers, which then raise this alarm too.
    let was_alarmed = load_alarm(cx, is_mapped).is_raised();
    let reporters = Target::at(cx.private(private::REPORTERS));
    // SAFETY: a word of the private memory. Relaxed: the counter only elects one thread.
    let is_first = unsafe { cx.thread.increment_relaxed_gpu(reporters) } == 0;

    if is_first && is_mapped {
        // An abort or another rank's alarm also looks like a timeout or a missed turn at first.
        if matches!(finding.cause, Cause::Timeout | Cause::Overlap) && stop::is_abort(cx) {
            finding.cause = Cause::Abort;
        } else if finding.cause != Cause::Mismatch && was_alarmed {
            finding.cause = Cause::Alarm;
        }
        let record = Record::new(cx.header().with_refusals(Settings::load(cx).refusals), finding);
        for rank in 0..cx.world_size {
            // SAFETY: this rank's record and the alarm, in that rank's workspace.
            // Relaxed: the roll call waits for each word of a record.
            unsafe {
                store_record(cx, cx.remote(rank, workspace::record(cx.rank())), record);
                store_word(cx, cx.remote(rank, workspace::ALARM), 0);
            }
            if cx.spreads_polled_words() {
                raise_channel_alarms(cx, rank);
            }
        }
    }
    if cx.is_registered() && is_mapped {
        withdraw_input(cx);
    }
    if is_first { Progress::Reporting } else { Progress::Speaking }
}

fn raise_channel_alarms<T: Thread>(cx: Context<T>, rank: u32) {
    // `opaque` hides the count, so that the compiler does not unroll this rare loop.
    for channel in 0..cx.thread.opaque(workspace::HOST_CHANNELS.into()) as u32 {
        // SAFETY: an alarm in that rank's workspace. Relaxed: the alarm guards no other data.
        unsafe {
            store_word(cx, cx.remote(rank, workspace::channel_alarm(cx.world_size, channel)), 0)
        };
    }
}

/// Warns the peers that read this rank's input, before NaNs or the next kernel replace it. Every
/// block must warn them itself: the rank's reporter may be delayed, or belong to another stream.
fn withdraw_input<T: Thread>(cx: Context<T>) {
    for peer in (0..cx.world_size).filter(|&peer| peer != cx.rank()) {
        // SAFETY: the alarm in that rank's workspace. Relaxed: the fence below orders it.
        unsafe { store_word(cx, cx.remote(peer, workspace::ALARM), 0) };
    }
    // Completes the alarms before the input changes. Pairs with each reader's `check_alarm`.
    cx.thread.fence_sys();
}

/// The control warp of a block that has given up, at its end: tells the host.
pub(super) fn finish<T: Thread>(cx: Context<T>, progress: Progress) {
    // A copied call is counted by the kernel that shakes hands for it.
    if progress != Progress::Silent && cx.channel == 0 && !cx.is_copied() {
        count_lost_call(cx);
    }
    if progress == Progress::Reporting {
        report(cx);
    }
}

pub(super) fn count_lost_call<T: Thread>(cx: Context<T>) {
    // SAFETY: words of the private memory and the host's page. Relaxed: they guard no other data.
    unsafe {
        let earlier = cx.thread.increment_relaxed_gpu(Target::at(cx.private(private::LOST_CALLS)));
        let first = Target::when(earlier == 0, on_host(cx, host_page::FIRST_LOST_CALL));
        cx.thread.store_word_relaxed_sys(first, cx.call_number());
        store_word(cx, on_host(cx, host_page::LOST_CALLS), earlier);
    }
}

/// The one thread that reports for the rank: copies the ranks' records to the host.
pub(super) fn report<T: Thread>(cx: Context<T>) {
    let page = on_host(cx, 0);
    let copy = |rank, record| {
        // SAFETY: a record of the host's page. Relaxed: the host waits for each of its words.
        unsafe { store_record(cx, page + u64::from(host_page::record(rank)), record) };
    };
    match settings::word(cx, private::UNMAPPED) {
        0 => {
            call_roll(cx);
            (0..cx.world_size).for_each(|rank| copy(rank, load_record(cx, rank)));
        }
        why => {
            let cause = if why == private::SUSPENDED { Cause::Suspended } else { Cause::Abort };
            copy(cx.rank(), Record::new(cx.header(), Finding::of(cause)));
        }
    }
    // Release: pairs with the host's acquiring load of `REPORTED`, and publishes the records.
    cx.thread.fence_sys();
    // SAFETY: a word of the host's page. Relaxed: the fence above is its release.
    unsafe { store_word(cx, page + u64::from(host_page::REPORTED), 0) };
}

/// Waits until every rank has left a record, or one has aborted: an abort blames no missing rank.
fn call_roll<T: Thread>(cx: Context<T>) {
    let end_ns =
        cx.thread.now_ns() + ROLL_CALL_NS.min(settings::double_word(cx, private::TIMEOUTS));
    loop {
        let (mut have_all_answered, mut has_one_aborted) = (true, false);
        for rank in 0..cx.world_size {
            let record = load_record(cx, rank);
            let has_answered = Pack::all_arrived(&record.0);
            have_all_answered &= has_answered;
            has_one_aborted |= has_answered & record.is_abort();
        }
        if have_all_answered || has_one_aborted || cx.thread.now_ns() >= end_ns {
            return;
        }
        cx.thread.spin();
    }
}

/// The record of `rank`, or what has arrived of it.
fn load_record<T: Thread>(cx: Context<T>, rank: u32) -> Record {
    let start = cx.local(workspace::record(rank));
    // SAFETY: a record of this rank's workspace. Relaxed: every word is its own flag.
    Record(from_fn(|i| unsafe { cx.thread.load_relaxed_sys(pack(start, i), Pack::EMPTY) }))
}

/// # Safety
/// A record lies at `to`.
unsafe fn store_record<T: Thread>(cx: Context<T>, to: Address, record: Record) {
    for i in 0..RECORD_PACKS {
        // SAFETY: the caller's promise.
        unsafe { cx.thread.store_relaxed_sys(pack(to, i), record.0[i]) };
    }
}

/// # Safety
/// A word lies at `to`.
unsafe fn store_word<T: Thread>(cx: Context<T>, to: Address, word: u32) {
    // SAFETY: the caller's promise.
    unsafe { cx.thread.store_word_relaxed_sys(Target::at(to), word) };
}

fn pack(record: Address, i: usize) -> Target {
    Target::at(record + i as u64 * u64::from(PACK_BYTES))
}
