//! What the library needs from a machine, implemented for CUDA and for the CPU.

pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod sharing;
