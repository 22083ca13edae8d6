//! Hands memory from rank to rank, by any kind of handle.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::mailbox::Mailbox;
use super::{Group, per_process};
use crate::platform::sharing::{HandleKind, Handles, Memory, random};
use crate::{Error, Result};

/// Receives a peer's rank and that peer's memory.
pub(super) type Receive<'a> = &'a mut dyn FnMut(usize, Arc<Memory>) -> Result<()>;

const EXPORTING: &str = "exporting memory";
const IMPORTING: &str = "importing and mapping a peer's memory";

/// Offers `mine`, if any, to all peers, and calls `receive` with what each of them offers.
///
/// Returns only once every rank has received everything: until then the offer must stay alive.
pub(super) fn share(
    sharing: &dyn Handles,
    group: &mut Group,
    kind: HandleKind,
    mine: Option<&Arc<Memory>>,
    receive: Receive,
) -> Result<()> {
    match kind {
        HandleKind::InProcess => by_name(group, mine.map(offer).transpose(), find_offer, receive),
        HandleKind::Fabric => {
            let handle = mine.map(|memory| sharing.export_fabric(memory)).transpose();
            by_name(group, handle, |handle| sharing.import_fabric(handle).map(Arc::new), receive)
        }
        HandleKind::Descriptor => by_descriptor(sharing, group, mine.map(Arc::as_ref), receive),
    }
}

/// Gives every rank what rank 0 alone has `created`.
pub(super) fn share_from_rank_0(
    sharing: &dyn Handles,
    group: &mut Group,
    kind: HandleKind,
    created: Option<Arc<Memory>>,
) -> Result<Arc<Memory>> {
    let mut received = None;
    share(sharing, group, kind, created.as_ref(), &mut |_, memory| {
        received = Some(memory);
        Ok(())
    })?;
    Ok(created.or(received).expect("rank 0 has created it, and all others have received it"))
}

/// Shares memory whose handle is plain data, which the bootstrap can carry.
fn by_name<Name: serde::Serialize + serde::de::DeserializeOwned>(
    group: &mut Group,
    mine: Result<Option<Name>>,
    import: impl Fn(&Name) -> Result<Arc<Memory>>,
    receive: Receive,
) -> Result<()> {
    let names = group.exchange(EXPORTING, mine)?;
    let received = names.iter().enumerate().try_for_each(|(peer, name)| match name {
        Some(name) if peer != group.rank() => receive(peer, import(name)?),
        _ => Ok(()),
    });
    group.confirm(IMPORTING, received)
}

/// Linux counts a user's descriptors in flight against the limit on open files, often 1024.
const PEERS_PER_ROUND: usize = 8;

/// Shares memory by passing descriptors, without ever waiting on a socket.
///
/// Ranks first post, then confirm through the bootstrap that they have, and only then collect.
/// What is not in a mailbox by then is not from a peer, so a stray connection cannot stall anyone.
fn by_descriptor(
    sharing: &dyn Handles,
    group: &mut Group,
    mine: Option<&Memory>,
    receive: Receive,
) -> Result<()> {
    let (rank, world_size) = (group.rank(), group.world_size());
    let exported = mine.map(|memory| sharing.export_descriptor(memory)).transpose();
    let exported = group.confirm(EXPORTING, exported)?;
    let mailbox = group.confirm("opening a Unix socket", Mailbox::open())?;
    let peers = group.exchange("naming its socket", Ok((mailbox.address(), mine.is_some())))?;

    for distances in (1..world_size).collect::<Vec<_>>().chunks(PEERS_PER_ROUND) {
        let mut recipients = distances.iter().map(|distance| (rank + distance) % world_size);
        let posted = exported.as_ref().map_or(Ok(()), |descriptor| {
            recipients.try_for_each(|peer| peers[peer].0.post(rank, peer, descriptor.as_fd()))
        });
        group.confirm("sending a descriptor", posted)?;

        let senders = distances.iter().map(|distance| (rank + world_size - distance) % world_size);
        let collected = mailbox.collect(senders.filter(|&peer| peers[peer].1).collect());
        let received = collected.and_then(|descriptors| {
            descriptors.into_iter().try_for_each(|(peer, descriptor)| {
                receive(peer, Arc::new(sharing.import_descriptor(descriptor)?))
            })
        });
        group.confirm(IMPORTING, received)?;
    }
    Ok(())
}

/// Names memory to the other threads of this process. The name does not keep it alive.
fn offer(memory: &Arc<Memory>) -> Result<u128> {
    random().inspect(|&name| _ = per_process::get_or_insert(name, || Arc::clone(memory)))
}

fn find_offer(name: &u128) -> Result<Arc<Memory>> {
    let gone = || Error::Unavailable { reason: "the peer has withdrawn its memory".into() };
    per_process::get(*name).ok_or_else(gone)
}
