//! The production kernels, planner and launch path on a machine that does its worst.
//!
//! Launches are captured from real communicators and run on [puppets](puppet) over a model of
//! [memory]. A [simulation] drives them through one schedule drawn from a seed; the [explorer]
//! drives small ones through all. docs/reliability.md says what that shows, and what it does not.

mod agenda;
mod atlas;
mod automaton;
mod explorer;
mod gpu;
mod job;
mod judge;
mod memory;
mod puppet;
mod resident;
mod scenario;
mod simulation;
mod stages;
mod team;
mod temper;
mod tensors;
mod tests;
