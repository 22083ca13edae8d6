//! The residual add and the norms, evaluated in float64.

use crate::{Format, Tensor};

/// The residual add and the norm that follow the sum in a fused call, the same on every rank.
#[derive(Clone, Debug)]
pub struct Norm {
    /// One row, in the inputs' format or in f32.
    pub weight: Tensor,
    /// The rows that are added to the sum, in the inputs' format or in f32.
    pub residual: Option<Tensor>,
    /// Added to the mean square, or to the variance.
    pub eps: f32,
    /// Added to each weight.
    pub weight_bias: f32,
    /// How the norm differs from a plain RMSNorm.
    pub forms: Forms,
}

/// The variations of a [`Norm`]. Their rows are in the format of its weight.
#[derive(Clone, Debug, Default)]
pub struct Forms {
    /// The weight of an RMSNorm before the add.
    pub pre_weight: Option<Tensor>,
    /// A factor before the add.
    pub multiplier: Option<f32>,
    /// A factor after the add.
    pub residual_scale: Option<f32>,
    /// Whether the last norm is a LayerNorm.
    pub is_layer_norm: bool,
    /// The row that a LayerNorm adds last.
    pub bias: Option<Tensor>,
    /// Whether an RMSNorm rounds before it applies its weight.
    pub rounds_before_weight: bool,
}

/// The float64 evaluation of one element of a norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normed {
    /// The element.
    pub value: f64,
    /// A second right value. The two differ where a rounding before the weight could go either way.
    other: f64,
    /// The magnitude whose ulp is the unit of error.
    unit: f64,
}

impl From<f64> for Normed {
    fn from(value: f64) -> Self {
        Self { value, other: value, unit: value }
    }
}

impl Normed {
    /// How many ulps `found` lies from the nearer right value.
    pub(crate) fn ulps(self, found: f32, format: Format) -> f64 {
        format
            .ulps_at(self.unit, found, self.value)
            .min(format.ulps_at(self.unit, found, self.other))
    }
}

impl Norm {
    /// An RMSNorm without a residual, with the contract's default numbers.
    pub fn new(weight: Tensor) -> Self {
        Self { weight, residual: None, eps: 1e-5, weight_bias: 0.0, forms: Forms::default() }
    }

    /// The last norm of each row of `total`, for an output in `format`.
    pub(crate) fn apply(&self, total: &Tensor, format: Format) -> Vec<Normed> {
        match self.forms.is_layer_norm {
            true => each_row(total, self.weight.len(), |row| self.layer_norm(row)),
            false => self.rms_norm(total, &self.weight, format),
        }
    }

    pub(crate) fn rms_norm(&self, rows: &Tensor, weight: &Tensor, format: Format) -> Vec<Normed> {
        /// A bound on the relative error of a scale that is worked out in f32.
        const SLACK: f64 = 1e-6;
        let rounds = self.forms.rounds_before_weight && format != Format::F32;
        let round = |value: f64| f64::from(format.round(value as f32));
        each_row(rows, weight.len(), |row| {
            let scale = self.inverse_root(mean(row.iter().map(|x| x * x)));
            let element = |(x, gain): (&f64, f64)| match rounds {
                true => Normed {
                    other: round(x * scale * (1.0 - SLACK)) * gain,
                    ..(round(x * scale * (1.0 + SLACK)) * gain).into()
                },
                false => (x * scale * gain).into(),
            };
            row.iter().zip(self.gains(weight)).map(element).collect()
        })
    }

    fn layer_norm(&self, row: &[f64]) -> Vec<Normed> {
        let centre = mean(row.iter().copied());
        let scale = self.inverse_root(mean(row.iter().map(|x| (x - centre).powi(2))));
        let element = |(column, gain): (usize, f64)| {
            let bias = self.forms.bias.as_ref().map_or(0.0, |bias| f64::from(bias.value(column)));
            let scaled = (row[column] - centre) * scale;
            let unit = (scaled.abs() + 1.0) * gain.abs() + bias.abs();
            Normed { unit, ..(scaled * gain + bias).into() }
        };
        self.gains(&self.weight).enumerate().map(element).collect()
    }

    /// The element of the residual at `index`, which follows exactly from that of the sum.
    pub(crate) fn add(&self, sum: f32, index: usize, format: Format) -> f32 {
        let scaled = self.forms.multiplier.map_or(sum, |factor| format.round(sum * factor));
        let add = |residual: &Tensor| format.round(scaled + residual.value(index));
        let total = self.residual.as_ref().map_or(scaled, add);
        self.forms.residual_scale.map_or(total, |factor| format.round(total * factor))
    }

    fn inverse_root(&self, mean_square: f64) -> f64 {
        1.0 / (mean_square + f64::from(self.eps)).sqrt()
    }

    fn gains(&self, weight: &Tensor) -> impl Iterator<Item = f64> {
        weight.values().map(|weight| f64::from(self.weight_bias) + f64::from(weight))
    }
}

fn each_row(rows: &Tensor, hidden: usize, norm: impl Fn(&[f64]) -> Vec<Normed>) -> Vec<Normed> {
    Vec::from_iter(rows.values().map(f64::from)).chunks(hidden).flat_map(norm).collect()
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Problem;

    fn bf16(values: &[f32]) -> Tensor {
        Tensor::from_values(Format::Bf16, values.iter().copied())
    }

    /// The residual and the norm, for weights (1, 2) + 1 and a residual of (1, -1).
    fn solve(input: [f32; 2], eps: f32, forms: Forms) -> (Tensor, Vec<f64>) {
        let (weight, residual) = (bf16(&[1.0, 2.0]), Some(bf16(&[1.0, -1.0])));
        let norm = Some(Norm { weight, residual, eps, weight_bias: 1.0, forms });
        let expected = Problem { hidden: 2, inputs: vec![bf16(&input)], norm }.solve();
        (expected.total, expected.normed.unwrap().iter().map(|normed| normed.value).collect())
    }

    #[test]
    fn each_form_follows_its_formula() {
        let none = Forms::default;
        assert_eq!(solve([2.0, 0.0], 11.0, none()), (bf16(&[3.0, -1.0]), vec![1.5, -0.75]));
        let scaled = Forms { multiplier: Some(0.25), ..none() };
        assert_eq!(solve([8.0, 0.0], 11.0, scaled), (bf16(&[3.0, -1.0]), vec![1.5, -0.75]));
        let after = Forms { residual_scale: Some(0.5), ..none() };
        assert_eq!(solve([5.0, -1.0], 11.0, after), (bf16(&[3.0, -1.0]), vec![1.5, -0.75]));
        let layer = Forms { is_layer_norm: true, bias: Some(bf16(&[10.0, 20.0])), ..none() };
        assert_eq!(solve([2.0, 0.0], 12.0, layer).1, [11.0, 18.5]);
        let gemma = Forms { pre_weight: Some(bf16(&[1.0, 3.0])), ..none() };
        assert_eq!(solve([5.0, 5.0], 0.0, gemma).0, bf16(&[3.0, 3.0]));
        // A third rounds to 171 / 512.
        let llama = Forms { rounds_before_weight: true, ..none() };
        assert_eq!(solve([2.0, 0.0], 4.0, llama).1, [2.0, -3.0 * 171.0 / 512.0]);
    }
}
