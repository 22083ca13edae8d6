//! Faults of real machines that an emulated GPU can be given.

use allfuse_kernels::abi::args::{Args, Group};

use super::executor::Launch;
use super::sharing::is_pinned;
use crate::DeviceAddress;

/// What is wrong with an emulated GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Defect {
    /// Its stores reach its peers, but it reads zeros from their GPUs' memory.
    LosesPeerReads {
        /// Reads of a peer's memory fail from this offset on.
        from: usize,
    },
    /// A kernel whose peers' workspaces lie on their GPUs never ends.
    WedgesOnPeerAccess,
    /// Its driver fails when asked how many clusters of one size are resident.
    FailsOccupancyQuery {
        /// The cluster size for which the query fails.
        cluster_size: u32,
    },
}

/// Never returns if the launch wedges its GPU.
pub(super) fn hang_if_wedged(launch: &Launch) {
    while launch.program.defect == Some(Defect::WedgesOnPeerAccess) && peers_of(launch).is_some() {
        std::thread::park();
    }
}

/// The ranks' workspaces, if the launch is a collective and they lie in GPU memory.
fn peers_of(Launch { program, args, .. }: &Launch) -> Option<Group> {
    // SAFETY: every kernel but the harness's takes these arguments.
    let group = || unsafe { &*args.as_ptr().cast::<Args>() }.group;
    (!program.name.starts_with("harness")).then(group).filter(|group| !is_pinned(group.base))
}

/// A test for the addresses that a launch cannot read, if there are any.
pub(super) fn unreadable_addresses(launch: &Launch) -> Option<Box<dyn Fn(DeviceAddress) -> bool>> {
    let Some(Defect::LosesPeerReads { from }) = launch.program.defect else { return None };
    let (group, world_size) = (peers_of(launch)?, launch.program.constants.world_size);
    Some(Box::new(move |address| {
        let (offset, stride) = (address.wrapping_sub(group.base), u64::from(group.stride));
        let owner = offset / stride;
        owner < world_size.into()
            && owner != u64::from(group.rank)
            && offset % stride >= from as u64
    }))
}
