//! Ranks that are processes of one host.
//!
//! Every rank listens under the group's name and its own rank, and connects to the ranks below it.
//! With a link between each two ranks there is no leader, and each sees for itself who is missing.

use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::link::{End, Hello, Link, Message};
use super::socket::{self, Listener};
use super::{Bootstrap, BoxError, UniqueId, cancelled, check_rank, no_answer};
use crate::config::check_world_size;
use crate::deadline::Deadline;
use crate::{Error, Result};

/// How often to look for a rank that has not started yet.
const RETRY_INTERVAL: Duration = Duration::from_millis(5);
/// The most connections to keep that have not sent their rank yet. Beyond it the oldest is dropped.
const MAX_UNIDENTIFIED: usize = 128;
/// Advice for a rank that never connected: a socket in another network namespace looks absent.
const NEVER_LINKED: &str = "; if that rank is running, it is likely in another network namespace, \
    as in another container or pod, or belongs to another user";

/// A bootstrap for processes of one user on one host, which find one another by a name.
///
/// Ranks create no file and open no port, so a crash leaves nothing behind. Containers must
/// share a network namespace. A rank that exits makes the others' set-up fail at once, by name.
///
/// ```
/// # use allfuse::bootstrap::Rendezvous;
/// # let (job, rank, world_size) = (std::process::id(), 0, 2);
/// let bootstrap = Rendezvous::join(&format!("job-{job}/tensor-parallel-0"), rank, world_size)?;
/// # Ok::<(), allfuse::Error>(())
/// ```
#[derive(Debug)]
pub struct Rendezvous {
    name: String,
    me: Hello,
    /// Closed once all ranks are linked, which frees the name for another group.
    listener: Option<Listener>,
    unidentified: VecDeque<Link>,
    peers: BTreeMap<usize, Link>,
    failure: Option<String>,
}

impl Rendezvous {
    /// Joins the group called `name` as `rank`, without waiting for the others.
    ///
    /// The name is any text that no other group of this user is connecting under at the same time.
    ///
    /// # Errors
    /// If `rank` or `world_size` is out of range, or another process has joined as that rank.
    pub fn join(name: &str, rank: usize, world_size: usize) -> Result<Self> {
        check_world_size(world_size)?;
        check_rank(rank, world_size)?;
        let listener = Listener::bind(&socket_name(name, rank)).map_err(|error| {
            let cause = match error.kind() {
                ErrorKind::AddrInUse => {
                    format!("another process is already rank {rank} of {name:?}").into()
                }
                _ => error.into(),
            };
            Error::Bootstrap { step: "joining the rendezvous", cause }
        })?;
        let (unidentified, peers, failure) = Default::default();
        let me = Hello { rank, world_size };
        Ok(Self { name: name.into(), me, listener: Some(listener), unidentified, peers, failure })
    }

    /// As [`join`](Self::join), for the group that `id` names. Ranks may be threads or processes.
    ///
    /// # Errors
    /// Also [`Error::ForeignId`], if the id is from another host or another library.
    pub fn with_id(id: &UniqueId, rank: usize, world_size: usize) -> Result<Self> {
        Self::join(&id.local_name()?, rank, world_size)
    }

    fn try_all_gather(
        &mut self,
        is_cancelled: &dyn Fn() -> bool,
        mine: &[u8],
        timeout: Duration,
    ) -> Result<Vec<u8>, BoxError> {
        let deadline = &mut Deadline::after(timeout);
        if self.listener.is_some() {
            self.wait_for_all(deadline, timeout, is_cancelled, |link| link.end.is_none())?;
            self.listener = None;
            self.unidentified.clear();
        }
        self.peers.values_mut().for_each(|link| link.send(&Message::Data(mine)));
        self.wait_for_all(deadline, timeout, is_cancelled, |link| {
            !link.data.is_empty() && link.is_flushed()
        })?;
        let mut all: Vec<_> =
            self.peers.values_mut().filter_map(|link| link.data.pop_front()).collect();
        all.insert(self.me.rank, mine.to_vec());
        Ok(all.concat())
    }

    /// Returns when every peer has a link that is `ready`; fails when one never will.
    fn wait_for_all(
        &mut self,
        deadline: &mut Deadline,
        timeout: Duration,
        is_cancelled: &dyn Fn() -> bool,
        ready: impl Fn(&Link) -> bool,
    ) -> Result<(), BoxError> {
        let Hello { rank: me, world_size } = self.me;
        loop {
            if is_cancelled() {
                return Err(cancelled(me).into());
            }
            self.link_up()?;
            self.peers.values_mut().for_each(Link::pump);
            for (rank, link) in self.peers.iter().filter(|(_, link)| !ready(link)) {
                match &link.end {
                    Some(End::Abort(cause)) => return Err(cause.as_str().into()),
                    Some(End::Lost) => return Err(format!("rank {rank} has left").into()),
                    None => {}
                }
            }
            let mut missing = (0..world_size)
                .filter(|&rank| rank != me && !self.peers.get(&rank).is_some_and(&ready))
                .peekable();
            if missing.peek().is_none() {
                return Ok(());
            }
            let Some(wait) = deadline.next_wait() else {
                let advice = if self.peers.len() + 1 < world_size { NEVER_LINKED } else { "" };
                return Err(
                    format!("{} at {:?}{advice}", no_answer(missing, timeout), self.name).into()
                );
            };
            self.sleep(wait)?;
        }
    }

    /// Connects to the lower ranks that have started, and accepts connections from the higher ones.
    fn link_up(&mut self) -> Result<(), BoxError> {
        let Some(listener) = &self.listener else { return Ok(()) };
        for rank in 0..self.me.rank {
            if self.peers.contains_key(&rank) {
                continue;
            }
            match socket::connect(&socket_name(&self.name, rank)) {
                Ok(stream) => drop(self.peers.insert(rank, Link::connected(stream, self.me))),
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::ConnectionRefused | ErrorKind::WouldBlock
                    ) => {}
                Err(error) => return Err(format!("cannot reach rank {rank}: {error}").into()),
            }
        }
        for stream in std::iter::from_fn(|| listener.accept().transpose()).take(MAX_UNIDENTIFIED) {
            self.unidentified.push_back(Link::accepted(stream?));
        }
        for _ in 0..self.unidentified.len() {
            let Some(mut link) = self.unidentified.pop_front() else { break };
            link.pump();
            match link.hello {
                Some(hello) => self.admit(hello, link)?,
                None if link.end.is_none() && self.unidentified.len() < MAX_UNIDENTIFIED => {
                    self.unidentified.push_back(link)
                }
                None => tracing::warn!("ignored a stray connection"),
            }
        }
        Ok(())
    }

    fn admit(&mut self, Hello { rank, world_size }: Hello, mut link: Link) -> Result<(), BoxError> {
        let Hello { rank: me, world_size: mine } = self.me;
        if world_size != mine {
            let cause = format!(
                "ranks disagree on the world size: rank {me} has {mine}, rank {rank} has {world_size}"
            );
            link.send(&Message::Abort(&cause));
            return Err(cause.into());
        }
        if (me + 1..mine).contains(&rank) {
            self.peers.entry(rank).or_insert(link);
        }
        Ok(())
    }

    /// Sleeps until a socket is ready, or for `limit` at most.
    fn sleep(&self, limit: Duration) -> Result<(), BoxError> {
        let links = self.peers.values().chain(&self.unidentified).filter_map(Link::interest);
        let listener = self.listener.iter().map(|listener| PollFd::new(listener, PollFlags::IN));
        let limit = if self.listener.is_some() { limit.min(RETRY_INTERVAL) } else { limit };
        let limit = Timespec::try_from(limit)?;
        match poll(&mut links.chain(listener).collect::<Vec<_>>(), Some(&limit)) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

impl Bootstrap for Rendezvous {
    fn rank(&self) -> usize {
        self.me.rank
    }

    fn world_size(&self) -> usize {
        self.me.world_size
    }

    fn all_gather(&mut self, mine: &[u8], timeout: Duration) -> Result<Vec<u8>, BoxError> {
        self.all_gather_unless(&|| false, mine, timeout)
    }

    fn all_gather_unless(
        &mut self,
        is_cancelled: &dyn Fn() -> bool,
        mine: &[u8],
        timeout: Duration,
    ) -> Result<Vec<u8>, BoxError> {
        if let Some(cause) = &self.failure {
            return Err(cause.as_str().into());
        }
        self.try_all_gather(is_cancelled, mine, timeout).inspect_err(|error| {
            let cause = self.failure.insert(error.to_string());
            // Unidentified links are told too: they may be peers whose `Hello` is still unread.
            let callers = self.listener.take();
            let callers = std::iter::from_fn(|| callers.as_ref()?.accept().ok()?);
            let links =
                std::mem::take(&mut self.peers).into_values().chain(self.unidentified.drain(..));
            for mut link in links.chain(callers.take(MAX_UNIDENTIFIED).map(Link::accepted)) {
                link.send(&Message::Abort(cause));
            }
        })
    }
}

/// Socket names are short, so the group's is hashed (FNV-1a, which no release of Rust can change).
pub(super) fn socket_name(group: &str, rank: usize) -> String {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("rendezvous/{:016x}/{rank}", group.bytes().fold(0xcbf2_9ce4_8422_2325, step))
}
