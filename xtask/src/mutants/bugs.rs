//! The bugs to plant, as replacements of source text.

use anyhow::{Result, ensure};

/// In one file, pieces of text that occur exactly once, and what each becomes.
pub struct Patch {
    pub name: &'static str,
    pub file: &'static str,
    edits: &'static [(&'static str, &'static str)],
}

impl Patch {
    pub fn apply(&self, source: &str) -> Result<String> {
        self.edits.iter().try_fold(source.to_owned(), |source, (old, new)| {
            let (Self { name, file, .. }, count) = (self, source.matches(old).count());
            ensure!(count == 1, "update the patch `{name}`: {file} has `{old}` {count} times");
            Ok(source.replace(old, new))
        })
    }
}

/// Applied along with every bug, or set-up would catch some before the checks that are on trial.
pub const NO_SELF_TEST: Patch = Patch {
    name: "no-self-test",
    file: "host/src/communicator/self_test.rs",
    edits: &[("let output = self.words", "return Ok(true); let output = self.words")],
};

pub const BUGS: &[Patch] = &[
    Patch {
        name: "keep-another-owners-residual",
        file: "kernels-gpu/src/collective/scatter.rs",
        edits: &[("|own| slots.residual_of_owner(own)", "|own| own")],
    },
    Patch {
        name: "add-a-bands-first-tile",
        file: "kernels-gpu/src/collective/scatter.rs",
        edits: &[("select(tile.owner == tile.cx.rank(),", "select(false,")],
    },
    Patch {
        name: "keep-another-owners-result",
        file: "kernels-gpu/src/collective/scatter.rs",
        edits: &[("slots.result_of_owner(result)", "(slots.result_of_owner(result), result).1")],
    },
    Patch {
        name: "announce-the-last-tile-early",
        file: "kernels-gpu/src/exchange/flagged.rs",
        edits: &[("self.cx.has_tile(self.round + 1)", "self.exists()")],
    },
    Patch {
        name: "announce-early-in-one-half",
        file: "kernels-gpu/src/exchange/flagged.rs",
        edits: &[("{ self.round / 2 % 2 }", "{ 0 }")],
    },
    Patch {
        name: "test-one-word",
        file: "kernels-gpu/src/abi/pack.rs",
        edits: &[("packs[i].has_arrived()", "(packs[i].0[0] != SENTINEL)")],
    },
    Patch {
        name: "no-sentinel-clamp",
        file: "kernels-gpu/src/abi/pack.rs",
        edits: &[("word.min(SENTINEL - 1)", "word")],
    },
    Patch {
        name: "no-clear",
        file: "kernels-gpu/src/exchange/lamport_buffer.rs",
        edits: &[("buffer.thread.store_relaxed_sys(slot, Pack::EMPTY)", "()")],
    },
    Patch {
        name: "clear-only-this-tiles-rows",
        file: "kernels-gpu/src/exchange/lamport_buffer.rs",
        edits: &[("{ epoch.stale_rows }", "{ rows(cx) }")],
    },
    Patch {
        name: "one-buffer-too-few",
        file: "kernels-gpu/src/abi/workspace.rs",
        edits: &[("LAMPORT_BUFFERS: u32 = 3", "LAMPORT_BUFFERS: u32 = 2")],
    },
    Patch {
        name: "load-before-wait",
        file: "kernels-gpu/src/sync/channel.rs",
        edits: &[
            ("cx.thread.wait_for_previous_grid();", ""),
            (
                "self.is_broken = !self.turn",
                "self.cx.thread.wait_for_previous_grid();
                *self = Self::open(self.cx);
                self.is_broken = !self.turn",
            ),
        ],
    },
    Patch {
        name: "leave-own-multicast-slot",
        file: "kernels-gpu/src/exchange/lamport_buffer.rs",
        edits: &[("epoch.was_multicast | (rank != cx.rank())", "rank != cx.rank()")],
    },
    Patch {
        name: "no-fence-between-rounds",
        file: "kernels-gpu/src/sync/control.rs",
        edits: &[("self.channel.cx.thread.fence_sys();", "")],
    },
    Patch {
        name: "no-acquire",
        file: "kernels-gpu/src/sync/handshake.rs",
        edits: &[("load_acquire_sys", "load_relaxed_sys")],
    },
    Patch {
        name: "no-header-check",
        file: "kernels-gpu/src/sync/handshake.rs",
        edits: &[("difference.get() == 0", "difference.get() < FLAG")],
    },
    Patch {
        name: "no-channel-lock",
        file: "kernels-gpu/src/sync/turn.rs",
        edits: &[("is_turn_of(cx.thread.load_shared(shared::TICKET), self.0)", "true")],
    },
    Patch {
        name: "no-last-handshake",
        file: "kernels-gpu/src/collective/pull.rs",
        edits: &[("ring.await_readers();", "")],
    },
    Patch {
        name: "one-set-of-header-slots",
        file: "kernels-gpu/src/sync/handshake.rs",
        edits: &[("epoch.handshakes % 2, epoch.handshakes / 2 % 2", "0, epoch.handshakes % 2")],
    },
    Patch {
        name: "trust-the-announcement",
        file: "kernels-gpu/src/exchange/staging.rs",
        edits: &[(
            "channel.poll(caching(channel), slots, own.map(Pack::sendable))",
            "core::array::from_fn(|i| tile.cx.thread.load_relaxed_sys(slots[i], own[i].sendable()))",
        )],
    },
    Patch {
        name: "forget-the-staging-buffers",
        file: "kernels-gpu/src/abi/epoch.rs",
        edits: &[(" | self.staging_buffer << 2 | self.stale_runs << 3", "")],
    },
    Patch {
        name: "pull-despite-alarm",
        file: "kernels-gpu/src/exchange/ring.rs",
        edits: &[("channel.check_alarm();", "")],
    },
    Patch {
        name: "no-index-check",
        file: "kernels-gpu/src/fusion/experts.rs",
        edits: &[("if bad_lanes != 0", "if false")],
    },
    Patch {
        name: "no-wait-for-maxima",
        file: "kernels-gpu/src/sync/row_max.rs",
        edits: &[("wait_mbarrier(mbarrier, number / sets % 2)", "wait_mbarrier(mbarrier, 1)")],
    },
    Patch {
        name: "no-fence-before-the-flag",
        file: "kernels-gpu/src/exchange/flagged.rs",
        edits: &[("self.warp.publish();", "")],
    },
    Patch {
        name: "no-barrier-before-the-flag",
        file: "kernels-gpu/src/exchange/flagged.rs",
        edits: &[("self.warp.quick_barrier();", "")],
    },
    Patch {
        name: "one-flagged-buffer",
        file: "kernels-gpu/src/exchange/flagged.rs",
        edits: &[("(channel.epoch.handshakes % 2) ^ self as u32", "0")],
    },
    Patch {
        name: "keep-a-false-tag",
        file: "kernels-gpu/src/exchange/wire/lossless.rs",
        edits: &[("matches!(words[2] & 0xFF, CODED | DISPLACED)", "false")],
    },
    Patch {
        name: "flagged-buffers-early-in-the-ring",
        file: "kernels-gpu/src/abi/workspace.rs",
        edits: &[("(RING_DEPTH / 2 + buffer)", "buffer")],
    },
    Patch {
        name: "compare-no-root-or-operation",
        file: "kernels-gpu/src/block/context.rs",
        edits: &[("if self.kernel.has_spans", "if false")],
    },
    Patch {
        name: "one-tag-for-all-rounds",
        file: "kernels-gpu/src/sync/inbox.rs",
        edits: &[("(1 + number / period % 2)", "1")],
    },
    Patch {
        name: "one-row-for-both-halves",
        file: "kernels-gpu/src/exchange/lamport.rs",
        edits: &[(" + tile.half;", ";")],
    },
];

/// Too rare to show among mixed calls. The race for a registered input must catch them.
pub const RARE_BUGS: &[Patch] = &[
    Patch {
        name: "only-the-reporter-warns",
        file: "kernels-gpu/src/sync/give_up.rs",
        edits: &[("cx.is_registered() && is_mapped", "cx.is_registered() && is_first")],
    },
    Patch {
        name: "no-warning-in-two-stages",
        file: "kernels-gpu/src/sync/give_up.rs",
        edits: &[("cx.is_registered() &&", "cx.is_registered() && !cx.needs().has_second_hop &&")],
    },
];

/// It takes three posted calls to show. The calls with changing tiles must catch it.
pub const STAGING_BUGS: &[Patch] = &[Patch {
    name: "clear-only-this-tiles-runs",
    file: "kernels-gpu/src/exchange/staging.rs",
    edits: &[("run < epoch.stale_runs", "run < cx.tile_runs()")],
}];

/// It takes two calls with one number to show. The replays must catch it.
pub const REPLAY_BUGS: &[Patch] = &[Patch {
    name: "leave-the-inbox-full",
    file: "kernels-gpu/src/sync/inbox.rs",
    edits: &[("!cx.has_tile((number + period) / per_round)", "false")],
}];

/// The rows that cross between two streams must catch them.
pub const CROSSING_BUGS: &[Patch] = &[
    Patch {
        name: "one-tag-for-all-calls",
        file: "kernels-gpu/src/sync/inbox.rs",
        edits: &[("cx.call_number() << 2 | ", "")],
    },
    Patch {
        name: "leave-before-the-last-epilogue",
        file: "kernels-gpu/src/sync/mod.rs",
        edits: &[("if inbox::is_used(self.cx())", "if false")],
    },
];

/// The bands that exchange maxima must catch it.
pub const BAND_BUGS: &[Patch] = &[Patch {
    name: "one-set-of-maxima",
    file: "kernels-gpu/src/sync/row_max.rs",
    edits: &[("if cx.needs().has_bands { 2 } else { 1 }", "1")],
}];

/// It takes two gathers of the sentinel in one buffer to show.
pub const GATHER_BUGS: &[Patch] = &[Patch {
    name: "leave-the-low-bits",
    file: "kernels-gpu/src/exchange/lamport_buffer.rs",
    edits: &[("in self.filled_slots(sources, true)", "in [Target::when(false, 0)]")],
}];

/// Only calls of many rounds show these.
pub const LONG_CALL_BUGS: &[Patch] = &[
    Patch {
        name: "leave-a-broadcast-unread",
        file: "kernels-gpu/src/collective/gather.rs",
        edits: &[("ring.await_readers();", "")],
    },
    Patch {
        name: "add-one-row-of-a-band",
        file: "kernels-gpu/src/block/tile.rs",
        edits: &[("for n in 0..self.cx.band_depth()", "for n in 0..1")],
    },
    Patch {
        name: "clear-only-a-bands-first-owner",
        file: "kernels-gpu/src/block/context.rs",
        edits: &[(".1) < self.band_rows()", ".1) == 0")],
    },
];

/// Only a rank without columns shows it.
pub const EMPTY_RANK_BUGS: &[Patch] = &[Patch {
    name: "wait-for-no-summary",
    file: "kernels-gpu/src/block/tile.rs",
    edits: &[("(self.cx.warp == 0) | (self.packs_of_warp() != 0)", "self.packs_of_warp() != 0")],
}];

/// The calls that all release late must catch it.
pub const RELEASE_BUGS: &[Patch] = &[Patch {
    name: "release-after-clearing",
    file: "kernels-gpu/src/collective/roles.rs",
    edits: &[("// One thread's release counts", "cx.thread.release_next_grid(); //")],
}];

/// Bugs that only two communicators on the same GPUs can show.
pub const ADMISSION_BUGS: &[Patch] = &[
    Patch {
        name: "admit-without-the-lock",
        file: "kernels-gpu/src/sync/admission.rs",
        edits: &[("lock.take(lost_attempts)?", "lost_attempts == 0")],
    },
    Patch {
        name: "never-back-off",
        file: "kernels-gpu/src/sync/lock.rs",
        edits: &[(" || holder > claim", "")],
    },
];

/// Bugs in the protocol of the copy engines.
pub const COPY_BUGS: &[Patch] = &[
    Patch {
        name: "fill-an-unread-slot",
        file: "host/src/copies/pieces.rs",
        edits: &[("[Await(gate, 1), Store(gate, 0)]", "[Store(gate, 0)]")],
    },
    Patch {
        name: "take-any-higher-tag",
        file: "host/src/copies/pieces.rs",
        edits: &[("Await(second, complement)", "Await(second, complement & 0)")],
    },
    Patch {
        name: "send-unseen-after-cancelling",
        file: "host/src/copies/pieces.rs",
        edits: &[("state::HAS_SENT), 1)", "state::HAS_SENT), 0)")],
    },
];

/// Bugs in the links of messages.
pub const MESSAGE_BUGS: &[Patch] = &[
    Patch {
        name: "send-without-a-credit",
        file: "kernels-gpu/src/exchange/link.rs",
        edits: &[("self.await_credit();", "")],
    },
    Patch {
        name: "send-a-head-without-a-fence",
        file: "kernels-gpu/src/exchange/link.rs",
        edits: &[("thread.fence_sys();", "")],
    },
    Patch {
        name: "take-a-head-by-its-tag-alone",
        file: "kernels-gpu/src/exchange/link.rs",
        edits: &[("bits | head.0[i] ^ flag", "bits | head.0[i] & 0")],
    },
];

/// Bugs in launches that calls share.
pub const GROUP_BUGS: &[Patch] = &[
    Patch {
        name: "compare-no-membership",
        file: "host/src/communicator/group.rs",
        edits: &[("Membership::of(index, calls.len(), first_channel)", "Membership::new()")],
    },
    Patch {
        name: "overwrite-an-earlier-members-input",
        file: "host/src/call/dependence.rs",
        edits: &[("self.writes || other.writes", "other.writes")],
    },
    Patch {
        name: "shake-hands-after-giving-up",
        file: "kernels-gpu/src/sync/control.rs",
        edits: &[("close_channels(cx);", "let _ = close_channels::<T>;")],
    },
    Patch {
        name: "start-earlier-members-again",
        file: "kernels-gpu/src/collective/grouped.rs",
        edits: &[("channel >= member.first_channel", "true")],
    },
];

/// The exhaustive check misses these, most because it has no faults, overlapping launches, stages,
/// long runs, second block or tiles of several sizes. It would take minutes to say so, or with a torn
/// head in every lane never end.
pub const BEYOND_THE_EXHAUSTIVE_CHECK: [&str; 41] = [
    "add-a-bands-first-tile",
    "add-one-row-of-a-band",
    "admit-without-the-lock",
    "announce-the-last-tile-early",
    "clear-only-a-bands-first-owner",
    "clear-only-this-tiles-rows",
    "clear-only-this-tiles-runs",
    "compare-no-membership",
    "compare-no-root-or-operation",
    "fill-an-unread-slot",
    "flagged-buffers-early-in-the-ring",
    "keep-a-false-tag",
    "keep-another-owners-residual",
    "keep-another-owners-result",
    "leave-a-broadcast-unread",
    "leave-before-the-last-epilogue",
    "leave-the-inbox-full",
    "leave-the-low-bits",
    "load-before-wait",
    "never-back-off",
    "no-channel-lock",
    "no-header-check",
    "no-index-check",
    "no-wait-for-maxima",
    "no-warning-in-two-stages",
    "one-row-for-both-halves",
    "one-set-of-header-slots",
    "one-set-of-maxima",
    "one-tag-for-all-calls",
    "one-tag-for-all-rounds",
    "only-the-reporter-warns",
    "overwrite-an-earlier-members-input",
    "pull-despite-alarm",
    "release-after-clearing",
    "send-a-head-without-a-fence",
    "send-unseen-after-cancelling",
    "shake-hands-after-giving-up",
    "start-earlier-members-again",
    "take-a-head-by-its-tag-alone",
    "take-any-higher-tag",
    "wait-for-no-summary",
];

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mutants::bugs_and_tests;

    #[test]
    fn every_patch_still_applies() {
        for patch in bugs_and_tests().map(|(bug, _)| bug).chain([&NO_SELF_TEST]) {
            let path = format!("{}/../{}", env!("CARGO_MANIFEST_DIR"), patch.file);
            patch.apply(&std::fs::read_to_string(path).unwrap()).unwrap();
        }
    }

    #[test]
    fn text_that_is_missing_or_ambiguous_is_an_error() {
        let patch = Patch { name: "example", file: "file", edits: &[("a", "b")] };
        assert_eq!(patch.apply("cat").unwrap(), "cbt");
        assert!(patch.apply("dog").is_err() && patch.apply("llama").is_err());
    }
}
