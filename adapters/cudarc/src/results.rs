//! Reading a step's results, where a fault becomes the stack's error.

use allfuse::adapter::Watchlist;
use allfuse::bootstrap::BoxError;
use cudarc::driver::{CudaStream, DevicePtr, DeviceRepr};

/// Every live `Comm`, under its GPU's ordinal.
pub(crate) static RANKS: Watchlist<usize> = Watchlist::new();

/// Copies a step's results, such as its sampled tokens, to the host. It needs no [`Comm`](crate::Comm).
///
/// # Errors
/// The fault of any `Comm` of this process on the slice's GPU, since the results may follow from its NaNs.
pub fn to_host<T: DeviceRepr>(results: &impl DevicePtr<T>) -> Result<Vec<T>, BoxError> {
    let values = results.stream().clone_dtoh(results)?;
    synchronize(results.stream()).map(|()| values)
}

/// Waits for the stream, and fails as [`to_host`] does. It suits a sampler that reads in many places.
pub fn synchronize(stream: &CudaStream) -> Result<(), BoxError> {
    stream.synchronize()?;
    Ok(RANKS.status(&stream.context().ordinal())?)
}
