//! Launching a group of calls, whose short ones run side by side.

use allfuse_kernels::abi::args::{Args, LaunchFlags};
use allfuse_kernels::abi::grouped::{GroupedArgs, MAX_MEMBERS};
use arrayvec::ArrayVec;

use super::Communicator;
use super::engine::Planned;
use super::pending::Tally;
use crate::call::independent_parts;
use crate::fault::header::{self, Membership};
use crate::plan::{GroupedKernel, Work};
use crate::platform::LaunchShape;
use crate::{Call, Plan, RawStream, Result};

impl Communicator {
    /// The most calls that share a launch. A longer group takes several.
    pub const MAX_CALLS_PER_LAUNCH: usize = MAX_MEMBERS;

    /// Queues calls with the results that [`launch`](Self::launch) would give them one after another.
    ///
    /// With [`Config::groups`](crate::Config::groups), adjacent short calls of one kind share a launch
    /// and count as one call. Those are the flat all-reduce, the reduce, the plain reduce-scatter, the
    /// all-gather and the broadcast, unless they name a strategy or a plan. So all ranks must make the
    /// same groups, or they get a [`Fault::Mismatch`](crate::Fault::Mismatch).
    ///
    /// # Errors
    /// As for `launch`. If one call is refused, none is launched, and all count as skipped.
    ///
    /// # Safety
    /// As for `launch`, with each call. A call may use the tensors of an earlier one.
    pub unsafe fn launch_group(&self, calls: &[Call], stream: RawStream) -> Result<()> {
        let checked =
            self.check_ready().and_then(|()| calls.iter().try_for_each(|call| self.check(call)));
        // SAFETY: the caller's promise.
        checked.inspect_err(|_| unsafe { self.skip_each(calls, stream) })?;
        // SAFETY: the caller's promise, and the checks above.
        unsafe { self.launch_checked_group(calls, stream) }
    }

    /// Spares the NCCL library a second check of each call, which is a fifth of a group's work on the host.
    /// Public only for that library. Any release may change it.
    ///
    /// # Safety
    /// As for [`launch_group`](Self::launch_group), and each call has passed [`check`](Self::check).
    #[doc(hidden)]
    pub unsafe fn launch_checked_group(&self, calls: &[Call], stream: RawStream) -> Result<()> {
        let is_admitted = |blocks| self.world_size() > 1 && !self.engine.tenant.claim(blocks);
        // SAFETY: the caller's promise.
        unsafe { self.launch_group_with(calls, stream, is_admitted) }
    }

    /// `is_admitted` says whether a shared launch of so many blocks needs admission.
    ///
    /// # Safety
    /// As for [`launch_checked_group`](Self::launch_checked_group).
    pub(crate) unsafe fn launch_group_with(
        &self,
        mut calls: &[Call],
        stream: RawStream,
        mut is_admitted: impl FnMut(u32) -> bool,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let skip = |calls: &[Call]| unsafe { self.skip_each(calls, stream) };
        self.check_ready().inspect_err(|_| skip(calls))?;
        while let Some(first) = calls.first() {
            let automatic = calls.iter().take_while(|call| call.options.choice.is_automatic());
            let members = self.engine.limits.members(automatic.map(Call::recipe));
            let (these, rest) = calls.split_at(members.len().max(1));
            let launched = if members.len() > 1 {
                let is_admitted = is_admitted(members.iter().map(|(_, plan)| plan.clusters).sum());
                // SAFETY: the caller's promise, and the checks above.
                let launch = |number, tally: &mut Tally| unsafe {
                    self.launch_members(these, &members, number, is_admitted, stream, tally)
                };
                // SAFETY: the caller's promise.
                unsafe { self.add_call(stream, launch) }.inspect_err(|_| skip(these))
            } else {
                // SAFETY: the caller's promise.
                unsafe { self.launch(first, stream) }
            };
            launched.inspect_err(|_| skip(rest))?;
            calls = rest;
        }
        Ok(())
    }

    /// # Safety
    /// `stream` is live.
    unsafe fn skip_each(&self, calls: &[Call], stream: RawStream) {
        // SAFETY: the caller's promise.
        calls.iter().for_each(|_| unsafe { self.skip_on(stream) });
    }

    /// A call that depends on an earlier one starts another kernel. It keeps its channels and its
    /// header, so the peers need not cut at the same place.
    ///
    /// # Safety
    /// As for `launch_group`, whose checks the calls have passed. `members` has their plans.
    unsafe fn launch_members(
        &self,
        calls: &[Call],
        members: &[(Work, Plan)],
        number: u32,
        is_admitted: bool,
        stream: RawStream,
        tally: &mut Tally,
    ) -> Result<()> {
        let (mut first_channel, mut args) = (0, ArrayVec::<(u32, Args), MAX_MEMBERS>::new());
        for (index, (call, &(work, plan))) in calls.iter().zip(members).enumerate() {
            let counts_exits = !tally.is_captured;
            let planned = Planned { call, work, plan, number, is_admitted: false, counts_exits };
            let mut own = self.engine.args(planned, self.memory.window());
            let membership = Membership::of(index, calls.len(), first_channel);
            own.spans.header = header::of_member(own.call, own.spans.header, membership);
            // The last block to start frees the lock that admission takes.
            own.launch.set(LaunchFlags::ADMITTED, is_admitted && index + 1 == calls.len());
            args.push((first_channel, own));
            first_channel += plan.clusters;
        }
        if is_admitted {
            // SAFETY: the caller's promise.
            unsafe { self.engine.admit(&args[0].1, calls[0].options.pdl, stream) }?;
        }
        let (work, plan) = members[0];
        let kernel = &self.engine.grouped[&GroupedKernel::of(work.module, plan.variant)];
        for part in independent_parts(calls, self.rank_info()) {
            let pdl = self.has_pdl() && calls[part.clone()].iter().all(|call| call.options.pdl);
            let start = |index: usize| args.get(index).map_or(first_channel, |&(start, _)| start);
            let shape = LaunchShape { clusters: start(part.end), ..plan.launch_shape(pdl) };
            // SAFETY: the caller's promise. No call of the part touches what another writes.
            unsafe { kernel.launch(shape, &GroupedArgs::new(&args[part.clone()]), stream) }?;
            tally.blocks += start(part.end) - start(part.start);
        }
        Ok(())
    }
}
