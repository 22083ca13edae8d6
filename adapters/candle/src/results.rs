//! Reading a step's results, where a fault becomes the stack's error.

use allfuse::adapter::Watchlist;
use candle_core::{Device, DeviceLocation, Error, Result, Tensor};

/// Every live `Comm`, under its device.
pub(crate) static RANKS: Watchlist<DeviceLocation> = Watchlist::new();

/// Copies a step's results, such as its logits or its sampled tokens, to the CPU. It needs no
/// [`Comm`](crate::Comm).
///
/// # Errors
/// The fault of any `Comm` of this process on the tensor's device, since the results may follow from its NaNs.
///
/// ```
/// use allfuse_candle::candle_core::{Device, Tensor};
/// use allfuse_candle::{Comm, to_host};
///
/// let (comms, x) = (Comm::from_devices(&[Device::Cpu, Device::Cpu])?, Tensor::new(1_f32, &Device::Cpu)?);
/// assert_eq!(to_host(&x)?.to_scalar::<f32>()?, 1.0);
/// comms[1].monitor().abort();
/// assert!(to_host(&x).unwrap_err().to_string().contains("rank 1"));
/// drop(comms);
/// to_host(&x)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn to_host(results: &Tensor) -> Result<Tensor> {
    let on_host = results.to_device(&Device::Cpu)?;
    synchronize(results.device()).map(|()| on_host)
}

/// Waits for the device's stream, and fails as [`to_host`] does. It suits a sampler that reads in many places.
pub fn synchronize(device: &Device) -> Result<()> {
    device.synchronize()?;
    RANKS.status(&device.location()).map_err(Error::wrap)
}
