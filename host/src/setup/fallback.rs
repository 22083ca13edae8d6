//! Tries peer access and host memory, the better first, on all ranks together.
//!
//! Each transport has its own kernels and workspace, so the caller takes part in every attempt.

use std::sync::Arc;

use super::topology::Topology;
use super::transport::{Declined, check_host_memory, check_peer_count};
use super::{Group, Policy, TransportKind, Watchdogs};
use crate::Result;
use crate::plan::Link;
use crate::platform::sharing::{Identity, Interconnect, Sharing};

/// A kind of transport that is worth a try, and what the ranks have found out so far.
#[derive(Clone)]
pub(crate) struct Attempt {
    pub kind: TransportKind,
    pub watchdogs: Watchdogs,
    pub(super) sharing: Arc<dyn Sharing>,
    pub(super) policy: Policy,
    pub(super) ranks: Vec<Identity>,
    pub(super) topology: Topology,
    pub(super) declined: Declined,
}

/// Calls `connect` for each transport that is allowed and possible, until it returns `Some`.
pub(crate) fn first_that_works<T>(
    sharing: Arc<dyn Sharing>,
    group: &mut Group,
    policy: Policy,
    mut connect: impl FnMut(&mut Group, &mut Attempt) -> Result<Option<T>>,
) -> Result<T> {
    let _span = tracing::info_span!("set-up", rank = group.rank()).entered();
    policy.agree(group)?;
    let ranks = group.identities(&*sharing)?;
    let topology = Topology::survey(&*sharing, group, &ranks)?;
    let bridged = slowly_bridged(&*sharing, group, &topology)?;
    let (kinds, watchdogs) = (policy.kinds(bridged.is_some()), Watchdogs::of(&ranks));
    let mut declined = Declined::default();
    if let (Some(reason), [TransportKind::Host, _]) = (bridged, kinds) {
        declined.reasons.push(format!("{}: {reason}", TransportKind::Peer.name()));
    }
    let mut attempt =
        Attempt { kind: kinds[0], watchdogs, sharing, policy, ranks, topology, declined };
    for &kind in kinds {
        attempt.kind = kind;
        let (is_fallback, possible) = (kind != kinds[0], attempt.check());
        if attempt.declined.note(kind.name(), possible)?.is_none() {
            continue;
        }
        let connected = match connect(group, &mut attempt) {
            // The first failure may be the cause of this one, so the error must list both.
            outcome if is_fallback => attempt.declined.note(kind.name(), outcome)?.flatten(),
            outcome => outcome?,
        };
        if let Some(connected) = connected {
            if is_fallback && kind == TransportKind::Host && group.rank() == 0 {
                let declined = &attempt.declined;
                tracing::warn!(%declined, "the ranks exchange through host memory, which is slower");
            }
            return Ok(connected);
        }
        // Do not fall back from a full GPU. The user can free memory, and host memory would hide
        // the cause and leave the job slow.
        if attempt.declined.is_out_of_memory {
            break;
        }
    }
    Err(attempt.declined.give_up())
}

/// Names a link that has peer access but crosses a CPU's host bridge. Many such bridges pass peer
/// traffic at a fraction of the link's rate, and some hang.
fn slowly_bridged(
    sharing: &dyn Sharing,
    group: &mut Group,
    topology: &Topology,
) -> Result<Option<String>> {
    let bridged = topology.slower_than(Interconnect::PcieBridges);
    let Some((first, second, link)) = bridged.filter(|_| topology.check_peer_access(None).is_ok())
    else {
        return Ok(None);
    };
    let is_fast = group.world_size() == 2 && sharing.bridges_two_peers_well();
    let is_slow = group.exchange("asking about its host bridges", Ok(is_fast))?.contains(&false);
    Ok(is_slow.then(|| format!("the link between ranks {first} and {second} is {link}")))
}

impl Attempt {
    /// The slowest link that a call's data would cross. An unknown link counts as NVLink.
    pub(crate) fn link(&self) -> Link {
        let (first, others) = (&self.ranks[0], &self.ranks[1..]);
        let is_beside = |other: &Identity| other.shares_process_and_gpu_with(first);
        match self.kind {
            TransportKind::Host => Link::HostMemory,
            TransportKind::Peer if others.iter().all(is_beside) => Link::OneGpu,
            TransportKind::Peer if self.topology.slower_than(Interconnect::NvLink).is_some() => {
                Link::Pcie
            }
            TransportKind::Peer => Link::NvLink,
        }
    }

    /// Fails if this transport cannot work, as far as is known before any kernel is compiled.
    fn check(&self) -> Result<()> {
        match self.kind {
            TransportKind::Peer => self
                .topology
                .check_peer_access(self.policy.farthest_peer)
                .and_then(|()| check_peer_count(&self.ranks, &self.topology)),
            TransportKind::Host => check_host_memory(&self.ranks),
        }
    }
}
