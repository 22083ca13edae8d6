//! A rank's addend: a tensor, or the end of a mixture of experts.

use std::marker::PhantomData;

use allfuse_kernels::abi::stages::Stages;

use super::tensor::Tensor;
use super::{DeviceSlice, Element};
use crate::DType;
use crate::call::{
    Builder, Number, Operand, Parts, builders, finalize_options, shared_expert_options,
};

/// What a rank adds to the sum. It comes from a `&tensor`, a [`MoeFinalize`] or a [`MoeReduction`].
pub struct Input<'a, T>(pub(super) Parts<Tensor<'a>>, PhantomData<&'a T>);

/// [`allfuse::MoeFinalize`](crate::MoeFinalize), on typed tensors.
#[derive(derive_more::Into)]
#[must_use]
pub struct MoeFinalize<'a, T>(Input<'a, T>);

/// [`allfuse::MoeReduction`](crate::MoeReduction), on typed tensors.
#[derive(derive_more::Into)]
#[must_use]
pub struct MoeReduction<'a, T>(Input<'a, T>);

builders!(Input<'a, T>, MoeFinalize<'a, T>, MoeReduction<'a, T>; field: 0, tensor: Tensor<'a>);

impl<'a, T: Element> MoeFinalize<'a, T> {
    /// `indices` is `[tokens, top_k]`, and names rows of `rows`.
    pub fn new(
        rows: &'a impl DeviceSlice<T>,
        indices: &'a impl DeviceSlice<i32>,
        top_k: usize,
    ) -> Self {
        Self(Input::from(rows))
            .with_stage(Stages::MOE_FINALIZE)
            .with_tensor(Operand::ExpertIndices, indices)
            .with(|recipe| recipe.experts.slots = top_k)
    }

    /// Weighs the rows by this `[tokens, top_k]` tensor, and not by 1.
    pub fn weights(self, weights: &'a impl DeviceSlice<f32>) -> Self {
        self.with_tensor(Operand::ExpertWeights, weights)
            .with(|recipe| recipe.experts.weights = DType::F32)
    }

    /// As [`weights`](Self::weights), in the rows' element type.
    pub fn narrow_weights(self, weights: &'a impl DeviceSlice<T>) -> Self {
        self.with_tensor(Operand::ExpertWeights, weights)
            .with(|recipe| recipe.experts.weights = T::DTYPE)
    }

    finalize_options!(&'a impl DeviceSlice<i32>);
    shared_expert_options!(&'a impl DeviceSlice<T>);
}

impl<'a, T: Element> MoeReduction<'a, T> {
    /// `outputs` is `[experts, tokens, hidden]`, and `weights` is `[experts, tokens]`. Any spare
    /// room comes after the last expert.
    pub fn new(
        outputs: &'a impl DeviceSlice<T>,
        weights: &'a impl DeviceSlice<f32>,
        experts: usize,
    ) -> Self {
        Self(Input::from(outputs))
            .with_stage(Stages::MOE_REDUCTION)
            .with_tensor(Operand::ExpertWeights, weights)
            .with(|recipe| recipe.experts.slots = experts)
    }

    shared_expert_options!(&'a impl DeviceSlice<T>);
}

impl<'a, T, S: DeviceSlice<T>> From<&'a S> for Input<'a, T> {
    fn from(tensor: &'a S) -> Self {
        Self(Parts::new().with_tensor(Operand::Input, tensor), PhantomData)
    }
}
