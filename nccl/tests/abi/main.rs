//! The built library on the emulator and on a GPU, as unmodified cudarc finds and calls it.

#![allow(
    unexpected_cfgs,
    reason = "`gpu_test` asks for the feature `cuda`, which this crate lacks"
)]
#![allow(clippy::undocumented_unsafe_blocks, reason = "each is a call of NCCL's on local data")]

mod collectives;
mod exports;
mod faults;
mod groups;
mod lifecycle;
mod non_blocking;
mod refusals;
mod settings;
mod streams;
mod support;
