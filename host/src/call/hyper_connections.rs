//! Several residual streams for each token, which take the place of the residual add.

use allfuse_kernels::abi::stages::{MAX_STREAMS, Stages};

use super::builder::{Builder, Parts, builders};
use super::{Call, Input, Operand, RmsNorm};
use crate::shape::Extent;
use crate::{Collective, DeviceAddress, Shape};

/// How the sum is mixed into a token's `n` residual streams, as in DeepSeek V4. In f32 from left to
/// right, with no fused multiply-add, and where `rn` rounds to the element type:
///
/// ```text
/// residual_out[j] = rn(post[j] * sum + comb[0][j] * residual_in[0] + ... + comb[n-1][j] * residual_in[n-1])
/// ```
///
/// It needs [`Pattern::hyper_connections`](crate::Pattern::hyper_connections).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct HyperConnections(Parts<DeviceAddress>);

builders!(HyperConnections; field: 0, tensor: DeviceAddress);

impl HyperConnections {
    /// The most streams of a token.
    pub const MAX_STREAMS: usize = MAX_STREAMS;

    /// The residuals are [tokens, streams, hidden], and may be one tensor. `post` is [tokens, streams] of
    /// f32, and `comb` [tokens, streams, streams].
    pub fn new(
        streams: usize,
        residual_in: DeviceAddress,
        residual_out: DeviceAddress,
        post: DeviceAddress,
        comb: DeviceAddress,
    ) -> Self {
        Self(Parts::of_streams(streams, [residual_in, residual_out, post, comb]))
    }
}

impl<Tensor: Copy> Parts<Tensor> {
    /// The parts of hyper-connections: the old streams, the new ones, `post` and `comb`.
    pub(crate) fn of_streams(streams: usize, tensors: [Tensor; 4]) -> Self {
        use Operand::*;
        let mut parts = Self::new().with_stage(Stages::HYPER_CONNECTIONS);
        parts.recipe.streams = streams;
        for (operand, tensor) in [StreamsIn, StreamsOut, Post, Comb].into_iter().zip(tensors) {
            parts.set(operand, Some(tensor));
        }
        parts
    }
}

impl Call {
    /// Sums every rank's `input` and mixes it into the streams, with no norm. That suits a layer that
    /// computes `pre` from the new streams.
    pub fn hyper_connected(
        shape: Shape,
        input: impl Into<Input>,
        streams: HyperConnections,
    ) -> Self {
        Self::of(Collective::AllReduce, Extent::Rows(shape), streams.0.merged(&input.into().0))
    }
}

impl RmsNorm {
    /// Mixes the sum into the streams in place of the residual add, and normalises
    /// `rn(pre[0] * residual_out[0] + ... + pre[n-1] * residual_out[n-1])`. `pre` is [tokens, streams] of f32.
    /// The norm takes no residual of its own.
    pub fn hyper_connections(self, streams: HyperConnections, pre: DeviceAddress) -> Self {
        Self(self.0.merged(&streams.0)).with_tensor(Operand::Pre, pre)
    }
}
