//! From set-up to drop: no call is lost unseen, and no step waits for more than it must.

mod first_call;
mod labels;
mod log;
mod reports;
mod set_up;
mod suspended;
mod teardown;

use std::time::Duration;

use allfuse::bootstrap::Threads;
use allfuse::{Communicator, Config, Result};
use allfuse_reference::Format::Bf16;

use crate::deployment::together;
use crate::faults::in_place;
use crate::rig::{Group, Machine, Staged};

/// A deadline that a passing test never reaches.
const FAR: Duration = Duration::from_secs(30);

fn connect(machine: &Machine, world_size: usize, config: Config) -> Group {
    Group::connect(&machine.devices(world_size), &machine.configure(config))
}

/// A small call whose outputs start as numbers, so that a NaN there shows that the call gave up.
fn stage(group: &Group, seed: usize) -> Staged {
    Staged::new(group, &in_place(group.job(Bf16, 3, 520, seed)))
}

/// Takes a collective step on every rank.
fn on_all(group: &mut Group, step: fn(&mut Communicator, &mut Threads) -> Result<()>) {
    together(group.ranks.iter_mut(), |rank, member| step(&mut rank.communicator, member).unwrap());
}

fn reset(group: &mut Group) {
    on_all(group, |communicator, member| communicator.reset(member));
}

fn suspend(group: &mut Group) {
    group.ranks.iter_mut().for_each(|rank| rank.communicator.suspend().unwrap());
}

fn resume(group: &mut Group) {
    on_all(group, |communicator, member| communicator.resume(member));
}
