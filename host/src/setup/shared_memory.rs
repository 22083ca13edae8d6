//! Every rank's memory, mapped side by side, from set-up through suspending and resuming.

use std::ops::Range;
use std::sync::Arc;

use super::host_window::HostWindow;
use super::peer_window::PeerWindow;
use super::placement::{Attached, Hook, Placement, Trial};
use super::transport::Declined;
use super::{Attempt, Broadcast, Group, Policy, Transport, TransportKind, scratch};
use crate::platform::sharing::{HandleKind, Held, Sharing, Window, random};
use crate::shape::RankInfo;
use crate::{Arch, Error, Result};

/// One rank's mappings of the group's memory. Dropping them waits for no peer and harms none: the
/// peers' own mappings keep this rank's memory alive.
pub(crate) struct SharedMemory {
    /// Empty unless suspended. Declared before `placement`, whose addresses must outlive it.
    scratch: Vec<Held<()>>,
    placement: Box<dyn Placement>,
    sharing: Arc<dyn Sharing>,
    window: Window,
    me: RankInfo,
    policy: Policy,
    transport: Transport,
    /// Tells this communicator from others of the same ranks.
    id: u128,
}

impl SharedMemory {
    /// Gives every rank `bytes_per_rank` that all the others can write, for kernels of `arch`.
    ///
    /// `initialise` fills this rank's own memory and waits until that is done; no rank goes on
    /// before all have. `self_test` then uses the window, in bounded time. If anything fails on any
    /// rank, all try the next kind of handle or broadcast, and get `None` after the last.
    pub(crate) fn establish(
        attempt: &mut Attempt,
        group: &mut Group,
        bytes_per_rank: usize,
        arch: Arch,
        initialise: Hook,
        self_test: Hook,
    ) -> Result<Option<Self>> {
        let Attempt {
            kind, policy, ref sharing, ref ranks, ref topology, ref mut declined, ..
        } = *attempt;
        let me = RankInfo { rank: group.rank(), world_size: group.world_size() };
        group.agree(&[("the bytes of workspace", &bytes_per_rank)])?;
        let id = group.exchange("naming the communicator", random())?[0];
        let mut trial = Trial { group, ranks, policy, declined, initialise, self_test };
        let reserved = match kind {
            TransportKind::Peer => PeerWindow::reserve(sharing, &mut trial, bytes_per_rank, arch)
                .map(|window| Box::new(window) as Box<dyn Placement>),
            TransportKind::Host => HostWindow::reserve(sharing, trial.group, bytes_per_rank, id)
                .map(|window| Box::new(window) as _),
        };
        let Some(mut placement) = trial.declined.note(kind.name(), reserved)? else {
            return Ok(None);
        };
        let Attached { window, handles, broadcast } = match placement.attach(&mut trial) {
            Ok(Some(attached)) => attached,
            failed => {
                trial.discard(placement);
                return failed.map(|_| None);
            }
        };
        let (declined, topology) = (declined.reasons.clone(), topology.clone());
        let transport = Transport { kind, handles, broadcast, declined, topology };
        tracing::info!(%transport, ranks = me.world_size, bytes = window.stride, "connected");
        let (scratch, sharing) = (Vec::new(), Arc::clone(sharing));
        Ok(Some(Self { scratch, placement, sharing, window, me, policy, transport, id }))
    }

    /// As [`establish`](Self::establish), for more memory of any kind beside the attempt's workspaces.
    /// Its contents are unspecified and untested, and it has no multicast.
    pub(crate) fn beside(
        attempt: &Attempt,
        group: &mut Group,
        kind: TransportKind,
        bytes_per_rank: usize,
    ) -> Result<Self> {
        let has_it =
            |&handles: &HandleKind| kind == TransportKind::Peer || handles != HandleKind::Fabric;
        let (broadcast, handles) =
            (Some(Broadcast::Unicast), attempt.policy.handles.filter(has_it));
        let policy = Policy { broadcast, handles, ..attempt.policy };
        let attempt =
            &mut Attempt { kind, policy, declined: Declined::default(), ..attempt.clone() };
        let nothing = &|_| Ok(());
        let memory = Self::establish(attempt, group, bytes_per_rank, Arch::Sm80, nothing, nothing)?;
        memory.ok_or_else(|| attempt.declined.give_up())
    }

    /// The window's addresses never change, even while the memory is suspended.
    pub(crate) fn window(&self) -> Window {
        self.window
    }

    pub(crate) fn transport(&self) -> &Transport {
        &self.transport
    }

    pub(crate) fn is_suspended(&self) -> bool {
        !self.placement.is_attached()
    }

    /// Fails on every rank unless `group` gives each rank its original index and world size, and
    /// all are acting on the same communicator.
    pub(crate) fn confirm_same_group(&self, group: &mut Group) -> Result<()> {
        let (RankInfo { rank, world_size }, found) = (self.me, (group.rank(), group.world_size()));
        let same = (found == (rank, world_size)).then_some(()).ok_or_else(|| {
            let found = format!("rank {} of {}", found.0, found.1);
            let reason = format!("the bootstrap is {found}, not {rank} of {world_size}");
            Error::InvalidConfig { reason }
        });
        group.confirm("checking its bootstrap", same)?;
        group.agree(&[("which communicator this is", &format!("{:032x}", self.id))])
    }

    /// Releases the memory and the multicast object. No kernel of this rank may still use them.
    ///
    /// The offsets `in_use` of this rank's memory stay accessible, with meaningless contents. Only
    /// a window on the GPUs may have such offsets.
    pub(crate) fn suspend(&mut self, in_use: Range<usize>) -> Result<()> {
        self.scratch.clear();
        let released = self.placement.release();
        assert!(in_use.end as u64 <= self.window.stride);
        assert!(in_use.is_empty() || self.transport.kind == TransportKind::Peer);
        let own = self.window.of_rank(self.me.rank as u32);
        // SAFETY: the offsets lie in this rank's stride, which is whole granules and now unmapped.
        // The scratch is dropped before the addresses, and before anything else is mapped there.
        let scratch = unsafe { scratch::cover(&*self.sharing, own, in_use) };
        released.and(scratch.map(|scratch| self.scratch = scratch))
    }

    /// Records that every rank's kernels are done with this memory.
    pub(crate) fn note_all_stopped(&self) {
        self.placement.note_all_stopped();
    }

    /// Puts new memory of the same kind behind a suspended window, as
    /// [`establish`](Self::establish) would.
    pub(crate) fn resume(
        &mut self,
        group: &mut Group,
        initialise: Hook,
        self_test: Hook,
    ) -> Result<()> {
        let _span = tracing::info_span!("resume", rank = group.rank()).entered();
        assert!(self.is_suspended());
        self.scratch.clear();
        self.confirm_same_group(group)?;
        let policy = Policy { broadcast: Some(self.transport.broadcast), ..self.policy };
        let (ranks, declined) = (&group.identities(&*self.sharing)?, &mut Declined::default());
        let mut trial = Trial { group, ranks, policy, declined, initialise, self_test };
        let Attached { handles, .. } =
            self.placement.attach(&mut trial)?.ok_or_else(|| declined.give_up())?;
        if handles != self.transport.handles {
            (self.transport.handles, self.transport.declined) = (handles, declined.reasons.clone());
        }
        let (transport, bytes) = (&self.transport, self.window.stride);
        tracing::info!(%transport, ranks = self.me.world_size, bytes, "connected");
        Ok(())
    }
}
