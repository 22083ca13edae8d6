//! One call: its values, and how it is launched.

use allfuse_reference::Fusion;

use super::others::Kind;
use super::recipe::{recipe, shape};
use crate::fixture::{Operand, Recipe};
use crate::{Plan, Release, Shape};

#[derive(Clone)]
pub(crate) struct Job {
    pub kind: Kind,
    pub fusion: Fusion,
    pub plan: Plan,
    pub pdl: bool,
    pub release: Release,
    pub in_place: bool,
    /// Whether the input is registered. Unless it is an output, the next kernel overwrites it.
    pub registered: bool,
    /// The operand that the kernel before it writes, after releasing this one.
    pub produced: Option<Operand>,
}

impl Job {
    pub(crate) fn new(fusion: Fusion, plan: Plan) -> Self {
        Self {
            kind: Kind::default(),
            fusion,
            plan,
            pdl: true,
            release: Release::Early,
            in_place: false,
            registered: false,
            produced: None,
        }
    }

    pub(crate) fn shape(&self) -> Shape {
        shape(&self.fusion.problem)
    }

    /// The output that is written over an operand, if any is.
    pub(super) fn replacement(&self, operand: Operand) -> Option<Operand> {
        match operand {
            Operand::Input if self.in_place && self.fusion.experts.is_empty() => {
                Some(Operand::Output)
            }
            Operand::ResidualIn if self.in_place => Some(Operand::ResidualOut),
            _ => None,
        }
    }

    pub(crate) fn recipe(&self, rank: usize) -> Recipe {
        recipe(self.kind, &self.fusion, rank)
    }
}
