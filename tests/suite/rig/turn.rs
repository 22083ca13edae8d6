//! Tests take turns on the GPU, since ranks need all their SMs to make progress.
//!
//! Compiling kernels and working out results take far longer than running. So a test gives its turn
//! up meanwhile, and many do those at once.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use allfuse::{Config, Device, harness};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// Work on fewer elements keeps the turn. So tests of faults, leaks and deadlines, whose tensors are
/// small, have the GPU from their set-up to their end.
const MANY_ELEMENTS: usize = 50_000;

thread_local!(static HELD: RefCell<Option<MutexGuard<'static, ()>>> = const { RefCell::new(None) });

/// A thread for each core, at the lowest priority: the test whose turn it is must not starve.
static COMPILERS: LazyLock<ThreadPool> = LazyLock::new(|| {
    let yield_to_tests = |_| _ = rustix::process::nice(19);
    ThreadPoolBuilder::new().start_handler(yield_to_tests).build().unwrap()
});

/// Ends this thread's turn when it is dropped.
pub struct Turn;

impl Drop for Turn {
    fn drop(&mut self) {
        HELD.take();
    }
}

/// Waits for this thread's turn, unless it has it.
pub fn take() {
    static GPU: Mutex<()> = Mutex::new(());
    if HELD.with_borrow(Option::is_none) {
        // A test that failed took its groups with it, so the rest are sound.
        HELD.set(Some(GPU.lock().unwrap_or_else(PoisonError::into_inner)));
    }
}

/// Keeps the turn throughout `work`, in which calls are running.
pub fn throughout<T>(work: impl FnOnce() -> T) -> T {
    let _held = Restore(HELD.take());
    work()
}

struct Restore(Option<MutexGuard<'static, ()>>);

impl Drop for Restore {
    fn drop(&mut self) {
        HELD.set(self.0.take());
    }
}

/// Lets other tests run during the host's `work` on this many elements. It must not use the GPU.
pub fn aside<T>(elements: usize, work: impl FnOnce() -> T) -> T {
    if elements < MANY_ELEMENTS || HELD.take().is_none() {
        return work();
    }
    let _again = TakeAgain;
    work()
}

/// Also after a panic, since the test's buffers are then freed.
struct TakeAgain;

impl Drop for TakeAgain {
    fn drop(&mut self) {
        take();
    }
}

/// Compiles a group's kernels aside, if it is the first of its kind.
pub fn compile_aside(config: &Config, devices: &[Device]) {
    static COMPILED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let kind = format!("{} {config:?}", devices.len());
    if HELD.with_borrow(Option::is_none) || COMPILED.lock().unwrap().contains(&kind) {
        return;
    }
    let jobs = harness::compile_jobs(config, &devices[0], devices.len()).into_par_iter();
    let compile = || jobs.with_max_len(1).try_for_each(|job| job());
    aside(usize::MAX, || COMPILERS.install(compile)).unwrap();
    COMPILED.lock().unwrap().insert(kind);
}
