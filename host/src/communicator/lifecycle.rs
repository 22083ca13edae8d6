//! Resetting, suspending and resuming a communicator.
//!
//! Each of these first waits for this rank's calls, and has the watcher report the lost ones before
//! their counts are erased.

use super::Communicator;
use crate::fault::header::RefusalDigest;
use crate::setup::{Group, LocalMemory};
use crate::{Bootstrap, Result};

impl Communicator {
    /// Revives the communicator and its graphs after a [`Fault`](crate::Fault). Every rank must
    /// call this, and launch nothing meanwhile.
    ///
    /// Calls that are still queued are aborted. That is no error, and [`status`](Self::status) is
    /// clean afterwards: they count as [`lost_calls`](Self::lost_calls), and go to the log and
    /// [`on_fault`](Self::on_fault). It waits for them to end, and for no other work. A suspended
    /// communicator is revived by [`resume`](Self::resume) instead.
    pub fn reset(&mut self, bootstrap: &mut dyn Bootstrap) -> Result<()> {
        self.engine.monitor.abort();
        // `Group::new` must come before any driver call, so wait for the kernels only afterwards.
        let group = self.regroup(bootstrap);
        let stopped = self.synchronize();
        let group = &mut group?;
        // Once this exchange is over, no rank has a kernel that could write to another.
        let stopped = self.check_awake().and(stopped).and_then(|()| self.note_first_call());
        self.renumber_calls(group, "stopping its kernels", stopped)?;
        let _pause = self.watcher.pause();
        self.restart_counts();
        let cleared = self.engine.initialise(self.memory.window());
        let cleared = cleared.and_then(|()| self.restore_first_call());
        // After a failure a workspace may still hold old data, so abort to refuse further calls.
        group
            .confirm("clearing its workspace", cleared)
            .inspect_err(|_| self.engine.monitor.abort())
    }

    /// Waits for this rank's calls, then releases its workspace and multicast object but keeps
    /// their addresses. The memory is free once every rank has done so.
    ///
    /// Until [`resume`](Self::resume), calls are refused, and a graph that is replayed writes NaN
    /// and ends in [`Fault::Suspended`](crate::Fault::Suspended). Suspending again does nothing.
    ///
    /// # Errors
    /// The driver's refusal to release something, or else a [`Fault`](crate::Fault) of an earlier
    /// call, which resuming would erase. In both cases the communicator is suspended all the same.
    /// The communicator stays awake only if its calls cannot be waited for.
    pub fn suspend(&mut self) -> Result<()> {
        if self.is_suspended() {
            return Ok(());
        }
        self.close_channels()?;
        self.suspend_memories().and(self.status())
    }

    /// As [`suspend`](Self::suspend), but every rank must call it. Use it before a checkpoint of
    /// the process.
    ///
    /// A rank that suspends by itself leaves its memory bound to a multicast object that other
    /// processes may still store through, and the driver undoes that after the last has let go.
    /// Here each rank learns that all have stopped, and unbinds its own.
    ///
    /// # Errors
    /// As for `suspend`. If a rank is missing, this one is suspended all the same.
    pub fn suspend_together(&mut self, bootstrap: &mut dyn Bootstrap) -> Result<()> {
        let group = self.regroup(bootstrap);
        if self.is_suspended() {
            let mut group = group?;
            group.confirm("waiting for its calls", Ok(()))?;
            return group.confirm("releasing its memory", Ok(()));
        }
        let closed = self.close_channels();
        let is_closed = closed.is_ok();
        let all_closed = group
            .and_then(|mut group| group.confirm("waiting for its calls", closed).map(|()| group));
        if all_closed.is_ok() {
            self.memory.note_all_stopped();
        }
        let released = if is_closed { self.suspend_memories().and(self.status()) } else { Ok(()) };
        // No rank goes on to an all-gather of its own while another is still in the driver.
        all_closed?.confirm("releasing its memory", Ok(())).and(released)
    }

    /// Puts a new workspace at the old addresses, so that graphs captured before
    /// [`suspend`](Self::suspend) can be replayed again. Every rank must call this, with any
    /// bootstrap that gives it the same rank, and replay nothing meanwhile. Ranks that hold several
    /// take them in the same order.
    ///
    /// Resuming does nothing unless the rank is suspended. Like [`reset`](Self::reset) it clears
    /// a fault, and calls that were replayed while suspended count as lost.
    ///
    /// # Errors
    /// As for [`connect`](Self::connect), except that neither multicast nor peer access can be
    /// given up: the graphs use them. The communicator then stays suspended, and this can be tried
    /// again.
    pub fn resume(&mut self, bootstrap: &mut dyn Bootstrap) -> Result<()> {
        if !self.is_suspended() {
            return Ok(());
        }
        let group = &mut Group::new(bootstrap, self.config.setup_timeout)?;
        // A replay that is still queued must end now, or it would run on the new workspace.
        let idle = self.wait_for_users_of_memory();
        self.renumber_calls(group, "resuming", idle)?;

        self.restart_counts();
        let (_pause, fault) = (self.watcher.pause(), self.engine.monitor.fault());
        let Self { memory, registry, engine, self_test, .. } = self;
        let resumed = memory.resume(group, &|window| engine.initialise(window), &|window| {
            self_test.run(engine, window)
        });
        let resumed = resumed.and_then(|()| match &mut registry.local {
            Some(local) => group.confirm("allocating its registered memory", local.resume()),
            None => Ok(()),
        });
        resumed
            .and_then(|()| group.confirm("setting its deadlines", self.restore_first_call()))
            .inspect_err(|_| {
                self.engine.monitor.reset_to(fault);
                self.engine.monitor.cancel_copies();
                let closed = self.engine.private.suspend();
                if let Err(error) = closed.and(self.suspend_memories()) {
                    tracing::warn!(%error, "could not suspend again, so no graph may be replayed");
                }
            })
    }

    /// Waits for this rank's calls. Users' own kernels may be using registered memory on any stream,
    /// so once that has been lent, it waits for the whole context.
    pub(super) fn wait_for_users_of_memory(&self) -> Result<()> {
        match self.registry.has_lent_memory() {
            true => self.device().0.synchronize(),
            false => self.synchronize(),
        }
    }

    /// Zeroes the host's counters. Call this, with no call running, before the private memory is
    /// rewritten, which zeroes the device's.
    fn restart_counts(&mut self) {
        let launches = &mut *self.pending.launches.lock();
        (launches.blocks, launches.captured_calls) = (0, 0);
        self.pending.copier.iter().for_each(|it| it.lanes.lock().forget_landings());
        self.refusals.get_mut().digest = RefusalDigest::new();
        self.messenger.forget_refusals();
    }

    /// Waits for this rank's calls, and has any later one give up before it touches a workspace.
    fn close_channels(&mut self) -> Result<()> {
        self.wait_for_users_of_memory()?;
        self.note_first_call()?;
        self.restart_counts();
        let _pause = self.watcher.pause();
        // A replay counts its lost calls from zero, and writes a report of its own.
        self.engine.monitor.reset_to(self.engine.monitor.fault());
        self.engine.monitor.cancel_copies();
        self.engine.private.suspend().inspect_err(|_| self.engine.monitor.abort())
    }

    fn suspend_memories(&mut self) -> Result<()> {
        let shared = self.memory.suspend(self.registry.range());
        shared.and(self.registry.local.as_mut().map_or(Ok(()), LocalMemory::suspend))
    }

    /// Reads whether a call has run, before a rewrite of the private memory erases that.
    pub(super) fn note_first_call(&mut self) -> Result<()> {
        self.awaits_first_call &= !self.engine.private.has_run_a_call()?;
        Ok(())
    }

    pub(super) fn restore_first_call(&self) -> Result<()> {
        if let Some(gates) = self.engine.monitor.gates() {
            gates.set_awaits_first_call(self.awaits_first_call);
        }
        match self.awaits_first_call {
            true => self.engine.private.await_first_call(self.config.first_timeout()),
            false => Ok(()),
        }
    }

    /// Forms a group on a new bootstrap, and checks that it has this communicator's ranks.
    pub(super) fn regroup<'a>(&self, bootstrap: &'a mut dyn Bootstrap) -> Result<Group<'a>> {
        let mut group = Group::new(bootstrap, self.config.setup_timeout)?;
        self.memory.confirm_same_group(&mut group)?;
        Ok(group)
    }

    /// Once all ranks are `ready`, gives their next call the same number, which no rank has used.
    fn renumber_calls(
        &mut self,
        group: &mut Group,
        step: &'static str,
        ready: Result<()>,
    ) -> Result<()> {
        let next_call = self.next_call.get_mut();
        *next_call =
            group.exchange(step, ready.map(|()| *next_call))?.into_iter().fold(0, u32::max);
        Ok(())
    }
}
