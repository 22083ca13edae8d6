//! A communicator, with the stream that it launches on and the bootstrap that resets it.

use parking_lot::Mutex;

use crate::bootstrap::BoxError;
use crate::config::check_world_size;
use crate::setup::Group;
use crate::threads::together;
use crate::{Bootstrap, Communicator, Config, Error, Result, Stream};

/// One rank of an inference stack: a communicator that keeps its stream and its bootstrap.
#[derive(derive_more::Debug, derive_more::Deref)]
#[debug("rank {} of {}, {stream:?}", communicator.rank(), communicator.world_size())]
pub struct Rank {
    // Declared first, because its drop waits for calls on the stream.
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
        check_world_size(bootstrap.world_size())?;
        let stream = Group::new(&mut bootstrap, config.bootstrap_timeout())?
            .confirm("opening its device", open().map_err(as_error))?;
        let communicator = Communicator::connect(config, &stream.device, &mut bootstrap)?;
        Ok(Self { communicator, stream, bootstrap: Mutex::new(Box::new(bootstrap)) })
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

fn as_error(cause: BoxError) -> Error {
    let foreign = |cause: BoxError| Error::UnsupportedDevice { reason: cause.to_string() };
    cause.downcast().map_or_else(foreign, |ours| *ours)
}
