//! `allfuse check`.

use crate::support::Folder;

pub fn passes(device: &str, ranks: usize) {
    let [said, _] =
        Folder::new().succeeds(&format!("check --ranks {ranks} --iterations 20 --device {device}"));
    for words in [&format!("device: {device}"), &format!("ranks: {ranks},"), "all 20 calls"] {
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn right_results_pass() {
    [1, 3, 8].into_iter().for_each(|ranks| passes("cpu", ranks));
}

#[test]
fn bad_numbers_are_refused() {
    for (flags, words) in [
        ("", &["--ranks"][..]),
        ("--ranks 0", &["--ranks", "1..=72"]),
        ("--ranks 73", &["--ranks", "1..=72"]),
        ("--ranks two", &["--ranks"]),
        ("--ranks 2 --iterations 0", &["--iterations"]),
        ("--ranks 2 --timeout 0", &["--timeout", "zero"]),
        ("--ranks 2 --timeout=-1", &["--timeout", "negative"]),
        ("--ranks 2 --timeout nan", &["--timeout"]),
        ("--ranks 2 --timeout 1e99", &["--timeout"]),
    ] {
        Folder::new().refuses(&format!("check --device cpu {flags}"), words);
    }
}

#[test]
fn the_longest_timeout_is_no_error() {
    Folder::new().succeeds("check --device cpu --ranks 2 --iterations 2 --timeout 1e19");
}
