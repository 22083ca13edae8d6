//! A rank's addend: a tensor, or the end of a mixture of experts.

use super::operands::Operands;
use super::{DeviceSlice, Element};
use crate::{DType, Result};

/// What a rank adds to the sum. It comes from a `&tensor`, a [`MoeFinalize`] or a [`MoeReduction`].
pub struct Input<'a, T>(Source<'a, T>);

enum Source<'a, T> {
    Tensor(&'a dyn DeviceSlice<T>),
    Finalize(MoeFinalize<'a, T>),
    Reduction(MoeReduction<'a, T>),
}

/// [`allfuse::MoeFinalize`](crate::MoeFinalize), on typed tensors.
#[must_use]
pub struct MoeFinalize<'a, T> {
    rows: &'a dyn DeviceSlice<T>,
    indices: &'a dyn DeviceSlice<i32>,
    top_k: usize,
    weights: Option<Weights<'a, T>>,
    routed_scale: f32,
    shared: Option<&'a dyn DeviceSlice<T>>,
}

enum Weights<'a, T> {
    Wide(&'a dyn DeviceSlice<f32>),
    Narrow(&'a dyn DeviceSlice<T>),
}

impl<'a, T: Element> MoeFinalize<'a, T> {
    /// `indices` is `[tokens, top_k]`, and names rows of `rows`.
    pub fn new(
        rows: &'a impl DeviceSlice<T>,
        indices: &'a impl DeviceSlice<i32>,
        top_k: usize,
    ) -> Self {
        Self { rows, indices, top_k, weights: None, routed_scale: 1.0, shared: None }
    }

    /// Weighs the rows by this `[tokens, top_k]` tensor, and not by 1.
    pub fn weights(self, weights: &'a impl DeviceSlice<f32>) -> Self {
        Self { weights: Some(Weights::Wide(weights)), ..self }
    }

    /// As [`weights`](Self::weights), in the rows' element type.
    pub fn narrow_weights(self, weights: &'a impl DeviceSlice<T>) -> Self {
        Self { weights: Some(Weights::Narrow(weights)), ..self }
    }

    /// Sets the finite factor of the weighted sum: 1 by default.
    pub fn routed_scale(self, routed_scale: f32) -> Self {
        Self { routed_scale, ..self }
    }

    /// Also adds this `[tokens, hidden]` tensor.
    pub fn shared_expert(self, tensor: &'a impl DeviceSlice<T>) -> Self {
        Self { shared: Some(tensor), ..self }
    }

    fn resolve(&self, operands: &Operands) -> Result<crate::MoeFinalize> {
        let (hidden, slots) =
            (operands.shape.hidden, operands.shape.tokens.saturating_mul(self.top_k));
        let row_count = self.rows.element_count() / hidden;
        let rows = operands.exactly("rows", self.rows, row_count * hidden)?;
        let indices = operands.batched("indices", self.indices, slots)?;
        let mut raw = crate::MoeFinalize::new(rows, row_count, indices, self.top_k);
        raw = match self.weights {
            Some(Weights::Wide(of)) => {
                raw.weights(operands.batched("weights", of, slots)?, DType::F32)
            }
            Some(Weights::Narrow(of)) => {
                raw.weights(operands.batched("weights", of, slots)?, T::DTYPE)
            }
            None => raw,
        };
        if let Some(tensor) = self.shared {
            raw = raw.shared_expert(operands.rows("shared_expert", tensor)?);
        }
        Ok(raw.routed_scale(self.routed_scale))
    }
}

/// [`allfuse::MoeReduction`](crate::MoeReduction), on typed tensors.
#[must_use]
pub struct MoeReduction<'a, T> {
    outputs: &'a dyn DeviceSlice<T>,
    weights: &'a dyn DeviceSlice<f32>,
    experts: usize,
    shared: Option<&'a dyn DeviceSlice<T>>,
}

impl<'a, T: Element> MoeReduction<'a, T> {
    /// `outputs` is `[experts, tokens, hidden]`, and `weights` is `[experts, tokens]`. Any spare
    /// room comes after the last expert.
    pub fn new(
        outputs: &'a impl DeviceSlice<T>,
        weights: &'a impl DeviceSlice<f32>,
        experts: usize,
    ) -> Self {
        Self { outputs, weights, experts, shared: None }
    }

    /// Also adds this `[tokens, hidden]` tensor.
    pub fn shared_expert(self, tensor: &'a impl DeviceSlice<T>) -> Self {
        Self { shared: Some(tensor), ..self }
    }

    fn resolve(&self, operands: &Operands) -> Result<crate::MoeReduction> {
        let rows = operands.shape.tokens.saturating_mul(self.experts);
        let outputs = operands.batched(
            "outputs",
            self.outputs,
            rows.saturating_mul(operands.shape.hidden),
        )?;
        let weights = operands.batched("weights", self.weights, rows)?;
        let raw = crate::MoeReduction::new(outputs, weights, self.experts);
        Ok(match self.shared {
            Some(tensor) => raw.shared_expert(operands.rows("shared_expert", tensor)?),
            None => raw,
        })
    }
}

impl<T: Element> Input<'_, T> {
    /// The tokens that it has. A ragged tensor counts as short of its last, and is refused later.
    pub(super) fn tokens(&self, hidden: usize) -> usize {
        let of_experts = |count: usize, slots, shared: Option<&dyn DeviceSlice<T>>| match shared {
            Some(tensor) if slots == 0 => (tensor.element_count(), hidden),
            _ => (count, slots),
        };
        let (count, per_token) = match &self.0 {
            Source::Tensor(tensor) => (tensor.element_count(), hidden),
            Source::Finalize(moe) => of_experts(moe.indices.element_count(), moe.top_k, moe.shared),
            Source::Reduction(moe) => {
                of_experts(moe.weights.element_count(), moe.experts, moe.shared)
            }
        };
        count.div_ceil(per_token.max(1))
    }

    pub(super) fn resolve(&self, operands: &Operands) -> Result<crate::Input> {
        Ok(match &self.0 {
            Source::Tensor(tensor) => operands.rows("input", *tensor)?.into(),
            Source::Finalize(moe) => moe.resolve(operands)?.into(),
            Source::Reduction(moe) => moe.resolve(operands)?.into(),
        })
    }
}

impl<'a, T, S: DeviceSlice<T>> From<&'a S> for Input<'a, T> {
    fn from(tensor: &'a S) -> Self {
        Self(Source::Tensor(tensor))
    }
}

impl<'a, T> From<MoeFinalize<'a, T>> for Input<'a, T> {
    fn from(moe: MoeFinalize<'a, T>) -> Self {
        Self(Source::Finalize(moe))
    }
}

impl<'a, T> From<MoeReduction<'a, T>> for Input<'a, T> {
    fn from(moe: MoeReduction<'a, T>) -> Self {
        Self(Source::Reduction(moe))
    }
}
