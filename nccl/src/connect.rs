//! Making communicators, from an id, from a list of devices, or by splitting one.

use std::sync::Arc;

use allfuse::bootstrap::{Rendezvous, UniqueId};
use allfuse::{Bootstrap, Collective, Config, DType};

use crate::backend::Place;
use crate::comm::{Channel, Comm};
use crate::error::{Code, Error, Result};
use crate::group::Task;
use crate::lifetime::Lifetime;
use crate::settings;
use crate::wait::Wait;

/// Loads what NCCL's collectives need, and nothing else. A call may be captured, so none can load.
pub(crate) fn config() -> Result<Config> {
    use Collective::*;
    let config = DType::ALL.iter().copied().fold(Config::new(DType::F32), Config::dtype);
    let collectives = [FlatAllReduce, Reduce, ReduceScatter, AllGather, Broadcast];
    let config = collectives.into_iter().fold(config, Config::collective).plain_only();
    let timeout = settings::timeout()?;
    // No call has wide rows, and room for them would leave many ranks few blocks.
    let config = config.max_hidden(8192).issue_order().timeout(timeout).setup_timeout(timeout);
    settings::restrict_links(config)
}

/// The set-up of `new` as the rank that `channel` is.
pub(crate) fn join(
    new: Arc<Lifetime>,
    place: Arc<dyn Place>,
    config: Config,
    channel: Channel,
) -> Task {
    Task::Meeting(Wait::new([Arc::clone(&new)], move |is_cancelled| {
        Comm::connect(place, config, channel, is_cancelled).map(|comm| new.fill(comm))
    }))
}

/// Which new communicator a rank wants to be in, and where.
#[derive(Clone, Copy)]
pub(crate) struct Wish {
    pub color: i32,
    pub key: i32,
}

/// The set-up of `child` among the ranks of `parent` that wish for the same colour. A rank without
/// a child only answers the others.
pub(crate) fn split(
    parent: Arc<Lifetime>,
    child: Option<Arc<Lifetime>>,
    config: Config,
    wish: Wish,
) -> Result<Task> {
    let comm = parent.ready()?;
    comm.check_usable()?;
    Ok(Task::Meeting(Wait::new([parent].into_iter().chain(child.clone()), move |is_cancelled| {
        let mut members = gather(&comm, wish, is_cancelled)?;
        let Some(child) = child else { return Ok(()) };
        members.retain(|it| it.wish.color == wish.color);
        members.sort_by_key(|it| (it.wish.key, it.parent_rank));
        let rank = members.iter().take_while(|it| it.parent_rank != comm.rank()).count();
        let channel = Box::new(Rendezvous::with_id(&members[0].id, rank, members.len())?);
        Comm::connect(Arc::clone(&comm.place), config, channel, is_cancelled)
            .map(|it| child.fill(it))
    })))
}

struct Member {
    parent_rank: usize,
    wish: Wish,
    /// The one that its new communicator takes, should it come first there.
    id: UniqueId,
}

/// It goes over the host, so the parent's calls are not disturbed.
fn gather(
    parent: &Comm,
    Wish { color, key }: Wish,
    is_cancelled: &dyn Fn() -> bool,
) -> Result<Vec<Member>> {
    let mine = [&color.to_ne_bytes()[..], &key.to_ne_bytes(), UniqueId::new()?.as_bytes()].concat();
    let all = parent.channel.lock().all_gather_unless(is_cancelled, &mine, settings::timeout()?);
    let all = all.map_err(|cause| Error::new(Code::RemoteError, cause.to_string()))?;
    let member = |(parent_rank, bytes): (usize, &[u8])| {
        let (&color, rest) = bytes.split_first_chunk()?;
        let (&key, id) = rest.split_first_chunk()?;
        let wish = Wish { color: i32::from_ne_bytes(color), key: i32::from_ne_bytes(key) };
        Some(Member { parent_rank, wish, id: UniqueId::from_bytes(id.try_into().ok()?) })
    };
    Ok(all.chunks(mine.len()).enumerate().filter_map(member).collect())
}
