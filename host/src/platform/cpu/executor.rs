//! Kernels and launches of the CPU back end. The crate `allfuse-emulator` runs their threads.

use std::sync::Arc;

use allfuse_emulator::{Entry, Host, Stacks};
use allfuse_kernels::abi::Constants;
use allfuse_kernels::abi::args::{Args, Group};

use super::sharing::is_pinned;
use super::{Defect, multicast_members};
use crate::DeviceAddress;
use crate::platform::{Arguments, LaunchShape};

/// A loaded kernel.
#[derive(Clone)]
pub(crate) struct Program {
    pub name: Arc<str>,
    pub constants: Constants,
    pub(super) defect: Option<Defect>,
    entry: Entry,
}

impl Program {
    pub(super) fn find(name: &str, constants: Constants, defect: Option<Defect>) -> Option<Self> {
        Some(Self { name: name.into(), constants, defect, entry: allfuse_emulator::find(name)? })
    }
}

/// A kernel with arguments that are valid whenever it runs.
#[derive(Clone, derive_more::Debug)]
#[debug("{} on {shape:?}", program.name)]
pub(crate) struct Launch {
    pub program: Program,
    pub shape: LaunchShape,
    pub args: Arc<dyn Arguments>,
}

impl Launch {
    pub(super) fn threads(&self) -> usize {
        (self.shape.clusters * self.shape.cluster_size * self.shape.block_threads) as usize
    }

    fn emulated(&self) -> allfuse_emulator::Launch {
        let Program { entry, constants, .. } = self.program;
        let LaunchShape { clusters, cluster_size, block_threads, .. } = self.shape;
        let args = Arc::clone(&self.args);
        allfuse_emulator::Launch { entry, constants, clusters, cluster_size, block_threads, args }
    }

    /// Runs the launch to its end. Every block is resident, as the planner has verified.
    pub(super) fn run(&self, stacks: &Stacks) -> Result<(), String> {
        hang_if_wedged(self);
        let host = Host { multicast_members, is_unreadable: unreadable_addresses(self) };
        // SAFETY: only `Kernel::launch` makes a launch, and its caller answers for the arguments.
        unsafe { allfuse_emulator::run(&self.emulated(), host, stacks) }
            .map_err(|cause| format!("{self:?}: {cause}"))
    }
}

/// Never returns if the launch wedges its GPU.
fn hang_if_wedged(launch: &Launch) {
    while launch.program.defect == Some(Defect::WedgesOnPeerAccess) && peers_of(launch).is_some() {
        std::thread::park();
    }
}

/// The ranks' workspaces, if the launch is a collective and they lie in GPU memory.
fn peers_of(Launch { program, args, .. }: &Launch) -> Option<Group> {
    // SAFETY: every kernel but the harness's takes these arguments.
    let group = || unsafe { &*Arc::as_ptr(args).cast::<Args>() }.group;
    (!program.name.starts_with("harness")).then(group).filter(|group| !is_pinned(group.base))
}

/// A test for the addresses that a launch cannot read, if there are any.
fn unreadable_addresses(launch: &Launch) -> Option<Box<dyn Fn(DeviceAddress) -> bool>> {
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

#[cfg(test)]
impl From<Launch> for allfuse_verifier::model::stepper::Kernel {
    fn from(launch: Launch) -> Self {
        let is_admission = &*launch.program.name == allfuse_kernels::collective::ADMISSION;
        let cluster_sms = if is_admission { 0 } else { launch.shape.cluster_size };
        Self { launch: launch.emulated(), pdl: launch.shape.pdl, cluster_sms }
    }
}
