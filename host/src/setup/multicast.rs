//! Sets up the multicast object in the driver's order: create, share, join, bind, map.

use std::sync::Arc;

use super::bindings::Bindings;
use super::{Group, handles};
use crate::platform::sharing::{HandleKind, Held, Identity, Memory, Sharing, Window};
use crate::{Arch, Error, Result};

/// A mapped multicast object. The fields are in the order in which they must be released.
pub(super) struct Multicast {
    mapping: Held<()>,
    pub bindings: Arc<Bindings>,
}

/// The granularity that multicast between these ranks needs.
pub(super) fn granularity(
    sharing: &dyn Sharing,
    group: &mut Group,
    ranks: &[Identity],
    bytes: usize,
    arch: Arch,
) -> Result<usize> {
    if !arch.generation().has_multicast() {
        let reason = format!("the ranks run code for {arch}, and it needs {}", Arch::Sm90);
        return Err(Error::Unavailable { reason });
    }
    for (rank, identity) in ranks.iter().enumerate() {
        if let Some(other) = ranks[..rank].iter().position(|other| other.shares_gpu_with(identity))
        {
            let reason = format!("ranks {other} and {rank} share a GPU");
            return Err(Error::Unavailable { reason });
        }
    }
    let mine = sharing.multicast_granularity(ranks.len(), bytes);
    Ok(group.exchange("asking for multicast", mine)?.into_iter().fold(1, usize::max))
}

impl Multicast {
    /// Makes a store at `address` reach every rank's memory in `members`, of which `own` is ours.
    ///
    /// Binding and mapping block without a limit until every device has joined, which is why each
    /// step is confirmed by all before anyone takes the next.
    ///
    /// # Safety
    /// `address` must start an unmapped reservation of `members.stride` bytes. The reservation and
    /// `members` must outlive the result.
    pub(super) unsafe fn attach(
        sharing: &dyn Sharing,
        group: &mut Group,
        kind: HandleKind,
        own: &Arc<Memory>,
        members: Window,
        address: u64,
    ) -> Result<Self> {
        let (devices, bytes) = (group.world_size(), members.stride as usize);
        let created = (group.rank() == 0).then(|| sharing.create_multicast(devices, bytes, kind));
        let created = group.confirm("creating the multicast object", created.transpose())?;
        let object = handles::share_from_rank_0(sharing, group, kind, created.map(Arc::new))?;

        group.confirm("joining the multicast team", sharing.join_multicast(&object))?;
        // SAFETY: `object` is dropped after the binding, both here and in `Bindings`.
        let binding = unsafe { sharing.bind(&object, own, bytes) };
        let binding = group.confirm("binding memory to the multicast object", binding)?;
        // SAFETY: the caller's promise.
        let mapping = unsafe { sharing.map_multicast(&object, address, members) };
        let mapping = group.confirm("mapping the multicast object", mapping)?;
        Ok(Self { mapping, bindings: Bindings::join(object, devices, binding, own) })
    }

    /// Unmaps the object. The last rank of the process also releases the bindings.
    pub(super) fn release(self) -> Result<()> {
        self.mapping.release()?;
        Arc::into_inner(self.bindings).map_or(Ok(()), |mut bindings| bindings.release())
    }
}
