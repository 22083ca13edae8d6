//! Connecting on a cudarc stream.

use std::sync::Arc;

use allfuse::adapter::Rank;
use allfuse::bootstrap::{BoxError, Rendezvous};
use allfuse::{Bootstrap, Communicator, Config, Device, RawStream, Result, Stream};
use cudarc::driver::CudaStream;
use cudarc::driver::result::primary_ctx;

use crate::results::RANKS;
use crate::{Id, config};

/// One rank's end of a group, which launches on one stream of a GPU's primary context.
///
/// A `Comm` has the methods of its [`Communicator`], such as `rank`, `world_size`,
/// `status` and `on_fault`. If set-up fails it fails on every rank, so all can fall back to NCCL.
#[derive(Debug, derive_more::Deref)]
pub struct Comm {
    #[deref(forward)]
    pub(crate) rank: Rank,
    stream: Arc<CudaStream>,
}

impl Comm {
    /// Joins the threads or processes of this host that have the same `id`, for every element type
    /// and collective. Every one of them must call this.
    pub fn from_rank(
        stream: Arc<CudaStream>,
        rank: usize,
        world_size: usize,
        id: Id,
    ) -> Result<Self> {
        Self::connect(&config(), stream, Rendezvous::with_id(&id, rank, world_size)?)
    }

    /// Connects a rank on each stream, for every element type and collective.
    pub fn from_devices(streams: Vec<Arc<CudaStream>>) -> Result<Vec<Self>> {
        Self::connect_all(&config(), streams)
    }

    /// As [`from_rank`](Self::from_rank), with your own settings and any bootstrap.
    pub fn connect(
        config: &Config,
        stream: Arc<CudaStream>,
        bootstrap: impl Bootstrap + Send + 'static,
    ) -> Result<Self> {
        Ok(Self::new(Rank::connect(config, bootstrap, || open(&stream))?, stream))
    }

    /// As [`from_devices`](Self::from_devices), with your own settings.
    pub fn connect_all(config: &Config, streams: Vec<Arc<CudaStream>>) -> Result<Vec<Self>> {
        let open_unshared = |stream: &Arc<CudaStream>| {
            let is_per_thread = *stream == stream.context().per_thread_stream();
            match streams.iter().filter(|&other| other == stream).count() {
                2.. if !is_per_thread => {
                    Err("two ranks have one stream, and would wait for each other".into())
                }
                _ => open(stream),
            }
        };
        let ranks = Rank::connect_all(config, &streams, open_unshared)?.into_iter().zip(streams);
        Ok(ranks.map(|(rank, stream)| Self::new(rank, stream)).collect())
    }

    pub(crate) fn new(rank: Rank, stream: Arc<CudaStream>) -> Self {
        RANKS.add(stream.context().ordinal(), &rank);
        Self { rank, stream }
    }

    /// The stream that this rank's calls are launched on.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// As [`Communicator::reset`]. It waits for the other ranks, so each needs a thread.
    pub fn reset(&mut self) -> Result<()> {
        self.together(Communicator::reset)
    }

    /// Takes another step that needs the bootstrap, such as tuning or resuming.
    pub fn together<R>(
        &mut self,
        step: impl FnOnce(&mut Communicator, &mut dyn Bootstrap) -> R,
    ) -> R {
        self.rank.together(step)
    }
}

pub(crate) fn open(stream: &Arc<CudaStream>) -> Result<Stream, BoxError> {
    let context = stream.context();
    let device = Device::cuda(context.ordinal())?;
    // SAFETY: the GPU exists, and `device` still holds its primary context after the release.
    let primary = unsafe {
        let primary = primary_ctx::retain(context.cu_device())?;
        primary_ctx::release(context.cu_device()).map(|()| primary)
    }?;
    if primary != context.cu_ctx() {
        return Err("the stream is not in its GPU's primary context".into());
    }
    // SAFETY: the stream is of that context, and lives as long as its `Arc`.
    Ok(unsafe { device.hold_stream(RawStream::new(stream.cu_stream()), Arc::clone(stream)) }?)
}
