//! The CUDA back end.

mod context;
mod driver;
