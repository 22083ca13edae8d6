//! A problem with the optional stages around it.

use crate::problem::add;
use crate::{Expected, Experts, Mismatch, Outputs, Problem, QuantizedBytes, Quantizer, Tensor};

/// Every rank's inputs to a call of any pattern.
#[derive(Clone, Debug)]
pub struct Fusion {
    /// The inputs and the norm. With experts, the inputs give only the shape.
    pub problem: Problem,
    /// Each rank's experts, or none.
    pub experts: Vec<Experts>,
    /// One row, added to the sum.
    pub bias: Option<Tensor>,
    /// Quantises `normed`, so the problem must have a norm.
    pub quantizer: Option<Quantizer>,
}

impl From<Problem> for Fusion {
    fn from(problem: Problem) -> Self {
        Self { problem, experts: Vec::new(), bias: None, quantizer: None }
    }
}

impl Fusion {
    /// What every rank must get, before any quantising.
    pub fn solve(&self) -> Expected {
        let problem @ Problem { hidden, inputs, .. } = &self.problem;
        let (tokens, format) = (problem.tokens(), problem.total_format());
        let combined = Vec::from_iter(self.experts.iter().map(|own| own.combine(tokens, *hidden)));
        let mut sum = add(format, if combined.is_empty() { inputs } else { &combined });
        if let Some(row) = &self.bias {
            sum =
                add(format, [&sum, &Tensor::from_bytes(row.format(), row.bytes().repeat(tokens))]);
        }
        problem.solve_from(sum)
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
