//! The inputs of one collective call, and the contract's arithmetic on them.

use fastrand::Rng;

use crate::{Expected, Format, Tensor};

/// Every rank's inputs to one call. All tensors have one format.
#[derive(Clone, Debug)]
pub struct Problem {
    /// The number of elements in a row. It is not zero.
    pub hidden: usize,
    /// The rows of each rank, in rank order. There is at least one rank.
    pub inputs: Vec<Tensor>,
    /// What follows the sum in a fused call.
    pub norm: Option<Norm>,
}

/// The residual add and RMSNorm, which are the same on every rank.
#[derive(Clone, Debug)]
pub struct Norm {
    /// One row.
    pub weight: Tensor,
    /// Added to the sum.
    pub residual: Option<Tensor>,
    /// Added to the mean square.
    pub eps: f32,
    /// Added to each weight.
    pub weight_bias: f32,
}

impl Norm {
    /// No residual, and the contract's default numbers.
    pub fn new(weight: Tensor) -> Self {
        Self { weight, residual: None, eps: 1e-5, weight_bias: 0.0 }
    }

    fn apply(&self, row: &[f64]) -> impl Iterator<Item = f64> {
        let mean_square = row.iter().map(|x| x * x).sum::<f64>() / row.len() as f64;
        let scale = 1.0 / (mean_square + f64::from(self.eps)).sqrt();
        let gains = self.weight.values().map(|w| f64::from(self.weight_bias) + f64::from(w));
        row.iter().zip(gains).map(move |(x, gain)| x * scale * gain)
    }
}

impl Problem {
    /// A fused call with a residual, on random values.
    pub fn random(format: Format, ranks: usize, tokens: usize, hidden: usize, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut rows = |count| Tensor::random(format, count * hidden, &mut rng);
        let inputs = (0..ranks).map(|_| rows(tokens)).collect();
        let norm = Norm { residual: Some(rows(tokens)), ..Norm::new(rows(1)) };
        Self { hidden, inputs, norm: Some(norm) }
    }

    /// The all-reduce alone.
    pub fn plain(self) -> Self {
        Self { norm: None, ..self }
    }

    /// The format of every tensor.
    pub fn format(&self) -> Format {
        self.inputs[0].format()
    }

    /// The number of rows.
    pub fn tokens(&self) -> usize {
        self.inputs[0].len() / self.hidden
    }

    /// What every rank must get.
    pub fn solve(&self) -> Expected {
        let Self { hidden, inputs, norm } = self;
        let mut total = add(inputs);
        if let Some(Norm { residual: Some(residual), .. }) = norm {
            total = add([&total, residual]);
        }
        let normed = norm.as_ref().map(|norm| {
            let values: Vec<f64> = total.values().map(f64::from).collect();
            values.chunks(*hidden).flat_map(|row| norm.apply(row)).collect()
        });
        Expected { hidden: *hidden, total, normed }
    }
}

/// Adds in f32 from first to last and rounds once. It starts from the first term, not from zero,
/// which would lose the sign of a zero.
pub(crate) fn add<'a>(terms: impl IntoIterator<Item = &'a Tensor>) -> Tensor {
    let mut terms = terms.into_iter();
    let first = terms.next().expect("a sum has a term");
    let mut sums: Vec<f32> = first.values().collect();
    for term in terms {
        assert_eq!(term.len(), sums.len(), "tensors differ in length");
        sums.iter_mut().zip(term.values()).for_each(|(sum, value)| *sum += value);
    }
    Tensor::from_values(first.format(), sums)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bf16(values: &[f32]) -> Tensor {
        Tensor::from_values(Format::Bf16, values.iter().copied())
    }

    #[test]
    fn the_sum_is_rounded_once_and_keeps_the_sign_of_zero() {
        let inputs = [256.0, 1.0, 1.0, 1.0, 1.0].map(|value| bf16(&[value, -0.0])).into();
        assert_eq!(Problem { hidden: 2, inputs, norm: None }.solve().total, bf16(&[260.0, -0.0]));
    }

    #[test]
    fn the_norm_follows_the_formula() {
        let residual = Some(bf16(&[1.0, -1.0]));
        let norm = Norm { weight: bf16(&[1.0, 2.0]), residual, eps: 11.0, weight_bias: 1.0 };
        let problem = Problem { hidden: 2, inputs: vec![bf16(&[2.0, 0.0])], norm: Some(norm) };
        assert_eq!(problem.solve().normed.unwrap(), [1.5, -0.75]);
    }
}
