//! The device code of allfuse. An implementation detail: depend on `allfuse` instead.
//!
//! Start at [`kernel`]. Everything is generic over [`hardware::Thread`], so that one source becomes
//! PTX and also runs on the CPU back end.

#![no_std]
#![allow(clippy::needless_range_loop, reason = "array iterators end up in local memory")]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx, asm_experimental_arch))]

pub mod args;
#[macro_use]
pub mod catalog;
mod context;
pub mod element;
pub mod hardware;
pub mod harness;
pub mod input;
pub mod kernel;
pub mod layout;
pub mod output;
pub mod pack;
pub mod protocol;
pub mod stages;
mod tile;
