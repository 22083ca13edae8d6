//! When memory may be unbound from a multicast object: only once no rank can store through it.
//!
//! A store that reaches a device with nothing bound may ruin the sender's context, and a rank that
//! leaves cannot stop its peers or wait for them. So the last rank of a process to let go of the
//! object unbinds for all, if they are the whole team or the team is known to have stopped.
//!
//! Otherwise nothing is unbound. The peers' handles keep the object alive and their mappings the
//! memory, and the driver frees both after the last of them, even if that one dies.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::per_process;
use crate::Result;
use crate::platform::sharing::{Held, Memory};

/// The bindings that were made through one handle of a multicast object.
pub(super) struct Bindings {
    /// Each binding with its memory, which the driver requires to outlive the binding.
    bound: Mutex<Vec<(Held<()>, Arc<Memory>)>>,
    devices: usize,
    all_stopped: AtomicBool,
    /// `None` once released.
    object: Option<Arc<Memory>>,
}

impl Bindings {
    /// Adds a rank's binding to those of the ranks that share its handle.
    pub(super) fn join(
        object: Arc<Memory>,
        devices: usize,
        binding: Held<()>,
        memory: &Arc<Memory>,
    ) -> Arc<Self> {
        // The bindings hold the handle, so no other handle can have its address while they live.
        let name = Arc::as_ptr(&object).addr() as u128;
        let bindings = per_process::get_or_insert(name, || {
            let (bound, all_stopped) = Default::default();
            Arc::new(Self { bound, devices, all_stopped, object: Some(object) })
        });
        bindings.bound.lock().push((binding, Arc::clone(memory)));
        bindings
    }

    /// Records that no rank stores through the object any more, so unbinding is safe.
    pub(super) fn note_all_stopped(&self) {
        // Relaxed: only the `Arc`'s last owner reads this, and the `Arc`'s count orders that read.
        self.all_stopped.store(true, Ordering::Relaxed);
    }

    /// Releases the bindings, then the object, then the memory. Returns the first failure.
    pub(super) fn release(&mut self) -> Result<()> {
        let (bindings, _memories): (Vec<_>, Vec<_>) = self.bound.get_mut().drain(..).unzip();
        let may_unbind = bindings.len() == self.devices || *self.all_stopped.get_mut();
        let mut outcome = Ok(());
        for binding in bindings {
            match may_unbind {
                true => outcome = outcome.and(binding.release()),
                false => binding.abandon(),
            }
        }
        outcome.and(self.object.take().and_then(Arc::into_inner).map_or(Ok(()), Held::release))
    }
}

impl Drop for Bindings {
    fn drop(&mut self) {
        if let Err(error) = self.release() {
            tracing::warn!(%error, "could not release a multicast object");
        }
    }
}
