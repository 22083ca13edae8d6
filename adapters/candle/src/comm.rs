//! Connecting on a candle device.

use allfuse::adapter::Rank;
use allfuse::bootstrap::{BoxError, Rendezvous};
use allfuse::{Bootstrap, Communicator, Config, CpuOptions, Result, Stream};
use candle_core::Device;

use crate::results::RANKS;
use crate::{Id, config};

/// One rank's end of a group, for the tensors of one candle device.
///
/// A `Comm` has the methods of its [`Communicator`], such as `rank`, `world_size`,
/// `status` and `on_fault`. If set-up fails it fails on every rank, so all can fall back to NCCL.
///
/// On a GPU a call is queued on the device's stream. On the CPU it returns when it is done, so each
/// rank needs a thread.
#[derive(Debug, derive_more::Deref)]
pub struct Comm {
    #[deref(forward)]
    pub(crate) rank: Rank,
    pub(crate) device: Device,
    #[cfg(feature = "cuda")]
    pub(crate) stream: Option<std::sync::Arc<candle_core::cuda::cudarc::driver::CudaStream>>,
}

impl Comm {
    /// Joins the threads or processes of this host that have the same `id`, for every element type
    /// and collective. Every one of them must call this.
    pub fn from_rank(device: &Device, rank: usize, world_size: usize, id: Id) -> Result<Self> {
        Self::connect(&config(), device, Rendezvous::with_id(&id, rank, world_size)?)
    }

    /// Connects a rank on each device, for every element type and collective.
    pub fn from_devices(devices: &[Device]) -> Result<Vec<Self>> {
        Self::connect_all(&config(), devices)
    }

    /// As [`from_rank`](Self::from_rank), with your own settings and any bootstrap.
    pub fn connect(
        config: &Config,
        device: &Device,
        bootstrap: impl Bootstrap + Send + 'static,
    ) -> Result<Self> {
        Ok(Self::new(Rank::connect(&with_flat_sums(config), bootstrap, || open(device))?, device))
    }

    /// As [`from_devices`](Self::from_devices), with your own settings.
    pub fn connect_all(config: &Config, devices: &[Device]) -> Result<Vec<Self>> {
        let ranks =
            Rank::connect_all(&with_flat_sums(config), devices, open)?.into_iter().zip(devices);
        Ok(ranks.map(|(rank, device)| Self::new(rank, device)).collect())
    }

    /// Joins the ranks of `nccl`, which must be of this device's GPU. Every one of them must call this, each
    /// on a thread or in a process of its own. They may span the hosts of an NVLink domain.
    ///
    /// A failure is also logged through `tracing`. **This has not run on a GPU.**
    #[cfg(feature = "nccl")]
    pub fn from_nccl(
        config: &Config,
        device: &Device,
        nccl: &candle_core::cuda::cudarc::nccl::Comm,
    ) -> Result<Self> {
        let (config, bootstrap) = (with_flat_sums(config), &mut crate::nccl_bootstrap(nccl));
        Ok(Self::new(Rank::connect_through(&config, bootstrap, || open(device))?, device))
    }

    fn new(rank: Rank, device: &Device) -> Self {
        RANKS.add(device.location(), &rank);
        Self {
            rank,
            device: device.clone(),
            #[cfg(feature = "cuda")]
            stream: device.as_cuda_device().ok().map(|gpu| gpu.cuda_stream()),
        }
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

/// [`Comm::all_reduce`] takes any shape with any settings.
fn with_flat_sums(config: &Config) -> Config {
    config.clone().collective(allfuse::Collective::FlatAllReduce)
}

fn open(device: &Device) -> Result<Stream, BoxError> {
    match device {
        Device::Cpu => Ok(allfuse::Device::cpu(CpuOptions::new()).stream()?),
        #[cfg(feature = "cuda")]
        Device::Cuda(gpu) if gpu.cuda_stream().context().is_primary() => {
            let stream = gpu.cuda_stream();
            let device = allfuse::Device::cuda(stream.context().ordinal())?;
            // SAFETY: the stream is of that context, and lives as long as its `Arc`.
            Ok(unsafe { device.hold_stream(allfuse::RawStream::new(stream.cu_stream()), stream) }?)
        }
        _ => Err(format!(
            "allfuse-candle takes the CPU, and with its feature `cuda` a GPU's primary context, \
             but not {device:?}"
        )
        .into()),
    }
}
