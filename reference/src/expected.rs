//! Judges a rank's outputs.

use crate::Tensor;

/// What one rank wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outputs {
    /// The sum of a plain call, or the residual of a fused call that asked for it.
    pub total: Option<Tensor>,
    /// The normalised rows of a fused call.
    pub normed: Option<Tensor>,
}

impl Outputs {
    /// Those that were written.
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
    /// The exact sum of a plain call, or residual of a fused one.
    pub total: Tensor,
    /// The float64 evaluation of the norm.
    pub normed: Option<Vec<f64>>,
}

/// An output that breaks the contract, with the first place where it does.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Mismatch(pub(crate) String);

/// The largest errors of `normed`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accuracy {
    /// In units in the last place.
    pub ulps: f64,
    /// As a plain difference.
    pub absolute: f64,
}

impl Expected {
    /// The name of [`total`](Self::total) in the contract.
    pub fn total_name(&self) -> &'static str {
        if self.normed.is_some() { "residual" } else { "sum" }
    }

    /// Holds every output to the contract.
    pub fn check(&self, outputs: &Outputs) -> Result<(), Mismatch> {
        outputs.total.iter().try_for_each(|total| self.check_total(total))?;
        match (&self.normed, outputs) {
            (Some(exact), Outputs { normed: Some(found), .. }) => {
                let format = found.format();
                let ulps = |index| format.ulps(found.value(index), exact[index]);
                let describe = |index| format!("{:e}, {:.2} ulp away", exact[index], ulps(index));
                self.compare("normed", found, |index| ulps(index) <= format.tolerance(), describe)
            }
            (None, Outputs { total: Some(_), normed: None }) => Ok(()),
            _ => Err(Mismatch("the outputs are those of another pattern".into())),
        }
    }

    /// Demands every bit of the sum or residual, but for the payloads of NaNs.
    pub fn check_total(&self, found: &Tensor) -> Result<(), Mismatch> {
        let exact = &self.total;
        if found == exact {
            return Ok(());
        }
        let is_right = |index| found.same_element(exact, index);
        self.compare(self.total_name(), found, is_right, |index| element(exact, index))
    }

    /// Measures `normed` against its float64 evaluation.
    pub fn accuracy(&self, normed: &Tensor) -> Accuracy {
        let pairs = normed.values().zip(self.normed.iter().flatten());
        pairs.fold(Accuracy::default(), |worst, (found, &exact)| Accuracy {
            ulps: worst.ulps.max(normed.format().ulps(found, exact)),
            absolute: worst.absolute.max((f64::from(found) - exact).abs()),
        })
    }

    fn compare(
        &self,
        name: &str,
        found: &Tensor,
        is_right: impl Fn(usize) -> bool,
        describe_expected: impl Fn(usize) -> String,
    ) -> Result<(), Mismatch> {
        let (len, format) = (self.total.len(), self.total.format());
        if (found.len(), found.format()) != (len, format) {
            return Err(Mismatch(format!("{name} has {found:?}, not {len} {format} values")));
        }
        let mut wrong = (0..len).filter(|&index| !is_right(index));
        let Some(first) = wrong.next() else { return Ok(()) };
        Err(Mismatch(format!(
            "{name}[{}, {}] is {}, but must be {}; {} of {len} elements are wrong",
            first / self.hidden,
            first % self.hidden,
            element(found, first),
            describe_expected(first),
            wrong.count() + 1,
        )))
    }
}

fn element(tensor: &Tensor, index: usize) -> String {
    format!("{:e} ({:#x})", tensor.value(index), tensor.bits(index))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Format, Problem};

    /// The right outputs, with element [1, 3] of each moved by some ulps.
    fn judge(format: Format, total_ulps: u32, normed_ulps: u32) -> Result<(), String> {
        let expected = Problem::random(format, 3, 2, 8, 0).solve();
        let exact = expected.normed.iter().flatten().map(|&value| value as f32);
        let moved = |tensor: &Tensor, ulps| {
            let bits = (0..16).map(|index| tensor.bits(index) + if index == 11 { ulps } else { 0 });
            Some(Tensor::from_bits(format, bits))
        };
        let total = moved(&expected.total, total_ulps);
        let normed = moved(&Tensor::from_values(format, exact), normed_ulps);
        expected.check(&Outputs { total, normed }).map_err(|mismatch| mismatch.to_string())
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
