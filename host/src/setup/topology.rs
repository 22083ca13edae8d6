//! What lies between each pair of ranks, agreed by all.

use super::Group;
use crate::platform::sharing::{Identity, Interconnect, Sharing};
use crate::{Error, Result};

/// The kinds of link, slowest first. If a link's two ends disagree, the earlier kind counts, so
/// `Unknown` gives way to any answer.
const PRECEDENCE: [Interconnect; 8] = {
    use Interconnect::*;
    [NoPeerAccess, CpuLink, HostBridge, PcieBridges, Pcie, NvLink, SameGpu, Unknown]
};

/// The link's index in [`PRECEDENCE`], which is lower for a slower link.
fn precedence(link: Interconnect) -> usize {
    PRECEDENCE.iter().position(|&listed| listed == link).expect("all are listed")
}

/// The link between each two ranks, as a symmetric matrix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Topology(Vec<Vec<Interconnect>>);

impl Topology {
    /// Each rank asks its own driver about its peers, since another process may not see its GPU.
    pub(super) fn survey(
        sharing: &dyn Sharing,
        group: &mut Group,
        ranks: &[Identity],
    ) -> Result<Self> {
        let (own, me) = (group.rank(), &ranks[group.rank()]);
        let ask = |(rank, peer): (usize, &Identity)| {
            if rank == own || peer.shares_gpu_with(me) {
                Interconnect::SameGpu
            } else if peer.boot_id != me.boot_id {
                // Only NVLink can map memory across hosts.
                Interconnect::NvLink
            } else {
                // An unknown link is no failure: the self-test tries the link anyway.
                sharing.interconnect(peer).unwrap_or_else(|error| {
                    tracing::debug!(%error, peer = rank, "the driver does not tell a link");
                    Interconnect::Unknown
                })
            }
        };
        let mine: Vec<_> = ranks.iter().enumerate().map(ask).map(precedence).collect();
        let views = group.exchange("asking for its links", Ok(mine))?;
        let row = |from: usize| {
            (0..ranks.len()).map(|to| PRECEDENCE[views[from][to].min(views[to][from])]).collect()
        };
        Ok(Self((0..ranks.len()).map(row).collect()))
    }

    pub(super) fn between(&self, first: usize, second: usize) -> Option<Interconnect> {
        self.0.get(first)?.get(second).copied()
    }

    /// The first pair of ranks whose link is known to be slower than `link`, and their link.
    pub(super) fn slower_than(&self, link: Interconnect) -> Option<(usize, usize, Interconnect)> {
        self.find(|other| precedence(other) < precedence(link))
    }

    /// Fails if two ranks cannot map each other, or are not known to be within `farthest`.
    pub(super) fn check_peer_access(&self, farthest: Option<Interconnect>) -> Result<()> {
        let is_unknown = |link| link == Interconnect::Unknown;
        let too_far = farthest.and_then(|farthest| {
            // No link with peer access is farther than the one between CPUs.
            let allows_any = precedence(farthest) <= precedence(Interconnect::CpuLink);
            let pair = self.slower_than(farthest).or(self.find(is_unknown)).filter(|_| !allows_any);
            Some((pair?, farthest))
        });
        let reason = match (self.slower_than(Interconnect::CpuLink), too_far) {
            (Some((first, second, _)), _) => {
                format!("the driver reports none between ranks {first} and {second}")
            }
            (None, Some(((first, second, link), farthest))) => format!(
                "the link between ranks {first} and {second} is {link}, and the farthest allowed is {farthest}"
            ),
            (None, None) => return Ok(()),
        };
        Err(Error::Unavailable { reason })
    }

    fn find(
        &self,
        is_wanted: impl Fn(Interconnect) -> bool,
    ) -> Option<(usize, usize, Interconnect)> {
        self.0.iter().enumerate().find_map(|(first, row)| {
            let second = row.iter().position(|&link| is_wanted(link))?;
            Some((first, second, row[second]))
        })
    }
}
