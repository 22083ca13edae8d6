//! The `allfuse` program, run as a user runs it.

mod accept;
mod bands;
mod bench;
mod broadcast;
mod check;
mod collectives;
mod doctor;
#[cfg(all(feature = "cuda-dynamic", not(feature = "cuda")))]
mod drivers;
mod gpu;
mod interruptions;
mod messages;
mod processes;
mod quant;
mod run;
mod run_experts;
mod run_forms;
mod run_models;
mod run_refusals;
mod run_tensors;
mod support;
#[path = "../../src/topology.rs"]
mod topology;
mod transport;
mod tune;
mod wire;
