//! The steps that the simulated machine may take. Its *driver*, which is the simulation or the
//! exhaustive search, picks their order.

pub mod address_map;
pub mod gpu;
pub mod memory;
mod shared;
pub mod stepper;
