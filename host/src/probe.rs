//! What is installed on this machine.

use crate::Result;
use crate::platform::cuda::{Gpu, version};

/// A CUDA driver that has started and is new enough.
///
/// To learn whether a transport works, demand it in a [`Config`](crate::Config) and connect.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CudaDriver {
    /// The newest CUDA version that the driver supports, as major and minor.
    pub version: (u32, u32),
    /// The number of GPUs that this process sees, usable or not.
    pub gpus: usize,
}

impl CudaDriver {
    /// Starts the driver, or says why it cannot be used.
    pub fn probe() -> Result<Self> {
        let (gpus, version) = (Gpu::count()?, version()? as u32);
        Ok(Self { version: (version / 1000, version % 1000 / 10), gpus })
    }

    /// Fails, with the reason, if a GPU cannot run the kernels. The check creates no context.
    pub fn check_gpu(&self, ordinal: usize) -> Result<()> {
        Gpu::supported(ordinal).map(drop)
    }
}
