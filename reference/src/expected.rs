//! Judges a rank's outputs.

use std::borrow::Cow;
use std::ops::Range;

use crate::mismatch::check_each;
use crate::pre_norm::PreNorm;
use crate::tensor::rows_of;
use crate::{Format, Mismatch, Normed, Tensor};

/// What one rank wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outputs {
    /// The sum of a plain call, or the residual of a fused call that asked for it.
    pub total: Option<Tensor>,
    /// The normalised rows of a fused call.
    pub normed: Option<Tensor>,
}

impl Outputs {
    /// The outputs that were written.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.total.iter().chain(&self.normed)
    }

    /// Whether these have the same bits as `other`, but for the payloads of NaNs.
    pub fn same_bits(&self, other: &Self) -> bool {
        let same = |a: &Option<Tensor>, b: &Option<Tensor>| match (a, b) {
            (Some(a), Some(b)) if a != b => {
                a.len() == b.len() && (0..a.len()).all(|index| a.same_element(b, index))
            }
            _ => a.is_some() == b.is_some(),
        };
        same(&self.total, &other.total) && same(&self.normed, &other.normed)
    }
}

/// The right outputs of a [`Problem`](crate::Problem).
#[derive(Clone, Debug)]
pub struct Expected {
    pub(crate) hidden: usize,
    /// The format of `normed`.
    pub(crate) format: Format,
    /// The exact sum of a plain call, or residual of a fused one. After a norm before the add it is
    /// one of several that are right.
    pub total: Tensor,
    /// The float64 evaluation of the norm.
    pub normed: Option<Vec<Normed>>,
    pub(crate) pre_norm: Option<PreNorm>,
    /// With hyper-connections `total` has every stream, and these rows are normalised.
    pub(crate) collapsed: Option<Tensor>,
}

/// The largest errors of `normed`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accuracy {
    /// The error in ulps, the spacing of the format at the exact value.
    pub ulps: f64,
    /// The error as a plain difference.
    pub absolute: f64,
}

impl Expected {
    /// The name of [`total`](Self::total) in the contract.
    pub fn total_name(&self) -> &'static str {
        if self.normed.is_some() || self.collapsed.is_some() { "residual" } else { "sum" }
    }

    /// The rows that the last norm takes.
    pub fn before_norm(&self) -> &Tensor {
        self.collapsed.as_ref().unwrap_or(&self.total)
    }

    /// Whether judging `normed` needs the residual that was found, as after a norm before the add.
    pub fn needs_total(&self) -> bool {
        self.pre_norm.is_some()
    }

    /// The right outputs for only these rows, of a call without hyper-connections.
    pub fn of_rows(&self, rows: Range<usize>) -> Self {
        let elements = rows.start * self.hidden..rows.end * self.hidden;
        let shifted = |all: PreNorm| PreNorm { first: all.first + elements.start, ..all };
        Self {
            total: rows_of(&self.total, self.hidden, rows),
            normed: self.normed.as_ref().map(|normed| normed[elements.clone()].to_vec()),
            pre_norm: self.pre_norm.clone().map(shifted),
            collapsed: None,
            ..*self
        }
    }

    /// Holds every output to the contract.
    pub fn check(&self, outputs: &Outputs) -> Result<(), Mismatch> {
        outputs.total.iter().try_for_each(|total| self.check_total(total))?;
        match (self.normed_beside(outputs), outputs) {
            (Some(exact), Outputs { normed: Some(found), .. }) => {
                let ulps = |index: usize| exact[index].ulps(found.value(index), self.format);
                let is_right = |index| ulps(index) <= self.format.tolerance();
                let describe =
                    |index: usize| format!("{:e}, {:.2} ulp away", exact[index].value, ulps(index));
                self.compare("normed", found, (exact.len(), self.format), is_right, describe)
            }
            (None, Outputs { total: Some(_), normed: None }) => Ok(()),
            _ => Err(Mismatch("the outputs are those of another pattern".into())),
        }
    }

    /// Demands every bit of the sum or residual, but for the payloads of NaNs.
    pub fn check_total(&self, found: &Tensor) -> Result<(), Mismatch> {
        let (exact, format) = (&self.total, self.total.format());
        if found == exact {
            return Ok(());
        }
        let follows = |index| {
            self.pre_norm
                .as_ref()
                .is_some_and(|norm| norm.explains(index, found.value(index), format))
        };
        let is_right = |index| found.same_element(exact, index) || follows(index);
        self.compare(self.total_name(), found, (exact.len(), format), is_right, |index| {
            exact.describe(index)
        })
    }

    /// Measures `normed` against its float64 evaluation. The residual has been checked.
    pub fn accuracy(&self, outputs: &Outputs) -> Accuracy {
        let exact = self.normed_beside(outputs).unwrap_or_default();
        let pairs = outputs.normed.iter().flat_map(Tensor::values).zip(exact.iter());
        pairs.fold(Accuracy::default(), |worst, (found, exact)| Accuracy {
            ulps: worst.ulps.max(exact.ulps(found, self.format)),
            absolute: worst.absolute.max((f64::from(found) - exact.value).abs()),
        })
    }

    /// The right `normed`. After a norm before the add several residuals are right, so it is the norm
    /// of the residual that was found.
    pub(crate) fn normed_beside(&self, outputs: &Outputs) -> Option<Cow<'_, [Normed]>> {
        match &self.pre_norm {
            Some(PreNorm { norm, .. }) => {
                Some(norm.apply(outputs.total.as_ref()?, self.format).into())
            }
            None => self.normed.as_deref().map(Cow::from),
        }
    }

    fn compare(
        &self,
        name: &str,
        found: &Tensor,
        (len, format): (usize, Format),
        is_right: impl Fn(usize) -> bool,
        describe_expected: impl Fn(usize) -> String,
    ) -> Result<(), Mismatch> {
        if (found.len(), found.format()) != (len, format) {
            return Err(Mismatch(format!("{name} has {found:?}, not {len} {format} values")));
        }
        check_each(len, is_right, |index| {
            let element = format!("{name}[{}, {}]", index / self.hidden, index % self.hidden);
            (element, found.describe(index), describe_expected(index))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Problem;

    /// The right outputs, with element [1, 3] of each moved by some ulps.
    fn judge(format: Format, total_ulps: u32, normed_ulps: u32) -> Result<(), String> {
        let expected = Problem::random(format, 3, 2, 8, 0).solve();
        let exact = expected.normed.iter().flatten().map(|normed| normed.value as f32);
        let moved = |tensor: &Tensor, ulps| {
            let bits = (0..16).map(|index| tensor.bits(index) + if index == 11 { ulps } else { 0 });
            Some(Tensor::from_bits(format, bits))
        };
        let total = moved(&expected.total, total_ulps);
        let normed = moved(&Tensor::from_values(format, exact), normed_ulps);
        expected.check(&Outputs { total, normed }).map_err(|mismatch| mismatch.to_string())
    }

    #[test]
    fn a_norm_before_the_add_may_be_off_by_its_tolerance_and_no_more() {
        let mut problem = Problem::random(Format::Bf16, 2, 1, 8, 0);
        let norm = problem.norm.as_mut().unwrap();
        (norm.forms.pre_weight, norm.residual) = (Some(norm.weight.clone()), None);
        let expected = problem.solve();
        let is_right = |steps: &i32| {
            let bits = (0..8).map(|index| expected.total.bits(index));
            let moved =
                bits.zip([*steps, 0, 0, 0, 0, 0, 0, 0]).map(|(a, b)| a.wrapping_add_signed(b));
            expected.check_total(&Tensor::from_bits(Format::Bf16, moved)).is_ok()
        };
        let right = Vec::from_iter((-3..=3).filter(is_right));
        assert!(right == [-1, 0] || right == [0, 1], "{right:?}");
    }

    #[test]
    fn errors_beyond_the_contract_are_caught_and_located() {
        for format in Format::ALL {
            assert_eq!(judge(format, 0, format.tolerance() as u32 - 1), Ok(()));
            assert!(judge(format, 1, 0).unwrap_err().starts_with("residual[1, 3] is"));
            let message = judge(format, 0, format.tolerance() as u32 + 1).unwrap_err();
            assert!(message.starts_with("normed[1, 3] is") && message.contains("1 of 16"));
        }
    }
}
