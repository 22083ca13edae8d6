//! The transports, handles and broadcasts by which ranks reach one another, and which to try.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use super::Group;
use super::topology::Topology;
use crate::platform::sharing::{HandleKind, Identity, Interconnect};
use crate::{Error, Result};

/// How a kernel sends the same data to all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Broadcast {
    /// With one store, which an NVSwitch copies to every rank.
    Multicast,
    /// With one store for each peer.
    Unicast,
}

/// Where the memory lies through which ranks exchange their data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum TransportKind {
    /// On the GPUs, which map one another's memory over NVLink or PCIe.
    Peer,
    /// In pinned host memory, for GPUs without peer access. This has run only on one shared GPU.
    Host,
}

impl TransportKind {
    /// The transport's name in [`Transport::declined`].
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Peer => "peer access",
            Self::Host => "host memory",
        }
    }
}

/// What set-up chose, and what it gave up on. Every rank has the same value.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transport {
    /// Where the workspaces lie.
    pub kind: TransportKind,
    /// How memory was handed over.
    pub handles: HandleKind,
    /// How kernels broadcast.
    pub broadcast: Broadcast,
    /// Each preferred option that did not work, with the reason.
    pub declined: Vec<String>,
    pub(super) topology: Topology,
}

impl Transport {
    /// The link between the GPUs of two ranks when they connected, even if their data goes through
    /// host memory. `None` if there is no such rank.
    pub fn interconnect(&self, first: usize, second: usize) -> Option<Interconnect> {
        self.topology.between(first, second)
    }
}

/// What the user demands. `None` leaves the choice to set-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Policy {
    pub transport: Option<TransportKind>,
    pub handles: Option<HandleKind>,
    pub broadcast: Option<Broadcast>,
    pub farthest_peer: Option<Interconnect>,
}

impl Policy {
    /// Why no machine can meet all of these demands, if none can.
    pub(crate) fn conflict(self) -> Option<String> {
        let demand =
            self.needs_peer_access().filter(|_| self.transport == Some(TransportKind::Host));
        demand.map(|demand| format!("the transport through host memory has no {demand}"))
    }

    /// Names a demand that the transport through host memory cannot meet.
    fn needs_peer_access(self) -> Option<&'static str> {
        match self {
            Self { broadcast: Some(Broadcast::Multicast), .. } => Some("multicast"),
            Self { handles: Some(HandleKind::Fabric), .. } => Some("fabric handles"),
            _ => None,
        }
    }

    /// Fails on every rank unless all demand the same.
    pub(super) fn agree(self, group: &mut Group) -> Result<()> {
        fn text(demand: Option<impl Display>) -> String {
            demand.map_or("no preference".into(), |demand| demand.to_string())
        }
        group.agree(&[
            ("the transport", &text(self.transport)),
            ("the kind of handle", &text(self.handles)),
            ("the broadcast", &text(self.broadcast)),
            ("the farthest peer", &text(self.farthest_peer)),
        ])
    }

    /// The transports to try, best first.
    pub(super) fn kinds(self, is_peer_access_slow: bool) -> &'static [TransportKind] {
        use TransportKind::{Host, Peer};
        match (self.transport, self.needs_peer_access()) {
            (Some(Host), _) => &[Host],
            (None, None) if is_peer_access_slow && self.farthest_peer.is_none() => &[Host, Peer],
            (None, None) => &[Peer, Host],
            _ => &[Peer],
        }
    }

    /// The kind of handle for host memory.
    pub(super) fn host_handles(self, ranks: &[Identity]) -> HandleKind {
        let mut kinds = self.handle_kinds(ranks).into_iter();
        kinds.find(|&kind| kind != HandleKind::Fabric).expect("host memory is not tried otherwise")
    }

    /// The kinds of handle to try, best first.
    pub(super) fn handle_kinds(self, ranks: &[Identity]) -> Vec<HandleKind> {
        match self.handles {
            Some(kind) => vec![kind],
            None if HandleKind::InProcess.spans(ranks).is_ok() => vec![HandleKind::InProcess],
            None => vec![HandleKind::Fabric, HandleKind::Descriptor],
        }
    }

    /// The broadcasts to try, best first.
    pub(super) fn broadcasts(self, world_size: usize) -> Vec<Broadcast> {
        match self.broadcast {
            Some(broadcast) => vec![broadcast],
            // With one peer a multicast saves no store, and a switch has only 128 such objects.
            None if world_size <= 2 => vec![Broadcast::Unicast],
            None => vec![Broadcast::Multicast, Broadcast::Unicast],
        }
    }
}

impl HandleKind {
    /// Fails if the ranks are too far apart for this kind to be worth a try.
    pub(super) fn spans(self, ranks: &[Identity]) -> Result<()> {
        let other_process = ranks.iter().position(|other| other.process != ranks[0].process);
        match (self, other_process) {
            (Self::InProcess, Some(rank)) => {
                let reason = format!("ranks 0 and {rank} are in different processes");
                Err(Error::Unavailable { reason })
            }
            (Self::Descriptor, _) => check_one_host(
                ranks,
                "only fabric handles can join: the hosts must be in one NVLink domain, run \
                 nvidia-imex, and give every rank the same IMEX channel",
            ),
            _ => Ok(()),
        }
    }
}

pub(super) fn check_host_memory(ranks: &[Identity]) -> Result<()> {
    check_one_host(ranks, "share no memory")
}

/// `obstacle` completes the words "different hosts, which".
fn check_one_host(ranks: &[Identity], obstacle: &str) -> Result<()> {
    let Some(rank) = ranks.iter().position(|other| other.boot_id != ranks[0].boot_id) else {
        return Ok(());
    };
    let hosts = format!("{} and {}", ranks[0].host_name, ranks[rank].host_name);
    let reason = format!("ranks 0 and {rank} are on different hosts ({hosts}), which {obstacle}");
    Err(Error::Unavailable { reason })
}

/// The CUDA programming guide's limit on the peers of a GPU that is on no NVSwitch.
const MAX_PEERS_WITHOUT_SWITCH: usize = 8;

/// Fails if a GPU would need more peers than it can have. NVLink peers are not counted: more than
/// eight of them imply a switch, even on a GPU that reports no multicast.
pub(super) fn check_peer_count(ranks: &[Identity], topology: &Topology) -> Result<()> {
    for (rank, me) in ranks.iter().enumerate().filter(|(_, me)| !me.has_multicast) {
        let counts = |&peer: &usize| {
            ranks[peer].gpu != me.gpu && topology.between(rank, peer) != Some(Interconnect::NvLink)
        };
        let gpus = (0..ranks.len()).filter(counts).map(|peer| ranks[peer].gpu);
        let peers = BTreeSet::from_iter(gpus).len();
        if peers > MAX_PEERS_WITHOUT_SWITCH {
            let reason = format!(
                "rank {rank} needs {peers} peer GPUs, but without an NVSwitch a GPU can have at \
                 most {MAX_PEERS_WITHOUT_SWITCH}"
            );
            return Err(Error::Unavailable { reason });
        }
    }
    Ok(())
}

/// The options that all ranks agree do not work.
#[derive(Clone, Default, derive_more::Display)]
#[display("{}", reasons.join("; "))]
pub(super) struct Declined {
    pub reasons: Vec<String>,
    /// Whether the last allocation or reservation ran out of memory on any rank.
    pub is_out_of_memory: bool,
    /// Whether a rank's self-test is still running. Nothing can then be tried or released.
    pub is_wedged: bool,
}

impl Declined {
    /// Turns a failure that every rank knows of into `None`, so that all try the next option. After
    /// any other failure the ranks are no longer in step, and set-up ends.
    pub(super) fn note<T>(
        &mut self,
        option: impl Display,
        outcome: Result<T>,
    ) -> Result<Option<T>> {
        match outcome {
            Err(error @ (Error::Setup { .. } | Error::Unavailable { .. })) if !self.is_wedged => {
                tracing::info!(way = %option, %error, "declined");
                self.reasons.push(format!("{option}: {error}"));
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    pub(super) fn give_up(&self) -> Error {
        Error::Unavailable { reason: format!("the ranks cannot share memory. Tried {self}") }
    }
}

impl Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} over {}", self.broadcast, self.handles)?;
        f.write_str(if self.kind == TransportKind::Host { ", through host memory" } else { "" })
    }
}
