//! Making communicators when NVIDIA's NCCL is loaded. See [`crate::adopt`].

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use allfuse::Config;

use super::Out;
use super::config::{self, NcclConfig};
use crate::adopt::Adoption;
use crate::connect;
use crate::error::{Code, Result};
use crate::group::{self, Task};
use crate::handles::Handle;
use crate::lifetime::{Lifetime, Mode};
use crate::nvidia::{Nvidia, call};
use crate::wait::Wait;

/// Has `init` make NCCL's communicator, and submits its adoption.
///
/// # Safety
/// As for [`config::apply`].
pub(super) unsafe fn create(
    nvidia: &'static Nvidia,
    comm: Out<Handle>,
    nccl: *const NcclConfig,
    init: impl FnOnce(*mut Handle) -> Result<()>,
) -> Result<()> {
    let comm = comm.set("comm", Handle::NULL)?;
    // SAFETY: the caller's promise.
    let (config, mode) = unsafe { config::apply(nccl, connect::config()?, Mode::Blocking) }?;
    has_begun(init(comm))?;
    adopt(nvidia, *comm, config, mode)
}

/// Submits the adoption of a communicator that NCCL has made, or is making.
pub(super) fn adopt(
    nvidia: &'static Nvidia,
    handle: Handle,
    config: Config,
    mode: Mode,
) -> Result<()> {
    let lifetime = Lifetime::new(mode);
    handle.stand_for(&lifetime);
    group::submit(Ok(Task::SetUp(Wait::new([Arc::clone(&lifetime)], move |is_cancelled| {
        Adoption { nvidia, handle, lifetime: &lifetime, is_cancelled }.run(config)
    }))))
}

/// Has NCCL split `comm`, and submits the adoption of the child.
///
/// # Safety
/// As NCCL demands. So `child` stays valid until the split has ended.
pub(super) unsafe fn split(
    nvidia: &'static Nvidia,
    comm: Handle,
    [color, key]: [i32; 2],
    child: Out<Handle>,
    nccl: *const NcclConfig,
) -> Result<()> {
    let parent = comm.lifetime()?;
    let inherited = parent.comm().map_or_else(connect::config, |comm| Ok(comm.config.clone()))?;
    // SAFETY: the caller's promise.
    let (config, mode) = unsafe { config::apply(nccl, inherited, parent.mode) }?;
    // SAFETY: a handle is one word, and the caller's promise.
    let clients: &'static AtomicUsize = unsafe {
        AtomicUsize::from_ptr(std::ptr::from_mut(child.set("newcomm", Handle::NULL)?).cast())
    };
    // NCCL writes the child's handle at the end of the split, when the client must not see it yet. The
    // word is leaked, since after an abort nothing says when that is.
    let nccls: &'static AtomicUsize = Box::leak(Box::default());
    // SAFETY: the caller's promise.
    has_begun(unsafe { call!(nvidia, ncclCommSplit(comm, color, key, nccls.as_ptr(), nccl)) })?;
    let lifetime = Lifetime::new(mode);
    let concerned = [Arc::clone(&parent), Arc::clone(&lifetime)];
    group::submit(Ok(Task::SetUp(Wait::new(concerned, move |is_cancelled| {
        Adoption { nvidia, handle: comm, lifetime: &parent, is_cancelled }.settle()?;
        // Acquire: pairs with the store by NCCL's thread.
        let handle = Handle(nccls.load(Ordering::Acquire));
        if handle == Handle::NULL {
            return Ok(());
        }
        handle.stand_for(&lifetime);
        // Release: pairs with the load of a client that polls its handle.
        clients.store(handle.0, Ordering::Release);
        Adoption { nvidia, handle, lifetime: &lifetime, is_cancelled }.run(config)
    }))))
}

/// Takes `ncclInProgress` for a success.
pub(super) fn has_begun(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| if error.code == Code::InProgress { Ok(()) } else { Err(error) })
}
