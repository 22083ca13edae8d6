//! Dropping a communicator without waiting for anyone else's work.
//!
//! The communicator's calls may be queued behind other work, and its graphs may be replayed for
//! ever. So the workspace is freed once no call can touch it, and the little that a replay needs is
//! freed with the last graph.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use super::estate::Estate;
use super::pending::Pending;
use super::{Communicator, quiet};
use crate::setup::{LocalMemory, SharedMemory};
use crate::{Result, threads};

/// How long a drop waits. An aborted call ends within milliseconds, or once it has found out which
/// ranks are missing. A slower one is queued behind other work, and a thread waits for it instead.
const PATIENCE: Duration = Duration::from_millis(500);

/// The parts of a dropped communicator that its calls may still use.
struct Remains {
    pending: Arc<Pending>,
    memory: (SharedMemory, Option<LocalMemory>),
    /// Whether users have had registered memory, in which a replay's tensors may lie.
    has_lent_memory: bool,
    estate: Arc<Estate>,
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.engine.monitor.abort();
        let remains = Remains {
            pending: Arc::clone(&self.pending),
            // SAFETY: the field is taken only here, and no other field's drop uses it.
            memory: (unsafe { ManuallyDrop::take(&mut self.memory) }, self.registry.local.take()),
            has_lent_memory: self.registry.has_lent_memory(),
            estate: Arc::clone(&self.estate),
        };
        // Calls may still use the memory, so leak it if no thread can be started.
        let remains = ManuallyDrop::new(remains);
        // The caller may destroy a context of its own as soon as the drop returns.
        let may_leave_thread = self.device().0.own_context().is_some();
        if !may_leave_thread {
            quiet::unregister(&self.pending);
        }
        match remains.close(if may_leave_thread { PATIENCE } else { Duration::MAX }) {
            Ok(false) => {
                let wait = move || Remains::release(remains.close(Duration::MAX), remains);
                let _ = threads::spawn("release", wait);
            }
            closed => Remains::release(closed, remains),
        }
    }
}

impl Remains {
    /// Waits for the calls so far, and has every later replay give up before it touches a workspace.
    /// Returns false if a wait has lasted for `limit`.
    fn close(&self, limit: Duration) -> Result<bool> {
        // Loop, because a replay that runs meanwhile can reopen a channel by passing its turn on.
        while self.pending.wait(limit)? {
            if self.pending.private.are_channels_closed()? {
                // This could not come sooner: a call that held its turn needed the workspaces to
                // warn its peers.
                self.pending.private.mark_dropped()?;
                return self.pending.wait(limit);
            }
            self.pending.private.close_channels()?;
        }
        Ok(false)
    }

    fn release(closed: Result<bool>, remains: ManuallyDrop<Self>) {
        if let Err(error) = closed {
            return tracing::warn!(%error, "could not wait for the kernels, so their memory is leaked");
        }
        let remains = ManuallyDrop::into_inner(remains);
        match remains.has_lent_memory {
            true => remains.estate.keep(Arc::new(remains.memory)),
            false => drop(remains.memory),
        }
        quiet::unpin_in_background();
    }
}
