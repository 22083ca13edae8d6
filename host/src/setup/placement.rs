//! What a window on the GPUs and one in host memory have in common.

use super::transport::Declined;
use super::{Broadcast, Group, Policy};
use crate::platform::sharing::{HandleKind, Identity, Window, is_out_of_memory};
use crate::{Error, Result};

/// A step of set-up that the caller supplies. It runs on each window that has been mapped.
pub(crate) type Hook<'a> = &'a dyn Fn(Window) -> Result<()>;

/// A range of addresses that never changes, because captured graphs hold it, and the memory behind
/// it, which suspending releases.
pub(super) trait Placement: Send + Sync {
    /// Tries each kind of handle and broadcast that the policy allows, best first, until one passes
    /// the self-test on all ranks. No memory may be attached yet.
    fn attach(&mut self, trial: &mut Trial) -> Result<Option<Attached>>;

    fn is_attached(&self) -> bool;

    /// Gives up the memory, even on failure, and keeps the addresses. Waits for no peer.
    fn release(&mut self) -> Result<()>;

    /// Records that every rank's kernels are done with the memory.
    fn note_all_stopped(&self) {}
}

/// The window, and the kinds of handle and broadcast that passed the self-test.
pub(super) struct Attached {
    pub window: Window,
    pub handles: HandleKind,
    pub broadcast: Broadcast,
}

/// What [`Placement::attach`] needs to try its options on all ranks together.
pub(super) struct Trial<'a, 'bootstrap> {
    pub group: &'a mut Group<'bootstrap>,
    pub ranks: &'a [Identity],
    pub policy: Policy,
    pub declined: &'a mut Declined,
    pub initialise: Hook<'a>,
    pub self_test: Hook<'a>,
}

impl Trial<'_, '_> {
    /// As [`Group::confirm`], for an allocation. Every rank also notes if any ran out of memory.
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

    /// Fails on every rank if any has an error that `is_fatal`. Else returns `mine`.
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

/// Rounds one rank's bytes up to the granularity. Fails if all ranks' bytes together overflow.
pub(super) fn round_up(bytes: usize, granularity: usize, world_size: usize) -> Result<usize> {
    let rounded = bytes.max(1).checked_next_multiple_of(granularity);
    rounded.filter(|rounded| rounded.checked_mul(world_size).is_some()).ok_or_else(|| {
        let reason = format!("{world_size} workspaces of {bytes} bytes exceed the address space");
        Error::Unavailable { reason }
    })
}
