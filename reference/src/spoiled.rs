//! Judges the outputs of a call that may have given up.

use crate::{Expected, Mismatch, Outputs, Tensor};

impl Outputs {
    /// Whether every element is NaN.
    pub fn are_all_nan(&self) -> bool {
        self.tensors().all(|tensor| tensor.values().all(f32::is_nan))
    }
}

impl Expected {
    /// Like [`check`](Self::check), but any element may be NaN instead.
    pub fn check_right_or_nan(&self, outputs: &Outputs) -> Result<(), Mismatch> {
        let mend = |found: &Tensor, right: &Tensor| {
            let source = |index| if found.value(index).is_nan() { right } else { found };
            Tensor::from_bits(
                found.format(),
                (0..found.len()).map(|index| source(index).bits(index)),
            )
        };
        let total = outputs.total.as_ref().map(|found| mend(found, &self.total));
        let mut mended = Outputs { total, normed: None };
        let exact = self.normed_beside(&mended).unwrap_or_default();
        let normed = Tensor::from_values(self.format, exact.iter().map(|exact| exact.value as f32));
        mended.normed = outputs.normed.as_ref().map(|found| mend(found, &normed));
        self.check(&mended)
    }
}

#[cfg(test)]
mod tests {
    use crate::{Format, Outputs, Problem, Tensor};

    #[test]
    fn a_nan_is_excused_but_not_a_wrong_number_beside_it() {
        let tensor = |values: [f32; 2]| Tensor::from_values(Format::F32, values);
        let expected = Problem { hidden: 2, inputs: vec![tensor([1.0, 2.0])], norm: None }.solve();
        let outputs = |values| Outputs { total: Some(tensor(values)), normed: None };
        assert!(expected.check_right_or_nan(&outputs([f32::NAN, 2.0])).is_ok());
        assert!(expected.check_right_or_nan(&outputs([f32::NAN, 3.0])).is_err());
    }
}
