//! A stack that is built on cudarc and NCCL, before and after allfuse. `docs/embedding.md` quotes
//! it, and the program beside it runs it.

pub mod layer;
pub mod processes;
pub mod stack;
pub mod threads;
