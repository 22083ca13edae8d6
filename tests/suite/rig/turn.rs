//! Tests take turns on the GPU, since ranks need all their SMs to make progress.
//!
//! Compiling takes far longer than running. So a test gives its turn up while it compiles, and many
//! compile at once.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use allfuse::{Config, Device, harness};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

thread_local!(static HELD: RefCell<Option<MutexGuard<'static, ()>>> = const { RefCell::new(None) });

/// A thread for each core, at the lowest priority: the test whose turn it is must not starve.
static COMPILERS: LazyLock<ThreadPool> = LazyLock::new(|| {
    let yield_to_tests = |_| _ = rustix::process::nice(19);
    ThreadPoolBuilder::new().start_handler(yield_to_tests).build().unwrap()
});

/// This thread's turn, until it is dropped.
pub struct Turn;

impl Turn {
    pub fn wait() -> Self {
        take();
        Self
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        HELD.take();
    }
}

fn take() {
    static GPU: Mutex<()> = Mutex::new(());
    // A test that failed took its groups with it, so the rest are sound.
    HELD.set(Some(GPU.lock().unwrap_or_else(PoisonError::into_inner)));
}

/// Lets other tests run if this is the first group of its kind. No call of this test may be running.
pub fn compile_aside(config: &Config, devices: &[Device]) {
    static COMPILED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let kind = format!("{} {config:?}", devices.len());
    if COMPILED.lock().unwrap().contains(&kind) || HELD.take().is_none() {
        return;
    }
    let jobs = harness::compile_jobs(config, &devices[0], devices.len());
    COMPILERS.install(|| jobs.into_par_iter().with_max_len(1).try_for_each(|job| job())).unwrap();
    COMPILED.lock().unwrap().insert(kind);
    take();
}
