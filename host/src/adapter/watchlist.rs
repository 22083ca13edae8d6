//! Finding a device's faults from code that has no communicator at hand, such as a sampler.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Rank;
use crate::{Monitor, Result};

/// An adapter's live ranks, each under its device's name.
pub struct Watchlist<Device>(Mutex<Vec<(Device, Weak<Monitor>)>>);

impl<Device: PartialEq> Watchlist<Device> {
    /// A list without ranks.
    #[allow(clippy::new_without_default, reason = "a list is a static")]
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// Lists `rank` until it is dropped.
    pub fn add(&self, device: Device, rank: &Rank) {
        let ranks = &mut *self.0.lock();
        ranks.retain(|(_, monitor)| monitor.strong_count() > 0);
        ranks.push((device, Arc::downgrade(&rank.monitor)));
    }

    /// The first [`status`](crate::Communicator::status) of a rank on `device` that is a fault.
    pub fn status(&self, device: &Device) -> Result<()> {
        let ranks = self.0.lock();
        let own = ranks.iter().filter(|(own, _)| own == device);
        own.filter_map(|(_, monitor)| monitor.upgrade()).try_for_each(|monitor| monitor.status())
    }
}
