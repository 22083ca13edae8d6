//! One call: its values, and how it is launched.

use allfuse_reference::{Format, Fusion, Problem};

use super::others::Kind;
use crate::{DType, Plan, Release, Shape};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operand {
    Input,
    Indices,
    Routing,
    Shared,
    Bias,
    Residual,
    Weight,
    PreWeight,
}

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
}

pub(crate) fn shape(problem: &Problem) -> Shape {
    let dtype = match problem.format() {
        Format::F16 => DType::F16,
        Format::Bf16 => DType::Bf16,
        Format::F32 => DType::F32,
    };
    Shape::new(problem.tokens(), problem.hidden, dtype)
}
