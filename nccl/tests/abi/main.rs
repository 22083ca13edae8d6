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
mod hosts;
mod lifecycle;
mod messages;
mod non_blocking;
mod operations;
mod refusals;
mod settings;
mod streams;
mod support;
mod suspension;
