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
    edits: &[(
        "let mut words = self.words.lock();",
        "return Ok(()); let mut words = self.words.lock();",
    )],
};

pub const BUGS: &[Patch] = &[
    Patch {
        name: "test-one-word",
        file: "kernels-gpu/src/pack.rs",
        edits: &[("packs[i].has_arrived()", "(packs[i].0[0] != SENTINEL)")],
    },
    Patch {
        name: "no-sentinel-clamp",
        file: "kernels-gpu/src/pack.rs",
        edits: &[("word.min(SENTINEL - 1)", "word")],
    },
    Patch {
        name: "no-clear",
        file: "kernels-gpu/src/protocol/link.rs",
        edits: &[("self.cx.thread.store_relaxed_sys(slot, Pack::EMPTY)", "()")],
    },
    Patch {
        name: "one-buffer",
        file: "kernels-gpu/src/layout.rs",
        edits: &[("buffer as u64 * self.buffer_bytes as u64", "0")],
    },
    Patch {
        name: "load-before-wait",
        file: "kernels-gpu/src/kernel.rs",
        edits: &[
            ("cx.thread.wait_for_previous_grid();\n        let ask", "let ask"),
            ("link.open(turn);", "cx.thread.wait_for_previous_grid(); link.open(Turn::ask(cx));"),
        ],
    },
    Patch {
        name: "clear-unpolled-multicast",
        file: "kernels-gpu/src/protocol/one_shot.rs",
        edits: &[(
            "link.poll_sums::<E, K>(slot_of,",
            "link.poll_sums::<E, K>(|source, k| {
                slot_of(source, k).only_if(source != tile.cx.rank())
            },",
        )],
    },
    Patch {
        name: "no-fence-between-rounds",
        file: "kernels-gpu/src/protocol/control.rs",
        edits: &[("self.cx.thread.fence_sys();", "")],
    },
    Patch {
        name: "no-acquire",
        file: "kernels-gpu/src/protocol/control.rs",
        edits: &[("load_acquire_sys", "load_relaxed_sys")],
    },
    Patch {
        name: "no-header-check",
        file: "kernels-gpu/src/protocol/control.rs",
        edits: &[("agrees = header == cx.args.header", "agrees = header.has_arrived()")],
    },
    Patch {
        name: "no-channel-lock",
        file: "kernels-gpu/src/protocol/turn.rs",
        edits: &[("turn | STATE == ticket", "true")],
    },
    Patch {
        name: "no-last-handshake",
        file: "kernels-gpu/src/protocol/pull.rs",
        edits: &[("PEERS_READ_TO_THE_END: bool = true", "PEERS_READ_TO_THE_END: bool = false")],
    },
    Patch {
        name: "no-spare-header-slots",
        file: "kernels-gpu/src/protocol/control.rs",
        edits: &[("self.headers = Layout::SPARE;", "return self.shake_hands();")],
    },
    Patch {
        name: "trust-the-announcement",
        file: "kernels-gpu/src/protocol/board.rs",
        edits: &[
            (
                "self.wait_for(targets, own)",
                "from_fn(|i| unsafe { self.cx.thread.load_relaxed_sys(targets[i], own[i]) })",
            ),
            ("let targets =", "let targets: [_; N] ="),
        ],
    },
    Patch {
        name: "forget-the-boards",
        file: "kernels-gpu/src/protocol/turn.rs",
        edits: &[(" | self.boards.0 << 1", "")],
    },
    Patch {
        name: "pull-despite-alarm",
        file: "kernels-gpu/src/protocol/link.rs",
        edits: &[("fault::alarm_is_raised(self.cx)", "false")],
    },
    Patch {
        name: "no-index-check",
        file: "kernels-gpu/src/input/experts.rs",
        edits: &[("if bad_lanes != 0", "if false")],
    },
    Patch {
        name: "no-wait-for-maxima",
        file: "kernels-gpu/src/output/maxima.rs",
        edits: &[("MAXIMA_MBARRIER, tile.round % 2)", "MAXIMA_MBARRIER, 1)")],
    },
];

/// Too rare to show among mixed calls. The race for a registered input must catch them.
pub const RARE_BUGS: &[Patch] = &[
    Patch {
        name: "only-the-reporter-warns",
        file: "kernels-gpu/src/protocol/control.rs",
        edits: &[("speaks && peers_read_input", "reports && peers_read_input")],
    },
    Patch {
        name: "no-warning-in-two-stages",
        file: "kernels-gpu/src/kernel.rs",
        edits: &[("meetings, is_read_in_place", "meetings, S::PEERS_READ_TO_THE_END")],
    },
];

/// It takes three posted calls to show. The calls with changing tiles must catch it.
pub const BOARD_BUGS: &[Patch] = &[Patch {
    name: "wipe-only-this-tile",
    file: "kernels-gpu/src/protocol/board.rs",
    edits: &[("first < self.boards.stale_packs()", "first < capacity")],
}];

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
