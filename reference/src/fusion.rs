//! A problem with the optional stages around it.

use std::borrow::Cow;

use crate::problem::add;
use crate::{
    Expected, Experts, Mismatch, Outputs, Problem, QuantizedBytes, Quantizer, Streams, Tensor,
};

/// Every rank's inputs to a call of any pattern.
#[derive(Clone, Debug)]
pub struct Fusion {
    /// The inputs and the norm. With experts, the inputs give only the shape.
    pub problem: Problem,
    /// Each rank's experts, or none.
    pub experts: Vec<Experts>,
    /// Whether each addend is [rounded](Tensor::over_int8_wire) before the sum.
    pub has_int8_wire: bool,
    /// One row, added to the sum.
    pub bias: Option<Tensor>,
    /// Hyper-connections. They have `pre` if the problem has a norm, which then has no residual.
    pub streams: Option<Streams>,
    /// Quantises `normed`, so the problem must have a norm.
    pub quantizer: Option<Quantizer>,
}

impl From<Problem> for Fusion {
    fn from(problem: Problem) -> Self {
        Self {
            problem,
            experts: Vec::new(),
            has_int8_wire: false,
            bias: None,
            streams: None,
            quantizer: None,
        }
    }
}

impl Fusion {
    /// What every rank must get, before any quantising.
    pub fn solve(&self) -> Expected {
        let problem = &self.problem;
        let (tokens, format) = (problem.tokens(), problem.total_format());
        let mut sum = add(format, self.addends().iter());
        if let Some(row) = &self.bias {
            sum =
                add(format, [&sum, &Tensor::from_bytes(row.format(), row.bytes().repeat(tokens))]);
        }
        match &self.streams {
            Some(streams) => problem.solve_streams(&sum, streams),
            None => problem.solve_from(sum),
        }
    }

    /// Each rank's input, or what its experts make of it.
    fn addends(&self) -> Cow<'_, [Tensor]> {
        let Problem { hidden, inputs, .. } = &self.problem;
        let combined = self.experts.iter().map(|own| own.combine(self.problem.tokens(), *hidden));
        let own: Cow<[Tensor]> =
            if self.experts.is_empty() { inputs.into() } else { combined.collect() };
        let rounded = own.iter().map(|addend| addend.over_int8_wire(*hidden));
        if self.has_int8_wire { rounded.collect() } else { own }
    }

    /// Demands every quantised byte that follows from the `normed` among these outputs.
    pub fn check_quantized(
        &self,
        outputs: &Outputs,
        bytes: &QuantizedBytes,
    ) -> Result<(), Mismatch> {
        match (self.quantizer, &outputs.normed) {
            (None, _) => Ok(()),
            (Some(quantizer), Some(normed)) => quantizer.check(normed, self.problem.hidden, bytes),
            (Some(_), None) => {
                Err(Mismatch("quantised bytes cannot be judged without normed".into()))
            }
        }
    }
}
