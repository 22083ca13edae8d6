//! A communicator, with the stream that it launches on and the bootstrap that resets it.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::bootstrap::{BoxError, Rendezvous, UniqueId, from_fn};
use crate::config::check_world_size;
use crate::setup::Group;
use crate::threads::together;
use crate::{Bootstrap, Communicator, Config, Error, Monitor, Result, Stream};

/// One rank of an inference stack: a communicator that keeps its stream and its bootstrap.
#[derive(derive_more::Debug, derive_more::Deref)]
#[debug("rank {} of {}, {stream:?}", communicator.rank(), communicator.world_size())]
pub struct Rank {
    /// For a [`Watchlist`](super::Watchlist), which must lose it before the drop aborts the rank.
    pub(super) monitor: Arc<Monitor>,
    // Declared before the stream, because its drop waits for calls on that.
    #[deref]
    communicator: Communicator,
    stream: Stream,
    /// The lock is never taken. It is there to make a `Rank` `Sync`.
    bootstrap: Mutex<Box<dyn Bootstrap + Send>>,
}

impl Rank {
    /// As [`Communicator::connect`], on the device of the stream that `open` returns.
    ///
    /// # Errors
    /// If `open` fails on one rank, all get an [`Error::Setup`] with its cause, as for any later
    /// step. So they can fall back to another library together.
    pub fn connect(
        config: &Config,
        mut bootstrap: impl Bootstrap + Send + 'static,
        open: impl FnOnce() -> Result<Stream, BoxError>,
    ) -> Result<Self> {
        let stream = open_together(config, &mut bootstrap, open)?.1;
        let communicator = Communicator::connect(config, &stream.device, &mut bootstrap)?;
        Ok(Self::new(communicator, stream, Box::new(bootstrap)))
    }

    /// As [`connect`](Self::connect), through a bootstrap that stays the stack's, such as its NCCL
    /// communicator.
    ///
    /// If the ranks have one host, they make a bootstrap of their own for [`together`](Self::together).
    /// Otherwise that one only fails, and each step needs the stack's again.
    ///
    /// A failure is also logged as a warning, since the stack will usually go on without allfuse.
    pub fn connect_through(
        config: &Config,
        bootstrap: &mut dyn Bootstrap,
        open: impl FnOnce() -> Result<Stream, BoxError>,
    ) -> Result<Self> {
        let rank = bootstrap.rank();
        let connect = || {
            let (mut group, stream) = open_together(config, bootstrap, open)?;
            let own = bootstrap_of_one_host(&mut group)?;
            let communicator = Communicator::connect(config, &stream.device, bootstrap)?;
            Ok(Self::new(communicator, stream, own))
        };
        connect().inspect_err(|error| tracing::warn!(rank, "allfuse is not connected: {error}"))
    }

    fn new(
        communicator: Communicator,
        stream: Stream,
        bootstrap: Box<dyn Bootstrap + Send>,
    ) -> Self {
        let monitor = Arc::new(communicator.monitor());
        Self { monitor, communicator, stream, bootstrap: Mutex::new(bootstrap) }
    }

    /// Connects a rank on each of a stack's devices, all in this process, in their order.
    pub fn connect_all<D: Sync>(
        config: &Config,
        devices: &[D],
        open: impl Fn(&D) -> Result<Stream, BoxError> + Sync,
    ) -> Result<Vec<Self>> {
        together(devices.iter(), |device, own| Self::connect(config, own, || open(device)))
    }

    /// The rank's communicator.
    pub fn communicator(&self) -> &Communicator {
        &self.communicator
    }

    /// The stream that `open` returned.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Runs a step that needs the bootstrap, such as [`Communicator::reset`].
    pub fn together<R>(
        &mut self,
        step: impl FnOnce(&mut Communicator, &mut dyn Bootstrap) -> R,
    ) -> R {
        step(&mut self.communicator, self.bootstrap.get_mut())
    }
}

fn open_together<'a>(
    config: &Config,
    bootstrap: &'a mut dyn Bootstrap,
    open: impl FnOnce() -> Result<Stream, BoxError>,
) -> Result<(Group<'a>, Stream)> {
    check_world_size(bootstrap.world_size())?;
    let mut group = Group::new(bootstrap, config.bootstrap_timeout())?;
    let stream = group.confirm("opening its device", open().map_err(as_error))?;
    Ok((group, stream))
}

/// A rendezvous under rank 0's id if every rank can join that, and else a bootstrap that says why not.
fn bootstrap_of_one_host(group: &mut Group) -> Result<Box<dyn Bootstrap + Send>> {
    let (rank, ranks) = (group.rank(), group.world_size());
    let ids = group.exchange("making an id", UniqueId::new().map(|id| id.as_bytes().to_vec()))?;
    let id = ids[0].as_slice().try_into().map(UniqueId::from_bytes);
    let own = id.ok().and_then(|id| Rendezvous::with_id(&id, rank, ranks).ok());
    let have_joined = group.exchange("joining its rendezvous", Ok(own.is_some()))?;
    let advice =
        "the ranks have no host in common: give this step the bootstrap that connected them";
    Ok(match own.filter(|_| !have_joined.contains(&false)) {
        Some(own) => Box::new(own),
        None => Box::new(from_fn(rank, ranks, move |_, _| Err(advice.into()))),
    })
}

fn as_error(cause: BoxError) -> Error {
    let foreign = |cause: BoxError| Error::UnsupportedDevice { reason: cause.to_string() };
    cause.downcast().map_or_else(foreign, |ours| *ours)
}
