//! The inputs of one collective call, and the contract's arithmetic on them.

use fastrand::Rng;

use crate::pre_norm::PreNorm;
use crate::{Expected, Format, Norm, Streams, Tensor};

/// Every rank's inputs to one call.
#[derive(Clone, Debug)]
pub struct Problem {
    /// The number of elements in a row, which is not zero.
    pub hidden: usize,
    /// The rows of each rank, in rank order. There is at least one rank.
    pub inputs: Vec<Tensor>,
    /// What follows the sum in a fused call.
    pub norm: Option<Norm>,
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

    /// The format of the inputs, and of `normed`.
    pub fn format(&self) -> Format {
        self.inputs[0].format()
    }

    /// The number of rows.
    pub fn tokens(&self) -> usize {
        self.inputs[0].len() / self.hidden
    }

    /// The format of the sum or the residual.
    pub fn total_format(&self) -> Format {
        let residual = self.norm.as_ref().and_then(|norm| norm.residual.as_ref());
        residual.map_or(self.format(), Tensor::format)
    }

    /// What every rank must get.
    pub fn solve(&self) -> Expected {
        self.solve_from(add(self.total_format(), &self.inputs))
    }

    pub(crate) fn solve_from(&self, sum: Tensor) -> Expected {
        let (hidden, format, total_format) = (self.hidden, self.format(), sum.format());
        let Some(norm) = &self.norm else {
            return Expected {
                hidden,
                format,
                total: sum,
                normed: None,
                pre_norm: None,
                collapsed: None,
            };
        };
        let pre_norm = norm.forms.pre_weight.as_ref().map(|weight| PreNorm {
            normed: norm.rms_norm(&sum, weight, total_format),
            norm: norm.clone(),
            first: 0,
        });
        let addend = |index: usize| match &pre_norm {
            Some(pre_norm) => total_format.round(pre_norm.normed[index].value as f32),
            None => sum.value(index),
        };
        let total = (0..sum.len()).map(|index| norm.add(addend(index), index, total_format));
        let total = Tensor::from_values(total_format, total);
        let normed = Some(norm.apply(&total, format));
        Expected { hidden, format, normed, total, pre_norm, collapsed: None }
    }

    pub(crate) fn solve_streams(&self, sum: &Tensor, streams: &Streams) -> Expected {
        let (hidden, format, total) = (self.hidden, self.format(), streams.after(sum, self.hidden));
        let rows = streams.collapse(&total, hidden);
        let normed = self.norm.as_ref().map(|norm| norm.apply(&rows, format));
        Expected { hidden, format, normed, total, pre_norm: None, collapsed: Some(rows) }
    }
}

/// Adds in f32 from first to last and rounds once. The sum starts from the first term, since starting
/// from +0 would lose the sign of a -0.
pub(crate) fn add<'a>(format: Format, terms: impl IntoIterator<Item = &'a Tensor>) -> Tensor {
    let mut terms = terms.into_iter();
    let mut sums: Vec<f32> = terms.next().expect("a sum has a term").values().collect();
    for term in terms {
        assert_eq!(term.len(), sums.len(), "tensors differ in length");
        sums.iter_mut().zip(term.values()).for_each(|(sum, value)| *sum += value);
    }
    Tensor::from_values(format, sums)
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
    fn an_f32_residual_keeps_the_sum_unrounded() {
        let f32 = |value| Tensor::from_values(Format::F32, [value]);
        let norm = Some(Norm { residual: Some(f32(0.25)), ..Norm::new(bf16(&[1.0])) });
        let problem = Problem { hidden: 1, inputs: vec![bf16(&[256.0]), bf16(&[1.0])], norm };
        assert_eq!(problem.solve().total, f32(257.25));
    }
}
