//! What the host and the kernels both know.

pub mod admission;
pub mod args;
pub mod bands;
mod context;
mod elements;
pub mod epoch;
pub mod fault;
pub mod kernel;
pub mod layout;
pub mod operands;
pub mod spans;
pub mod stages;
mod tensors;
mod tile;
pub mod workspace;

pub(crate) use context::{Context, Role};
pub(crate) use elements::{Elements, Precision, Select};
pub(crate) use tensors::Preloaded;
pub(crate) use tile::Tile;
