//! Making and ending communicators.

use std::sync::Arc;

use allfuse::Config;
use allfuse::bootstrap::{Rendezvous, Threads, UniqueId};

use super::config::{self, NcclConfig};
use super::{Out, index};
use crate::backend::ClientDevice;
use crate::connect::{self, Membership};
use crate::error::{Code, Error, Result};
use crate::group::{self, Task};
use crate::handles::Handle;
use crate::lifetime::{Lifetime, Mode};
use crate::settings;
use crate::wait::Wait;

const SPLIT_NOCOLOR: i32 = -1;

/// `ncclUniqueId`.
#[repr(C)]
struct Id([u8; 128]);

export! {
    fn ncclGetUniqueId(id: Out<Id>) {
        settings::refuse_comm_id()?;
        id.set("uniqueId", Id(*UniqueId::new()?.as_bytes())).map(drop)
    }

    fn ncclCommInitRank(comm: Out<Handle>, ranks: i32, id: Id, rank: i32) {
        // SAFETY: the config is null.
        create(comm, unsafe { init_rank(ranks, id, rank, std::ptr::null()) })
    }

    fn ncclCommInitRankConfig(
        comm: Out<Handle>, ranks: i32, id: Id, rank: i32, config: *const NcclConfig,
    ) {
        // SAFETY: the caller's promise.
        create(comm, unsafe { init_rank(ranks, id, rank, config) })
    }

    fn ncclCommInitAll(comms: *mut Handle, ranks: i32, ordinals: *const i32) {
        // SAFETY: the caller's promise.
        unsafe { init_all(comms, ranks, ordinals) }
    }

    fn ncclCommSplit(
        comm: Handle, color: i32, key: i32, child: Out<Handle>, config: *const NcclConfig,
    ) {
        // SAFETY: the caller's promise.
        create(child, unsafe { split(comm, Membership { color, key }, config) })
    }

    fn ncclCommFinalize(comm: Handle) {
        if comm == Handle::NULL {
            return Ok(());
        }
        group::submit(comm.lifetime().and_then(|lifetime| {
            let comm = lifetime.ready()?;
            Ok(Task::Finalize(Wait::new([lifetime], move |is_cancelled| comm.finalize(is_cancelled))))
        }))
    }

    fn ncclCommDestroy(comm: Handle) {
        if comm == Handle::NULL {
            return Ok(());
        }
        group::submit(Ok(Task::Destroy(comm.lifetime()?)))?;
        // The handle outlives the wait, so that another thread can abort it meanwhile.
        comm.release().map(drop).or(Ok(()))
    }

    fn ncclCommAbort(comm: Handle) {
        if comm == Handle::NULL {
            return Ok(());
        }
        let lifetime = comm.release()?;
        lifetime.abort();
        group::submit(Ok(Task::Destroy(lifetime)))
    }
}

/// A set-up, and the communicator that it is for, if any.
type SetUp = (Task, Option<Arc<Lifetime>>);

/// Hands out a new handle, and submits its set-up. A failure that is known at once leaves null.
fn create(comm: Out<Handle>, set_up: Result<SetUp>) -> Result<()> {
    let comm = comm.set("comm", Handle::NULL).or_else(refuse)?;
    let (task, new) = set_up.or_else(refuse)?;
    *comm = new.as_ref().map_or(Handle::NULL, Handle::of);
    let outcome = group::submit(Ok(task));
    if outcome.as_ref().is_err_and(|error| error.code != Code::InProgress) {
        withdraw(comm);
    }
    outcome
}

/// # Safety
/// As for [`config::apply`].
unsafe fn init_rank(ranks: i32, Id(id): Id, rank: i32, nccl: *const NcclConfig) -> Result<SetUp> {
    settings::refuse_comm_id()?;
    // SAFETY: the caller's promise.
    let (config, mode) = unsafe { config::apply(nccl, connect::config()?, Mode::Blocking) }?;
    let ranks = world_size("nranks", ranks)?;
    let rank = index("rank", rank, ranks)?;
    let channel = Box::new(Rendezvous::with_id(&UniqueId::from_bytes(id), rank, ranks)?);
    let new = Lifetime::new(mode);
    Ok((connect::join(Arc::clone(&new), ClientDevice::current()?, config, channel), Some(new)))
}

/// # Safety
/// As for [`config::apply`].
unsafe fn split(parent: Handle, member: Membership, nccl: *const NcclConfig) -> Result<SetUp> {
    let parent = parent.lifetime()?;
    // SAFETY: the caller's promise.
    let (config, mode) =
        unsafe { config::apply(nccl, parent.ready()?.config.clone(), parent.mode) }?;
    let child = (member.color != SPLIT_NOCOLOR).then(|| Lifetime::new(mode));
    Ok((connect::split(parent, child.clone(), config, member)?, child))
}

/// # Safety
/// Each pointer is null, or has room for `ranks` elements.
unsafe fn init_all(comms: *mut Handle, ranks: i32, ordinals: *const i32) -> Result<()> {
    let ranks = world_size("ndev", ranks).or_else(refuse)?;
    if comms.is_null() {
        return refuse(Error::argument("`comm` is null"));
    }
    // SAFETY: the caller's promise, and all zeros are null handles.
    let comms = unsafe {
        comms.write_bytes(0, ranks);
        std::slice::from_raw_parts_mut(comms, ranks)
    };
    let device = |rank: usize| {
        // SAFETY: the caller's promise.
        let listed = (!ordinals.is_null()).then(|| unsafe { *ordinals.add(rank) });
        match listed.unwrap_or(rank as i32) {
            ordinal @ 0.. => ClientDevice::numbered(ordinal),
            ordinal => Err(Error::argument(format!("`devlist` names device {ordinal}"))),
        }
    };
    let devices = (0..ranks).map(device).collect::<Result<Vec<_>>>().or_else(refuse)?;
    let config = connect::config().or_else(refuse)?;
    let mut submitted = Ok(());
    group::start();
    for ((comm, device), channel) in comms.iter_mut().zip(devices).zip(Threads::group(ranks)) {
        let new = Lifetime::new(Mode::Blocking);
        *comm = Handle::of(&new);
        let task = connect::join(new, device, config.clone(), Box::new(channel));
        submitted = submitted.and(group::submit(Ok(task)));
    }
    submitted.and(group::end()).inspect_err(|_| comms.iter_mut().for_each(withdraw))
}

fn world_size(name: &str, ranks: i32) -> Result<usize> {
    let most = Config::MAX_WORLD_SIZE;
    let count = usize::try_from(ranks).ok().filter(|count| (1..=most).contains(count));
    count.ok_or_else(|| Error::argument(format!("`{name}` is {ranks}; it must be 1 to {most}")))
}

/// Returns the error, and fails the open group with it too.
fn refuse<T>(error: Error) -> Result<T> {
    group::submit(Err(error.clone())).and(Err(error))
}

fn withdraw(comm: &mut Handle) {
    let _ = std::mem::replace(comm, Handle::NULL).release();
}
