//! Several residual streams for each token.

use std::marker::PhantomData;

use super::tensor::Tensor;
use super::{AllReduce, DeviceSlice, Element, Input, Norm, Sum};
use crate::call::{Builder, IntoTensor, Operand, Parts};

/// [`HyperConnections`](crate::HyperConnections), on typed tensors.
#[must_use]
pub struct HyperConnections<'a, T>(Parts<Tensor<'a>>, PhantomData<T>);

impl<'a, T: Element> HyperConnections<'a, T> {
    /// Mixes the sum and the `streams` rows that each token has in `residual_in` into `residual_out`.
    pub fn new(
        streams: usize,
        residual_in: &'a impl DeviceSlice<T>,
        residual_out: &'a mut impl DeviceSlice<T>,
        post: &'a impl DeviceSlice<f32>,
        comb: &'a impl DeviceSlice<f32>,
    ) -> Self {
        let (from, to) = (residual_in.into_tensor(), residual_out.into_tensor());
        Self::of(streams, [from, to, post.into_tensor(), comb.into_tensor()])
    }

    /// As [`new`](Self::new), with the new streams written over the old.
    pub fn in_place(
        streams: usize,
        residual: &'a mut impl DeviceSlice<T>,
        post: &'a impl DeviceSlice<f32>,
        comb: &'a impl DeviceSlice<f32>,
    ) -> Self {
        let residual = residual.into_tensor();
        Self::of(streams, [residual, residual, post.into_tensor(), comb.into_tensor()])
    }

    fn of(streams: usize, tensors: [Tensor<'a>; 4]) -> Self {
        Self(Parts::of_streams(streams, tensors), PhantomData)
    }
}

impl<'a, T: Element> AllReduce<'a, T, Sum<'a, T>> {
    /// As [`Call::hyper_connected`](crate::Call::hyper_connected), for rows of `hidden` elements.
    pub fn hyper_connected(
        input: impl Into<Input<'a, T>>,
        hidden: usize,
        streams: HyperConnections<'a, T>,
    ) -> Self {
        Self::new(input.into(), hidden, Sum(PhantomData)).with_streams(streams)
    }
}

impl<'a, T: Element, W: Element> AllReduce<'a, T, Norm<'a, T, W>> {
    /// As [`RmsNorm::hyper_connections`](crate::RmsNorm::hyper_connections).
    pub fn hyper_connections(
        self,
        streams: HyperConnections<'a, T>,
        pre: &'a impl DeviceSlice<f32>,
    ) -> Self {
        self.with_streams(streams).with_tensor(Operand::Pre, pre)
    }
}

impl<'a, T, Fusion> AllReduce<'a, T, Fusion> {
    fn with_streams(mut self, streams: HyperConnections<'a, T>) -> Self {
        self.draft.parts = self.draft.parts.merged(&streams.0);
        self
    }
}
