//! Making communicators, from an id, from a list of devices, or by splitting one.

use std::collections::BTreeMap;
use std::sync::Arc;

use allfuse::bootstrap::{Rendezvous, UniqueId};
use allfuse::{Bootstrap, Collective, Config, DType};
use itertools::Itertools;

use crate::backend::ClientDevice;
use crate::comm::{Channel, Comm};
use crate::error::{Code, Error, PAST_ONE_HOST, Result};
use crate::group::Task;
use crate::lifetime::Lifetime;
use crate::settings;
use crate::wait::Wait;

/// Settings that load just the kernels of NCCL's collectives. No call can load one later, because
/// any call may be captured.
pub(crate) fn config() -> Result<Config> {
    use Collective::*;
    let config = DType::ALL.iter().copied().fold(Config::new(DType::F32), Config::dtype);
    let collectives = [FlatAllReduce, Reduce, ReduceScatter, AllGather, Broadcast];
    let config = collectives.into_iter().fold(config, Config::collective).plain_only();
    let config = config.messages().groups();
    let timeout = settings::timeout()?;
    // No NCCL call has wide rows, and reserving room for them would leave large worlds few blocks.
    let config = config.max_hidden(8192).issue_order().timeout(timeout).setup_timeout(timeout);
    settings::restrict_links(config)
}

/// The task that sets `new` up, with the rank and world size of `channel`.
pub(crate) fn join(
    new: Arc<Lifetime>,
    device: ClientDevice,
    config: Config,
    mut channel: Channel,
) -> Task {
    Task::SetUp(Wait::new([Arc::clone(&new)], move |is_cancelled| {
        let hosts = all_gather(&mut channel, &settings::host().to_ne_bytes(), is_cancelled)?;
        // With the variable set, this copy of the library stands in for NVIDIA's.
        if !hosts.chunks(size_of::<u64>()).all_equal() && settings::nvidias_library().is_none() {
            return Err(Error::usage(format!("the ranks differ in NCCL_HOSTID; {PAST_ONE_HOST}")));
        }
        Comm::connect(device, config, channel, is_cancelled).map(|comm| new.fill(comm))
    }))
}

/// A rank's arguments to a split: ranks of one colour form a communicator, in the order of their keys.
#[derive(Clone, Copy)]
pub(crate) struct Membership {
    pub color: i32,
    pub key: i32,
}

/// The set-up of `child` among the ranks of `parent` that have the same colour. A rank without a
/// child only answers the others.
pub(crate) fn split(
    parent: Arc<Lifetime>,
    child: Option<Arc<Lifetime>>,
    config: Config,
    mine: Membership,
) -> Result<Task> {
    let comm = parent.ready()?;
    comm.check_usable()?;
    Ok(Task::SetUp(Wait::new([parent].into_iter().chain(child.clone()), move |is_cancelled| {
        let members = gather_members(&comm, mine, is_cancelled)?;
        let Some(child) = child else { return Ok(()) };
        let rank = members.keys().take_while(|&&(_, parent)| parent != comm.rank()).count();
        let id = members.values().next().expect("this rank is a member");
        let channel = Box::new(Rendezvous::with_id(id, rank, members.len())?);
        Comm::connect(comm.device.clone(), config, channel, is_cancelled).map(|new| child.fill(new))
    })))
}

/// The ranks of this colour, by their key and their rank in `parent`. Each proposes an id, and the
/// first one's names the new communicator.
///
/// The exchange runs on the host, so it does not disturb the parent's calls.
fn gather_members(
    parent: &Comm,
    Membership { color, key }: Membership,
    is_cancelled: &dyn Fn() -> bool,
) -> Result<BTreeMap<(i32, usize), UniqueId>> {
    let mine = [&color.to_ne_bytes()[..], &key.to_ne_bytes(), UniqueId::new()?.as_bytes()].concat();
    let all = all_gather(&mut parent.channel.lock(), &mine, is_cancelled)?;
    let member = |(rank, bytes): (usize, &[u8])| {
        let (&key, id) = bytes.strip_prefix(&color.to_ne_bytes())?.split_first_chunk()?;
        Some(((i32::from_ne_bytes(key), rank), UniqueId::from_bytes(id.try_into().ok()?)))
    };
    Ok(all.chunks(mine.len()).enumerate().filter_map(member).collect())
}

fn all_gather(
    channel: &mut Channel,
    mine: &[u8],
    is_cancelled: &dyn Fn() -> bool,
) -> Result<Vec<u8>> {
    let all = channel.all_gather_unless(is_cancelled, mine, settings::timeout()?);
    all.map_err(|cause| Error::new(Code::RemoteError, cause.to_string()))
}
