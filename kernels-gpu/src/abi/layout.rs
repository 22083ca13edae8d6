//! The layouts of the memories that no peer touches.

/// The offsets within a rank's private device memory, which stays mapped during a suspension. It
/// starts as zeros, except for the settings that the host writes.
pub mod private {
    use super::shared;
    use crate::abi::kernel::MAX_CHANNELS;
    use crate::abi::workspace::LINE_BYTES;

    /// Not zero while another rank shares the context. Loaded as a pair with [`REFUSALS`].
    pub const IS_CROWDED: u32 = 0;
    /// How many calls the rank has refused. Ranks that ignore call numbers compare this instead.
    pub const REFUSALS: u32 = 4;
    /// Two u64 of nanoseconds: the longest wait for a peer in later calls, and in the first.
    pub const TIMEOUTS: u32 = 16;
    /// The address of this rank's [page of host memory](super::host_page).
    pub const HOST_PAGE: u32 = 32;
    /// The address of the context's [lock](crate::abi::admission).
    pub const LOCK: u32 = 40;
    /// The communicator's [id](crate::abi::admission::owner_id) in the context's lock.
    pub const OWNER_ID: u32 = 48;
    /// Zero while the workspaces are mapped, and else [`SUSPENDED`] or [`DROPPED`].
    pub const UNMAPPED: u32 = 52;
    /// The communicator is suspended.
    pub const SUSPENDED: u32 = 1;
    /// The communicator has been dropped.
    pub const DROPPED: u32 = 2;

    /// A counter. The first block to increment it reports the rank's fault.
    pub const REPORTERS: u32 = LINE_BYTES;
    /// The number of calls whose first block has given up.
    pub const LOST_CALLS: u32 = LINE_BYTES + 4;
    /// The millisecond in which a warp last read the host's [`STOP`](super::host_page::STOP) word, or
    /// the sentinel once one has found it set.
    pub const STOP_RELAY: u32 = LINE_BYTES + 8;
    /// The size of the private memory, without the inboxes.
    pub const BYTES: u32 = tickets(MAX_CHANNELS);

    /// A channel's counter of tickets.
    pub const fn tickets(channel: u32) -> u32 {
        (2 + channel) * LINE_BYTES
    }

    /// How many blocks of eager calls have exited on a channel, modulo 2^31. The host compares the
    /// sum with its launches, and so can wait for its own calls without knowing their streams.
    pub const fn exits(channel: u32) -> u32 {
        tickets(channel) + 4
    }

    /// A channel's two [turn words](crate::abi::epoch).
    pub const fn turn(channel: u32) -> u32 {
        tickets(channel) + 8
    }

    /// The start of a channel's inbox, which only GPUs without clusters have. The inbox has an
    /// 8-byte slot for each run sum and run maximum in a block's shared memory.
    pub const fn inbox(channel: u32) -> u32 {
        BYTES + channel * 2 * (shared::RUN_WORDS.end - shared::RUN_WORDS.start)
    }

    pub(crate) const fn inbox_slot(channel: u32, shared_offset: u32) -> u32 {
        inbox(channel) + 2 * (shared_offset - shared::RUN_WORDS.start)
    }
}

/// The offsets within a block's shared memory.
pub mod shared {
    use core::ops::Range;

    use crate::abi::kernel::MAX_ROW_PACKS;
    use crate::abi::needs::MAX_DATA_THREADS;
    use crate::abi::stages::Stages;
    use crate::abi::{Constants, WARP_SIZE};

    /// The block's ticket for its channel.
    pub const TICKET: u32 = 0;
    /// Not zero once a thread has given up.
    pub const GAVE_UP: u32 = 4;
    const MAXIMA_MBARRIERS: u32 = 8;
    const MBARRIERS: u32 = maxima_mbarrier(2);
    /// Not zero once a thread has found that it is not the block's turn.
    pub const MISSED_TURN: u32 = mbarrier(SUM_ARRAYS);
    /// A copy of [`REFUSALS`](super::private::REFUSALS), which saves the control warp a register.
    pub const REFUSALS: u32 = MISSED_TURN + 4;
    const SINKS: u32 = (REFUSALS + 4).next_multiple_of(16);
    const RUN_MAXIMA: u32 = sink(MAX_DATA_THREADS);
    const RUN_SUMS: u32 = run_max(2, 0, 0);
    /// Every norm uses two arrays of run sums. The pre-norm and LayerNorm use three more.
    const SUM_ARRAYS: u32 = 5;
    const ARRAY_BYTES: u32 = MAX_ROW_PACKS / WARP_SIZE * 4;
    /// The offsets of the run maxima and run sums, which the other blocks of a row write.
    pub(super) const RUN_WORDS: Range<u32> = RUN_MAXIMA..run_sum(SUM_ARRAYS, 0);

    /// The size of the shared memory that a kernel with these constants needs.
    pub fn bytes(constants: Constants) -> u32 {
        let has_more = constants.stages.intersects(Stages::PRE_NORM | Stages::LAYER_NORM);
        run_sum(if has_more { SUM_ARRAYS } else { 2 }, 0)
    }

    /// A data thread's dummy word. Storing to it waits for the thread's loads, and nobody reads it.
    pub const fn sink(thread: u32) -> u32 {
        SINKS + thread * 4
    }

    /// The mbarrier that counts an array's run sums.
    pub const fn mbarrier(array: u32) -> u32 {
        MBARRIERS + array * 8
    }

    /// The mbarrier that counts a set of the runs' maxima.
    pub const fn maxima_mbarrier(set: u32) -> u32 {
        MAXIMA_MBARRIERS + set * 8
    }

    /// A sum over one run of a row.
    pub const fn run_sum(array: u32, run: u32) -> u32 {
        RUN_SUMS + array * ARRAY_BYTES + run * 4
    }

    /// The largest magnitude of the group at a run's head (`end` 0) or tail (1), in set 0 or 1.
    pub const fn run_max(set: u32, end: u32, run: u32) -> u32 {
        RUN_MAXIMA + (2 * set + end) * ARRAY_BYTES + run * 4
    }
}

/// The ids of a block's barriers.
pub mod barrier {
    /// Joins every warp, to share the ticket, and again if the block counts its exit.
    pub const BLOCK: u32 = 0;
    /// Joins the data warps and the control warp, to share whether any has given up.
    pub const VERDICT: u32 = 1;
    /// Joins only the data warps, within a prologue or an epilogue.
    pub const ROW: u32 = 2;
}

/// The offsets within the page of host memory that a rank's host and its running kernels share.
/// Every word starts as the sentinel.
pub mod host_page {
    use crate::abi::fault::RECORD_BYTES;
    use crate::abi::kernel::MAX_WORLD;
    use crate::abi::workspace::LINE_BYTES;

    /// The host overwrites this word with [`ABORT`] or [`EXPIRE`] to end every wait.
    pub const STOP: u32 = 0;
    /// The rank is aborted.
    pub const ABORT: u32 = 0;
    /// The deadline passes now, because a peer that a call waits for has left.
    pub const EXPIRE: u32 = 1;
    /// A kernel overwrites this word once it has copied the records here.
    pub const REPORTED: u32 = LINE_BYTES;
    /// The number of calls whose first block has given up, minus one.
    pub const LOST_CALLS: u32 = LINE_BYTES + 4;
    /// The number of the first call that was lost.
    pub const FIRST_LOST_CALL: u32 = LINE_BYTES + 8;
    /// The size of the page.
    pub const BYTES: u32 = record(MAX_WORLD);

    /// How long a call has waited for `peer`, in units of 2^20 ns. Only long waits write it.
    pub const fn waiting_for(peer: u32) -> u32 {
        2 * LINE_BYTES + 4 * peer
    }

    /// The copy of the record of `rank`.
    pub const fn record(rank: u32) -> u32 {
        waiting_for(MAX_WORLD).next_multiple_of(LINE_BYTES) + rank * RECORD_BYTES
    }
}
