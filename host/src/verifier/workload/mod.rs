//! The calls under test, and the launches that real communicators make of them.

pub(super) mod job;
pub(super) mod others;
pub(super) mod paths;
pub(super) mod planning;
mod pool;
mod recipe;
pub(super) mod stages;
pub(super) mod tensors;
pub(super) mod world;
