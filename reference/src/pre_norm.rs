//! Judges a residual that follows a norm before the add.
//!
//! The norm before the add is only right within a tolerance, and its result is never written. So an element of the
//! residual is right if it follows exactly from some value that the norm may have given.

use crate::{Format, Norm, Normed};

#[derive(Clone, Debug)]
pub(crate) struct PreNorm {
    pub normed: Vec<Normed>,
    /// The multiplier, the add, its scale and the norm that follow the norm before the add.
    pub norm: Norm,
    /// The index in the whole tensor of the first element that is judged.
    pub first: usize,
}

impl PreNorm {
    pub(crate) fn explains(&self, index: usize, found: f32, format: Format) -> bool {
        let (index, tolerance) = (self.first + index, format.tolerance());
        let normed = self.normed[index];
        // The search reaches past the tolerance, since values below a power of two lie twice as close,
        // and a rounding before the weight can move the result by two more.
        let (nearest, reach) = (format.encode(normed.value as f32), 2 * tolerance as i32 + 4);
        let near = (-reach..=reach).map(|step| format.decode(nearest.wrapping_add_signed(step)));
        near.filter(|&value| normed.ulps(value, format) <= tolerance)
            .any(|value| self.norm.add(value, index, format).to_bits() == found.to_bits())
    }
}
