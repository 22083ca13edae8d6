//! The device code of allfuse. An implementation detail: depend on `allfuse` instead.
//!
//! Start at [`collective`], which has one short function for each algorithm. A module uses only
//! those above it in this table.
//!
//! | Module | Job |
//! |---|---|
//! | [`abi`] | Plain data that host and device share: arguments, layouts, fault records |
//! | [`hardware`] | Every instruction. One source becomes PTX and also runs on the CPU back end |
//! | `block` | What a block works with: its context, its tile, and the tensors' elements |
//! | `sync` | Turns, handshakes, deadlines and giving up; sums and maxima over a row |
//! | `exchange` | How packs reach other ranks |
//! | `fusion` | Prologues and epilogues: arithmetic that knows no protocol |
//! | [`harness`] | Kernels that stage benchmarks and tests |
//! | [`collective`] | The algorithms, and the table of kernels |

#![no_std]
#![allow(clippy::needless_range_loop, reason = "array iterators end up in local memory")]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx, asm_experimental_arch))]

#[cfg(not(target_arch = "nvptx64"))]
extern crate alloc;

pub mod abi;
mod block;
pub mod collective;
mod exchange;
mod fusion;
pub mod hardware;
pub mod harness;
mod sync;
