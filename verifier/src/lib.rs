//! A simulated weak-memory machine, and two ways to run kernels on it: under one random schedule, or
//! under every schedule.
//!
//! The calls that run on it are in `host/src/verifier`, because they need the library's internals.
//! The machine is a crate of its own so that it can be optimised while the library is not.

#![allow(missing_docs, reason = "only the library's tests use this crate")]

pub mod exhaustive;
pub mod model;
pub mod simulation;
