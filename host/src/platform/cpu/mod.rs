//! The CPU back end: the same kernels, each GPU thread a coroutine.

mod sharing;

pub(crate) use sharing::{CpuSharing, multicast_members};
