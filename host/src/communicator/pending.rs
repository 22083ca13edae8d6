//! A rank's calls that have not ended, so that it can wait for them and for no other work.
//!
//! An event after each eager launch would slow every call down. So the host counts the blocks that
//! it launches, and each block counts its exit. The [`Timeline`] tracks the replays of graphs.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::copier::Copier;
use super::engine::Engine;
use super::private::PrivateMemory;
use crate::deadline::poll_until;
use crate::platform::{Order, Shared, Tenant, Timeline};
use crate::{Device, Monitor, RawStream, Result};

/// The device counts exits modulo 2^31.
const COUNT_MASK: u32 = u32::MAX >> 1;

pub(super) struct Pending {
    /// Declared before the private memory, because the tenant keeps a flag there.
    pub tenant: Arc<Tenant>,
    pub private: PrivateMemory,
    pub monitor: Monitor,
    pub device: Device,
    /// Locked for the whole of a launch.
    pub launches: Mutex<Launches>,
    /// Or else why the rank has no copy engines.
    pub copier: Result<Copier, String>,
}

pub(super) struct Launches {
    /// The calls that have been captured, modulo 2^32.
    pub captured_calls: u32,
    /// The blocks of eager calls launched since the private memory was last rewritten.
    pub blocks: u32,
    pub timeline: Box<dyn Timeline>,
}

/// The blocks that one call has launched. They must count their exits unless they are captured.
pub(super) struct Tally {
    pub is_captured: bool,
    pub blocks: u32,
}

impl Pending {
    pub(super) fn new(
        engine: &Engine,
        copier: Result<Copier, String>,
        order: Order,
        needed_by_replays: Shared,
    ) -> Result<Self> {
        let timeline = engine.stream.device.0.timeline(order, needed_by_replays)?;
        Ok(Self {
            tenant: Arc::clone(&engine.tenant),
            private: engine.private.clone(),
            monitor: engine.monitor.clone(),
            device: engine.stream.device.clone(),
            launches: Mutex::new(Launches { captured_calls: 0, blocks: 0, timeline }),
            copier,
        })
    }

    /// Runs `launch`, which queues a call and counts its blocks in the tally.
    ///
    /// # Safety
    /// `stream` is a live stream of the rank's device.
    pub(super) unsafe fn add(
        &self,
        stream: RawStream,
        mut launch: impl FnMut(&mut Tally) -> Result<()>,
    ) -> Result<()> {
        let Launches { captured_calls, blocks, timeline } = &mut *self.launches.lock();
        let mut count_and_launch = |is_captured: bool| {
            let mut tally = Tally { is_captured, blocks: 0 };
            let launched = launch(&mut tally);
            *blocks = blocks.wrapping_add(if is_captured { 0 } else { tally.blocks });
            launched.inspect(|()| *captured_calls = captured_calls.wrapping_add(is_captured.into()))
        };
        // SAFETY: the caller's promise.
        unsafe { timeline.add(stream, &mut count_and_launch) }
    }

    /// Whether a call has been waiting for so long that it has told the host.
    pub(super) fn waits_for_a_peer(&self) -> bool {
        self.monitor.waits().next().is_some()
    }

    /// Whether every call that has been launched or replayed has ended.
    pub(super) fn is_idle(&self) -> Result<bool> {
        self.is_idle_with(&mut self.launches.lock())
    }

    /// As `is_idle`, for a thread that holds the lock.
    pub(super) fn is_idle_with(&self, launches: &mut Launches) -> Result<bool> {
        let have_all_exited = |exits: u32| (exits ^ launches.blocks) & COUNT_MASK == 0;
        let have_eager_calls_ended = have_all_exited(self.private.exits()?);
        let have_copies_ended =
            self.copier.as_ref().map_or(Ok(true), |it| it.lanes.lock().are_idle())?;
        Ok(launches.timeline.is_idle()? && have_eager_calls_ended && have_copies_ended)
    }

    /// Waits for at most `limit`. Returns whether every call has ended.
    pub(super) fn wait(&self, limit: Duration) -> Result<bool> {
        poll_until(limit, || self.is_idle())
    }
}
