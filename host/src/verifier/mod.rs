//! Checks the production kernels, planner and launch path on a simulated weak-memory machine.
//!
//! | Module | Job |
//! |---|---|
//! | [`model`] | The machine: memory, streams, and threads that run one request at a time |
//! | [`workload`] | Calls, and the launches that real communicators make of them |
//! | [`simulation`] | Runs launches under one random schedule |
//! | [`scenario`] | Draws calls and an injected fault from a seed, and checks the outcome |
//! | [`exhaustive`] | Runs small launches under every schedule |
//!
//! docs/reliability.md says what this shows, and what it does not.

mod lanes;
mod scenario;
mod tests;
mod workload;

use allfuse_verifier::{exhaustive, model, simulation};
