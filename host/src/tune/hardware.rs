//! What a tuning is valid for.

use std::collections::BTreeSet;

use allfuse_kernels::abi::Generation;
use serde::{Deserialize, Serialize};

use crate::setup::Group;
use crate::{Arch, Broadcast, Communicator, Config, Error, Result, TransportKind};

/// All that bears on a plan's time. The kind of handle does not, so threads can tune for processes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Hardware {
    /// The distinct names of the ranks' GPUs.
    gpu: String,
    pub(super) ranks: usize,
    /// The fewest that any rank has.
    sms: u32,
    gpus: usize,
    hosts: usize,
    multicast: bool,
    /// `None` for peer access.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    transport: Option<String>,
    /// `None` unless the ranks ran older code than their GPUs can.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    arch: Option<String>,
}

impl Hardware {
    /// The same on every rank.
    pub(crate) fn of(communicator: &Communicator, group: &mut Group) -> Result<Self> {
        let platform = &communicator.device().0;
        let names = group.exchange("naming its GPU", Ok(platform.name().to_owned()))?;
        let places = group.identities(&*platform.sharing())?;
        let generations = group.exchange("naming its generation", Ok(platform.generation().0))?;
        let arch = communicator.arch();
        let is_older = generations.into_iter().all(|own| arch < Arch::of(Generation(own)));
        let kind = communicator.transport().kind;
        // Each emulated rank is a device of its own.
        let gpus = places.iter().enumerate().map(|(rank, place)| place.gpu.ok_or(rank));
        Ok(Self {
            gpu: Vec::from_iter(BTreeSet::from_iter(names)).join(" + "),
            ranks: group.world_size(),
            sms: communicator.limits().sm_count,
            gpus: BTreeSet::from_iter(gpus).len(),
            hosts: BTreeSet::from_iter(places.iter().map(|place| &place.boot_id)).len(),
            multicast: communicator.transport().broadcast == Broadcast::Multicast,
            transport: (kind != TransportKind::Peer).then(|| kind.to_string()),
            arch: is_older.then(|| arch.to_string()),
        })
    }

    /// Names a value that no hardware has.
    pub(super) fn check(&self) -> Result<(), String> {
        check_name("transport", &self.transport, &[TransportKind::Host])?;
        check_name("arch", &self.arch, Arch::ALL)?;
        let Self { ranks, sms, gpus, hosts, .. } = *self;
        let counts = [
            ("ranks", ranks, Config::MAX_WORLD_SIZE),
            ("gpus", gpus, ranks),
            ("hosts", hosts, gpus),
        ];
        match counts.into_iter().find(|&(_, count, most)| !(1..=most).contains(&count)) {
            Some((key, count, most)) => Err(format!("`{key}` is {count}; it must be 1 to {most}")),
            None if sms == 0 => Err("`sms` is 0; it must be at least 1".into()),
            None => Ok(()),
        }
    }

    /// Names the first way in which a tuning's hardware differs from this.
    pub(crate) fn accept(&self, tuned: &Self) -> Result<()> {
        // A stored tuning of two ranks may name multicast that their plans never used.
        let multicast = tuned.multicast && (tuned.ranks > 2 || self.multicast);
        let tuned = Self { multicast, ..tuned.clone() };
        let mut pairs = self.properties().into_iter().zip(tuned.properties());
        match pairs.find(|(found, tuned)| found != tuned) {
            Some(((property, found), (_, tuned))) => {
                Err(Error::ForeignTuning { property, tuned, found })
            }
            None => Ok(()),
        }
    }

    fn properties(&self) -> [(&'static str, String); 8] {
        let Self { gpu, ranks, sms, gpus, hosts, multicast, transport, arch } = self;
        let broadcast = if *multicast { Broadcast::Multicast } else { Broadcast::Unicast };
        [
            ("GPU", gpu.clone()),
            ("world size", ranks.to_string()),
            ("number of GPUs", gpus.to_string()),
            ("number of hosts", hosts.to_string()),
            ("number of SMs a rank", sms.to_string()),
            // These two decide whether there is multicast.
            ("transport", transport.clone().unwrap_or_else(|| TransportKind::Peer.to_string())),
            ("generation", arch.clone().unwrap_or_else(|| "the GPU's own".into())),
            ("broadcast", broadcast.to_string()),
        ]
    }
}

fn check_name(key: &str, name: &Option<String>, known: &[impl ToString]) -> Result<(), String> {
    let known: Vec<_> = known.iter().map(ToString::to_string).collect();
    match name {
        Some(name) if !known.contains(name) => {
            Err(format!("`{key}` is {name:?}; it must be left out, or be {}", known.join(" or ")))
        }
        _ => Ok(()),
    }
}
