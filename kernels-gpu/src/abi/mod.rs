//! Plain data that the host and the kernels share. Nothing here imports the rest of the crate.

pub mod admission;
pub mod args;
pub mod bands;
mod constants;
pub mod copies;
mod divisor;
pub mod epoch;
pub mod fault;
pub mod grouped;
pub mod kernel;
pub mod layout;
pub mod messages;
pub mod needs;
pub mod numbers;
mod pack;
pub mod spans;
pub mod stages;
pub mod workspace;

pub use constants::{Constants, Generation};
pub use divisor::Divisor;
pub use pack::{PACK_BYTES, Pack, SENTINEL};

/// The number of threads in a warp.
pub const WARP_SIZE: u32 = 32;

/// An address in global memory.
pub type Address = u64;
