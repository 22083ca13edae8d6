//! The CUDA back end.

mod context;
mod driver;
mod sharing;

pub(crate) use sharing::CudaSharing;
