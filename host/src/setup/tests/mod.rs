//! Set-up on the CPU platform, with faults planted in it.

mod fallback;
mod machine;
mod processes;
mod rank;
mod threads;

use std::fmt::Debug;

/// The value that all ranks have. Panics if they differ.
#[track_caller]
fn unanimous<T: PartialEq + Debug>(mut outcomes: Vec<T>) -> T {
    assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]), "{outcomes:#?}");
    outcomes.swap_remove(0)
}

#[track_caller]
fn assert_says(message: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(message.contains(phrase), "{phrase:?} is not in {message:?}");
    }
}
