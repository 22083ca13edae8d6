//! What a block works with: its context, its tile, and the elements of the tensors.

mod context;
mod elements;
mod numbers;
mod registers;
mod tensors;
mod tile;

pub(crate) use context::{Context, Role};
pub(crate) use elements::{Elements, Precision, Select, queued};
pub(crate) use numbers::{Numbers, PackOfNumbers, extreme};
pub(crate) use registers::Preloaded;
pub(crate) use tensors::Rows;
pub(crate) use tile::Tile;
