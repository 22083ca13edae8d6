//! A sketch on every rank's device, and the check of what the call did there.

use std::time::Duration;

use allfuse::{Buffer, Call, Plan, Result};
use allfuse_reference::collectives::check_bytes;
use itertools::Itertools;

use super::part::{Output, Part};
use super::{Kind, Sketch};
use crate::rig::{Group, Rank, aside};

pub struct Case {
    sketch: Sketch,
    ranks: Vec<(Part, Buffer<u8>)>,
}

impl Case {
    pub fn new(group: &Group, sketch: Sketch) -> Self {
        // The parts of a shared norm come from a call of the group.
        let is_host_only = !matches!(sketch.kind, Kind::ReduceScatterNorm | Kind::ShardedNorm);
        let elements = if is_host_only { sketch.rows * sketch.width } else { 0 };
        Self::of_parts(group, sketch, aside(elements, || sketch.parts(group)))
    }

    pub fn of_parts(group: &Group, sketch: Sketch, parts: Vec<Part>) -> Self {
        let upload = |(part, rank): (Part, &Rank)| {
            let buffer = rank.stream.upload(&part.memory.image).unwrap();
            (part, buffer)
        };
        let ranks = parts.into_iter().zip_eq(&group.ranks).map(upload).collect();
        Self { sketch, ranks }
    }

    pub fn call(&self, rank: usize) -> Call {
        let (part, buffer) = &self.ranks[rank];
        self.sketch.plan.into_iter().fold((part.call)(buffer.address()), Call::plan)
    }

    pub fn launch(&self, rank: &Rank) -> Result<()> {
        rank.launch(&self.call(rank.index))
    }

    pub fn plans(&self, group: &Group) -> Vec<Plan> {
        let plans = group.communicator().plans(&self.call(0)).unwrap();
        assert!(!plans.is_empty(), "{:?} has no plan", self.sketch);
        plans
    }

    /// Restores every tensor's first contents, at the same addresses.
    pub fn reload(&mut self) {
        self.ranks.iter_mut().for_each(|(part, buffer)| buffer.write(&part.memory.image).unwrap());
    }

    /// Fills all memory with NaN.
    pub fn poison(&mut self) {
        for (_, buffer) in &mut self.ranks {
            buffer.write(&vec![0xff; buffer.len()]).unwrap();
        }
    }

    /// Queues a kernel that lets the next one start, and later copies `twin`'s memory over this case's.
    pub fn copy_late(&self, twin: &Self, rank: &Rank, delay: Duration) -> Result<()> {
        let [from, to] = [twin, self].map(|case| &case.ranks[rank.index].1);
        rank.copy_late(from.address(), to.address(), to.len(), delay)
    }

    pub fn verify(&self) {
        for rank in 0..self.ranks.len() {
            for (output, found) in self.read(rank) {
                let verdict = aside(found.len(), || output.want.check(output.name, &found));
                verdict.unwrap_or_else(|mismatch| panic!("{}: {mismatch}", self.describe(rank)));
            }
        }
    }

    /// Checks a rank's outputs after a fault: numbers must be NaN, and other bytes 0xFF.
    pub fn assert_spoiled(&self, rank: usize) {
        for (Output { name, want, .. }, found) in self.read(rank) {
            assert!(want.is_spoiled(&found), "{}: {name} is {found:02x?}", self.describe(rank));
        }
    }

    /// Returns one rank's outputs. Every other byte must be as it was staged.
    pub fn read(&self, rank: usize) -> Vec<(&Output, Vec<u8>)> {
        let (Part { memory, .. }, buffer) = &self.ranks[rank];
        let (found, mut allowed) = (buffer.read().unwrap(), memory.image.clone());
        for Output { place, .. } in &memory.outputs {
            allowed[place.clone()].copy_from_slice(&found[place.clone()]);
        }
        check_bytes("memory", &found, &allowed)
            .unwrap_or_else(|stray| panic!("{}: a stray write: {stray}", self.describe(rank)));
        memory.outputs.iter().map(|output| (output, found[output.place.clone()].to_vec())).collect()
    }

    fn describe(&self, rank: usize) -> String {
        format!("rank {rank} of {}, {:?}", self.ranks.len(), self.sketch)
    }
}
