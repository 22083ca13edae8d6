//! What a window on the GPUs and one in host memory have in common.

use super::transport::Declined;
use super::{Broadcast, Group, Policy};
use crate::platform::sharing::{HandleKind, Identity, Window, is_out_of_memory};
use crate::{Error, Result};

/// The caller's part of set-up, run once for each transport that gets that far.
pub(crate) type Hook<'a> = &'a dyn Fn(Window) -> Result<()>;

/// A range of addresses, which captured graphs have baked in, and the memory behind it, which
/// comes and goes.
pub(super) trait Placement: Send + Sync {
    /// Tries each way that the policy allows, best first, until one passes the self-test on all
    /// ranks. Nothing may be attached.
    fn attach(&mut self, trial: &mut Trial) -> Result<Option<Attached>>;

    fn is_attached(&self) -> bool;

    /// Lets go of the memory, even if that fails, and keeps the addresses. It waits for no peer.
    fn release(&mut self) -> Result<()>;

    /// Every rank has said that its kernels are done with the memory.
    fn note_all_stopped(&self) {}
}

/// The way that worked.
pub(super) struct Attached {
    pub window: Window,
    pub handles: HandleKind,
    pub broadcast: Broadcast,
}

/// What the ranks need to try some ways together.
pub(super) struct Trial<'a, 'bootstrap> {
    pub group: &'a mut Group<'bootstrap>,
    pub ranks: &'a [Identity],
    pub policy: Policy,
    pub declined: &'a mut Declined,
    pub initialise: Hook<'a>,
    pub self_test: Hook<'a>,
}

impl Trial<'_, '_> {
    /// As [`Group::confirm`], for an allocation. Every rank also notes whether one had no room.
    pub(super) fn confirm_room<T>(&mut self, step: &'static str, mine: Result<T>) -> Result<T> {
        let had_room = self.confirm_not(is_out_of_memory, step, mine);
        self.declined.is_out_of_memory = had_room.is_err();
        self.group.confirm(step, had_room?)
    }

    pub(super) fn test(&mut self, window: Window) -> Result<()> {
        let step = "running the self-test";
        self.group.confirm("initialising its memory", (self.initialise)(window))?;
        let tested = (self.self_test)(window);
        let has_hung = tested.as_ref().is_err_and(is_timeout);
        let ended = self.confirm_not(is_timeout, step, tested);
        self.declined.is_wedged = has_hung || matches!(ended, Err(Error::Setup { .. }));
        self.group.confirm(step, ended?)
    }

    /// Fails on every rank if one has failed in this particular way. Else returns this rank's result.
    fn confirm_not<T>(
        &mut self,
        is_fatal: fn(&Error) -> bool,
        step: &'static str,
        mine: Result<T>,
    ) -> Result<Result<T>> {
        let sorted = match mine {
            Err(error) if is_fatal(&error) => Err(error),
            other => Ok(other),
        };
        self.group.confirm(step, sorted)
    }

    /// Drops what a failed test has used, unless its kernel may still be running.
    pub(super) fn discard<T>(&self, used: T) {
        if self.declined.is_wedged {
            std::mem::forget(used);
        }
    }
}

/// Whether the host has stopped waiting for its own device.
fn is_timeout(error: &Error) -> bool {
    matches!(error, Error::System { cause, .. } if cause.kind() == std::io::ErrorKind::TimedOut)
}

/// Rounds a rank's share up, making sure that `world_size` of them can be addressed.
pub(super) fn round_up(bytes: usize, granularity: usize, world_size: usize) -> Result<usize> {
    let rounded = bytes.max(1).checked_next_multiple_of(granularity);
    rounded.filter(|rounded| rounded.checked_mul(world_size).is_some()).ok_or_else(|| {
        let reason = format!("{world_size} workspaces of {bytes} bytes exceed the address space");
        Error::Unavailable { reason }
    })
}
