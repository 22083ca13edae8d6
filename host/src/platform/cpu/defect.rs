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
        /// The least offset in a peer's memory that it cannot read.
        from: usize,
    },
    /// A kernel whose peers' workspaces lie on their GPUs never ends.
    WedgesOnPeerAccess,
    /// Its driver fails when asked how many clusters of one size are resident.
    FailsOccupancyQuery {
        /// That size.
        cluster_size: u32,
    },
}

/// The addresses that a launch cannot read.
pub(super) struct Unreadable {
    group: Group,
    world_size: u32,
    from: u64,
}

/// Never returns if the launch wedges its GPU.
pub(super) fn hang_if_wedged(launch: &Launch) {
    while launch.program.defect == Some(Defect::WedgesOnPeerAccess) && peers_of(launch).is_some() {
        std::thread::park();
    }
}

/// The workspaces of a collective that has peer access.
fn peers_of(Launch { program, args, .. }: &Launch) -> Option<Group> {
    // SAFETY: every kernel but the harness's takes these arguments.
    let group = || unsafe { &*args.as_ptr().cast::<Args>() }.group;
    (!program.name.starts_with("harness")).then(group).filter(|group| !is_pinned(group.base))
}

impl Unreadable {
    pub(super) fn in_launch(launch: &Launch) -> Option<Self> {
        let Some(Defect::LosesPeerReads { from }) = launch.program.defect else { return None };
        let world_size = launch.program.constants.world_size;
        peers_of(launch).map(|group| Self { group, world_size, from: from as u64 })
    }

    pub(super) fn contains(&self, address: DeviceAddress) -> bool {
        let (offset, stride) =
            (address.wrapping_sub(self.group.base), u64::from(self.group.stride));
        let owner = offset / stride;
        owner < self.world_size.into()
            && owner != u64::from(self.group.rank)
            && offset % stride >= self.from
    }
}
