//! Making and ending communicators.

use std::ptr::null;
use std::sync::Arc;

use allfuse::Config;
use allfuse::bootstrap::{Rendezvous, Threads, UniqueId};

use super::config::{self, NcclConfig};
use super::{Out, index, twins};
use crate::backend::ClientDevice;
use crate::connect::{self, Membership};
use crate::error::{Code, Error, Result};
use crate::group::{self, Task};
use crate::handles::Handle;
use crate::lifetime::{Lifetime, Mode};
use crate::nvidia::{self, call};
use crate::settings;
use crate::wait::Wait;

const SPLIT_NOCOLOR: i32 = -1;

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Id([u8; 128]);

export! {
    fn ncclGetUniqueId(id: Out<Id>) [Handle::NULL] {
        nvidia::library()?;
        settings::refuse_comm_id()?;
        id.set("uniqueId", Id(*UniqueId::new()?.as_bytes())).map(drop)
    }

    fn ncclCommInitRank(comm: Out<Handle>, ranks: i32, id: Id, rank: i32) {
        // SAFETY: the config is null.
        unsafe {
            let Some(nvidia) = nvidia::library()? else { return create(comm, init_rank(ranks, id, rank, null())) };
            twins::create(nvidia, comm, null(), |new| call!(nvidia, ncclCommInitRank(new, ranks, id, rank)))
        }
    }

    fn ncclCommInitRankConfig(
        comm: Out<Handle>, ranks: i32, id: Id, rank: i32, config: *const NcclConfig,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let Some(nvidia) = nvidia::library()? else { return create(comm, init_rank(ranks, id, rank, config)) };
            let init = |new| call!(nvidia, ncclCommInitRankConfig(new, ranks, id, rank, config));
            twins::create(nvidia, comm, config, init)
        }
    }

    // Further ids only spread the load of NCCL's set-up, so the first is enough.
    fn ncclCommInitRankScalable(
        comm: Out<Handle>, ranks: i32, rank: i32, count: i32, ids: *const Id, config: *const NcclConfig,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let Some(nvidia) = nvidia::library()? else {
                let first = ids.as_ref().filter(|_| count > 0).ok_or_else(|| Error::argument("there is no id"));
                return create(comm, first.and_then(|&id| init_rank(ranks, id, rank, config)));
            };
            let init = |new| call!(nvidia, ncclCommInitRankScalable(new, ranks, rank, count, ids, config));
            twins::create(nvidia, comm, config, init)
        }
    }

    fn ncclCommInitAll(comms: *mut Handle, ranks: i32, ordinals: *const i32) {
        // SAFETY: the caller's promise.
        unsafe {
            let Some(nvidia) = nvidia::library()? else { return init_all(comms, ranks, ordinals) };
            let config = connect::config()?;
            call!(nvidia, ncclCommInitAll(comms, ranks, ordinals))?;
            group::start();
            let adopt = |rank| twins::adopt(nvidia, *comms.add(rank), config.clone(), Mode::Blocking);
            (0..ranks as usize).try_for_each(adopt).and(group::end())
        }
    }

    fn ncclCommSplit(
        comm: Handle, color: i32, key: i32, child: Out<Handle>, config: *const NcclConfig,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match nvidia::loaded() {
                None => create(child, split(comm, Membership { color, key }, config)),
                Some(nvidia) if comm.lifetime().is_ok() => twins::split(nvidia, comm, [color, key], child, config),
                // The result of a shrink or a grow is NCCL's alone, and so are its children.
                Some(nvidia) => call!(nvidia, ncclCommSplit(comm, color, key, child, config)),
            }
        }
    }

    fn ncclCommFinalize(comm: Handle) [comm] {
        if comm == Handle::NULL {
            return Ok(());
        }
        let lifetime = comm.lifetime().or_else(refuse)?;
        let ours = group::submit(lifetime.ready().map(|comm| {
            Task::Finalize(Wait::new([Arc::clone(&lifetime)], move |is_cancelled| comm.finalize(is_cancelled)))
        }));
        // An abort that has ended the wait has freed NVIDIA's communicator too.
        let nvidia = nvidia::loaded().filter(|_| !lifetime.is_aborted());
        // SAFETY: if that library is loaded, the handle is one of its own.
        ours.and(nvidia.map_or(Ok(()), |nvidia| unsafe { call!(nvidia, ncclCommFinalize(comm)) }))
    }

    fn ncclCommDestroy(comm: Handle) {
        let Some(nvidia) = nvidia::loaded() else { return destroy(comm) };
        // allfuse may not know the handle.
        let lifetime = comm.lifetime();
        let _ = destroy(comm);
        if lifetime.is_ok_and(|lifetime| lifetime.is_aborted()) {
            return Ok(());
        }
        // SAFETY: the caller's promise, and no abort has freed the handle meanwhile.
        unsafe { call!(nvidia, ncclCommDestroy(comm)) }
    }

    fn ncclCommAbort(comm: Handle) {
        if comm == Handle::NULL {
            return Ok(());
        }
        let lifetime = comm.release().inspect(|lifetime| lifetime.abort());
        let Some(nvidia) = nvidia::loaded() else { return group::submit(Ok(Task::Destroy(lifetime?))) };
        // An adoption that takes this lock afterwards sees the abort, and leaves the handle alone.
        lifetime.iter().for_each(|lifetime| drop(lifetime.nvidias_handle.lock()));
        // SAFETY: the caller's promise.
        let theirs = unsafe { call!(nvidia, ncclCommAbort(comm)) };
        theirs.and(lifetime.map_or(Ok(()), |lifetime| group::submit(Ok(Task::Destroy(lifetime)))))
    }
}

fn destroy(comm: Handle) -> Result<()> {
    if comm == Handle::NULL {
        return Ok(());
    }
    let destroyed = group::submit(Ok(Task::Destroy(comm.lifetime()?)));
    // The handle outlives the wait, so that another thread can abort it meanwhile.
    let _ = comm.release();
    destroyed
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
