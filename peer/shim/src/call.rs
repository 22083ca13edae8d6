//! Mirrors the types of peer/harness/side.h, and turns the harness's calls into allfuse's.

use allfuse::DType::Bf16;
use allfuse::{Call, DeviceAddress, Op, Quantized, RawStream, Release, RmsNorm, Shape};
use allfuse_peer::Pattern;

const TOP_K: usize = 8;
const GROUP_SIZE: usize = 128;
const ROOT: usize = 0;
/// The elements between two rows in the pattern `Strides`.
const GAP: usize = 64;
const STREAMS: usize = 4;
const EPS: f32 = 1e-5;
const MULTIPLIER: f32 = 0.22;

/// When the next kernel may start.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(i32)]
pub enum Pdl {
    /// After this kernel has ended.
    #[default]
    Off,
    /// When this kernel has written its outputs.
    Late,
    /// As soon as this kernel has started.
    Early,
}

/// One rank's call. The fields must match `Call` in side.h, in order. Add new ones at the end, since
/// a baseline's shim reads the same struct.
#[derive(Default)]
#[repr(C)]
pub struct HarnessCall {
    pub(crate) pattern: Pattern,
    pub(crate) pdl: Pdl,
    pub(crate) rank: u32,
    pub(crate) hidden: u32,
    pub(crate) tokens: u32,
    pub(crate) stream: usize,
    pub(crate) input: DeviceAddress,
    pub(crate) sum: DeviceAddress,
    pub(crate) residual_in: DeviceAddress,
    pub(crate) residual_out: DeviceAddress,
    pub(crate) weight: DeviceAddress,
    pub(crate) normed: DeviceAddress,
    pub(crate) values: DeviceAddress,
    pub(crate) scales: DeviceAddress,
    pub(crate) given_scale: DeviceAddress,
    pub(crate) expert_rows: DeviceAddress,
    pub(crate) expert_weights: DeviceAddress,
    pub(crate) expert_indices: DeviceAddress,
    pub(crate) valid_rows: DeviceAddress,
    pub(crate) gate: DeviceAddress,
    pub(crate) second_row: DeviceAddress,
    pub(crate) f32_weight: DeviceAddress,
    pub(crate) f32_residual_in: DeviceAddress,
    pub(crate) f32_residual_out: DeviceAddress,
    pub(crate) amax_bound: DeviceAddress,
    pub(crate) streams_in: DeviceAddress,
    pub(crate) streams_out: DeviceAddress,
    pub(crate) post: DeviceAddress,
    pub(crate) comb: DeviceAddress,
    pub(crate) pre: DeviceAddress,
}

impl HarnessCall {
    pub(crate) fn stream(&self) -> RawStream {
        RawStream::new(std::ptr::with_exposed_provenance_mut::<u8>(self.stream))
    }

    /// The library's call in a world of this many `ranks`. Tokens times hidden is the size of the
    /// whole tensor: after a gather, or before a scatter.
    pub(crate) fn in_library(&self, ranks: usize) -> Call {
        use Pattern::*;
        let Self { input, sum, values, scales, given_scale, second_row, .. } = *self;
        let [rank, tokens, hidden] = [self.rank, self.tokens, self.hidden].map(|n| n as usize);
        let (shape, bytes) = (Shape::new(tokens, hidden, Bf16), tokens * hidden * Bf16.bytes());
        let with_residual =
            |norm: RmsNorm, from, to| norm.residual_in(from).residual_out(to).eps(EPS);
        let usual = |norm| with_residual(norm, self.residual_in, self.residual_out);
        let norm = usual(RmsNorm::new(self.weight, self.normed));
        let experts =
            allfuse::MoeFinalize::new(self.expert_rows, TOP_K * tokens, self.expert_indices, TOP_K)
                .weights(self.expert_weights, Bf16)
                .shared_expert(input);
        let fused = |norm| Call::fused(shape, input, norm);
        let quantized = |output| fused(usual(RmsNorm::quantized(self.weight, output)));
        let per_token = Quantized::fp8_per_token(values, scales);
        let per_group = Quantized::fp8_per_group(values, scales, GROUP_SIZE);
        let call = match self.pattern {
            Fused => fused(norm),
            Plain => Call::all_reduce(shape, input, sum),
            MoeFinalize => Call::fused(shape, experts, norm),
            ValidRows => Call::fused(shape, experts.valid_rows(self.valid_rows), norm),
            SharedGate => Call::fused(shape, experts.gated_shared_expert(input, self.gate), norm),
            F32Weights => fused(usual(RmsNorm::new(self.f32_weight, self.normed).f32_weights())),
            F32Residual => fused(
                with_residual(norm, self.f32_residual_in, self.f32_residual_out).f32_residual(),
            ),
            PreNorm => fused(norm.pre_norm(second_row)),
            Multiplier => fused(norm.multiplier(MULTIPLIER)),
            LayerNorm => fused(norm.layer_norm(Some(second_row))),
            RoundBeforeWeight => fused(norm.round_before_weight()),
            Bias => fused(norm).bias(second_row),
            Strides => {
                let stride = hidden + GAP;
                fused(norm).strides(
                    allfuse::Strides::default().input(stride).residual(stride).output(stride),
                )
            }
            HyperConnections => {
                let Self { streams_in, streams_out, post, comb, pre, .. } = *self;
                let streams =
                    allfuse::HyperConnections::new(STREAMS, streams_in, streams_out, post, comb);
                fused(
                    RmsNorm::new(self.weight, self.normed).eps(EPS).hyper_connections(streams, pre),
                )
            }
            Fp8Static => quantized(Quantized::fp8_static(values, given_scale)),
            Fp8Token => quantized(per_token),
            Fp8TokenBounded => quantized(per_token.amax_bound(self.amax_bound)),
            Fp8Group => quantized(per_group),
            Fp8GroupPowerOfTwo => quantized(per_group.power_of_two_scales()),
            Fp8GroupPacked => {
                quantized(Quantized::fp8_per_group_packed(values, scales, GROUP_SIZE))
            }
            Fp8GroupColumns => {
                quantized(Quantized::fp8_per_group_columns(values, scales, GROUP_SIZE))
            }
            Nvfp4 => quantized(Quantized::nvfp4(values, scales, given_scale)),
            Nvfp4Swizzled => quantized(Quantized::nvfp4_swizzled(values, scales, given_scale)),
            Nvfp4Swizzled8x4 => {
                quantized(Quantized::nvfp4_swizzled_8x4(values, scales, given_scale))
            }
            Mxfp8 => quantized(Quantized::mxfp8(values, scales)),
            Mxfp8Swizzled => quantized(Quantized::mxfp8_swizzled(values, scales)),
            Mxfp4 => quantized(Quantized::mxfp4(values, scales)),
            Mxfp4Swizzled => quantized(Quantized::mxfp4_swizzled(values, scales)),
            Int8Token => quantized(Quantized::int8_per_token(values, scales)),
            AllGather => Call::all_gather(bytes / ranks, input, sum),
            ReduceScatter => {
                Call::reduce_scatter(Shape::new(tokens * hidden, 1, Bf16), Op::Sum, input, sum)
            }
            Broadcast => Call::broadcast(bytes, ROOT, input, sum),
            ShardedNorm => {
                // The harness's residuals hold all rows, so a rank's share starts at an offset.
                let first_row = (rank * tokens.div_ceil(ranks)).min(tokens);
                let offset = (first_row * hidden * Bf16.bytes()) as u64;
                let norm =
                    with_residual(norm, self.residual_in + offset, self.residual_out + offset);
                Call::sharded_norm(shape, input, norm)
            }
            Argmax => {
                let (columns, indices) = (hidden / ranks, scales);
                Call::argmax(Shape::new(tokens, columns, Bf16), rank * columns, input, indices, sum)
            }
        };
        let release = if self.pdl == Pdl::Early { Release::Early } else { Release::Late };
        call.pdl(self.pdl != Pdl::Off).release(release)
    }
}

/// An empty call of this pattern, which tells what kernels it needs.
pub(crate) fn example(pattern: Pattern) -> Call {
    HarnessCall { pattern, ..Default::default() }.in_library(1)
}
