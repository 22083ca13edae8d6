//! Tensors whose rows do not lie end to end.

use super::Operand;

/// For [`Call::strides`](crate::Call::strides): the elements from the start of a row to that of the next, in each tensor
/// that is a view into a wider one. The others are contiguous, and no call touches the gaps.
///
/// A stride is at least a row, a multiple of 16 bytes, and under 4 GiB. An output that replaces an
/// input has the same one. Views with one stride may interleave, as the parts of a fused QKV do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Strides([Option<usize>; STRIDED.len()]);

/// The tensors that can have a stride.
pub(super) const STRIDED: [Operand; 7] = {
    use Operand::*;
    [Input, SharedExpert, ResidualIn, ResidualOut, Output, Quantized, NormGate]
};

impl Strides {
    pub(super) const NONE: Self = Self([None; _]);

    /// Sets the stride of the input, or of the experts' rows.
    pub fn input(self, stride: usize) -> Self {
        self.with(Operand::Input, stride)
    }

    /// Sets the stride of the shared expert.
    pub fn shared_expert(self, stride: usize) -> Self {
        self.with(Operand::SharedExpert, stride)
    }

    /// Sets the stride of the residual, both where it is read and where it is written. With
    /// hyper-connections a token's streams count as one row.
    pub fn residual(self, stride: usize) -> Self {
        self.residual_in(stride).residual_out(stride)
    }

    /// Sets the stride of the residual where it is read.
    pub fn residual_in(self, stride: usize) -> Self {
        self.with(Operand::ResidualIn, stride)
    }

    /// Sets the stride of the residual where it is written.
    pub fn residual_out(self, stride: usize) -> Self {
        self.with(Operand::ResidualOut, stride)
    }

    /// Sets the stride of `normed`, or of a plain call's sum.
    pub fn output(self, stride: usize) -> Self {
        self.with(Operand::Output, stride)
    }

    /// Sets the stride of the quantised values, in bytes. Their scales keep their layout.
    pub fn quantized(self, stride: usize) -> Self {
        self.with(Operand::Quantized, stride)
    }

    /// Sets the stride of a split norm's gate.
    pub fn norm_gate(self, stride: usize) -> Self {
        self.with(Operand::NormGate, stride)
    }

    fn with(self, operand: Operand, stride: usize) -> Self {
        Self(STRIDED.map(|each| if each == operand { Some(stride) } else { self.of(each) }))
    }

    pub(crate) fn of(&self, operand: Operand) -> Option<usize> {
        self.0[STRIDED.iter().position(|&each| each == operand)?]
    }
}
