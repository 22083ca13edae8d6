//! Keeps the ranks of one process out of the bootstrap's all-gather until all of them are ready.
//!
//! NCCL's all-gather waits in a kernel, and a driver call on another thread can wait for every
//! kernel of the process. If that thread is a rank on its way to the same all-gather, neither goes
//! on. Behind this barrier no rank of the process has a driver call left to make.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::Result;
use crate::bootstrap::{BoxError, no_answer};
use crate::deadline::Deadline;
use crate::platform::sharing::random;

/// How many times each rank of this process has reached its barrier, by the rank's name.
static ARRIVALS: Mutex<BTreeMap<u128, u64>> = Mutex::new(BTreeMap::new());
static CHANGED: Condvar = Condvar::new();

/// One rank's barrier. It does not wait for ranks of other processes, or for ranks that have left.
pub(super) struct ProcessBarrier {
    /// A random number that identifies this rank within the process.
    pub name: u128,
    /// Every rank's `name`, in rank order. Empty until the ranks have exchanged them.
    pub names: Vec<u128>,
}

impl ProcessBarrier {
    pub(super) fn new() -> Result<Self> {
        let name = random()?;
        ARRIVALS.lock().insert(name, 0);
        Ok(Self { name, names: Vec::new() })
    }

    pub(super) fn wait(&self, timeout: Duration) -> Result<(), BoxError> {
        let mut arrivals = ARRIVALS.lock();
        let round = *arrivals.entry(self.name).and_modify(|count| *count += 1).or_default();
        let late = |arrivals: &BTreeMap<u128, u64>| -> Vec<usize> {
            let is_late = |name| arrivals.get(name).is_some_and(|&count| count < round);
            (0..self.names.len()).filter(|&rank| is_late(&self.names[rank])).collect()
        };
        if late(&arrivals).is_empty() {
            CHANGED.notify_all();
        }
        let mut deadline = Deadline::after(timeout);
        while !late(&arrivals).is_empty() {
            let wait = deadline.next_wait().ok_or_else(|| no_answer(late(&arrivals), timeout))?;
            CHANGED.wait_for(&mut arrivals, wait);
        }
        Ok(())
    }
}

impl Drop for ProcessBarrier {
    fn drop(&mut self) {
        ARRIVALS.lock().remove(&self.name);
        CHANGED.notify_all();
    }
}
