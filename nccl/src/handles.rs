//! The communicators that clients hold.
//!
//! A handle is a number that is never used again, so a stale one is an error and not a wild pointer.
//! But if NVIDIA's NCCL is loaded, every handle is one of its own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::RwLock;

use crate::comm::Comm;
use crate::error::{Error, Result};
use crate::lifetime::Lifetime;
use crate::nvidia::{self, Nvidia};

static LIFETIMES: RwLock<BTreeMap<Handle, Arc<Lifetime>>> = RwLock::new(BTreeMap::new());

/// `ncclComm_t`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub(crate) struct Handle(pub usize);

impl Handle {
    pub(crate) const NULL: Self = Self(0);

    /// A new handle for `lifetime`. A client gets it before the communicator exists.
    pub(crate) fn of(lifetime: &Arc<Lifetime>) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        // Relaxed: the numbers need only be distinct. The map's lock publishes the lifetime.
        let handle = Self(NEXT.fetch_add(1, Ordering::Relaxed));
        handle.stand_for(lifetime);
        handle
    }

    pub(crate) fn stand_for(self, lifetime: &Arc<Lifetime>) {
        LIFETIMES.write().insert(self, Arc::clone(lifetime));
    }

    /// NVIDIA's NCCL, if it is loaded and allfuse does not serve this handle.
    pub(crate) fn nvidia(self) -> Option<&'static Nvidia> {
        let is_theirs = || LIFETIMES.read().get(&self).is_none_or(|lifetime| lifetime.is_nvidias());
        nvidia::loaded().filter(|_| is_theirs())
    }

    pub(crate) fn lifetime(self) -> Result<Arc<Lifetime>> {
        LIFETIMES.read().get(&self).cloned().ok_or_else(|| self.unknown())
    }

    pub(crate) fn get(self) -> Result<Arc<Comm>> {
        self.lifetime()?.ready()
    }

    /// Ends the handle's life. A call on another thread may still hold the communicator.
    pub(crate) fn release(self) -> Result<Arc<Lifetime>> {
        LIFETIMES.write().remove(&self).ok_or_else(|| self.unknown())
    }

    fn unknown(self) -> Error {
        Error::argument(match self {
            Self::NULL => "the communicator is null",
            _ => "the communicator has been destroyed, or never was one",
        })
    }
}
