//! Mirrors the types of peer/harness/side.h, and turns the harness's all-reduces into allfuse's.

use allfuse::{
    Call, DType, DeviceAddress, MoeFinalize, Quantized, RawStream, Release, RmsNorm, Shape,
};

const TOP_K: usize = 8;
pub(crate) const GROUP_SIZE: usize = 128;
const EPS: f32 = 1e-5;

/// What a call computes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(i32)]
#[allow(missing_docs, reason = "the names are those of `compare --pattern`")]
pub enum Pattern {
    #[default]
    Fused,
    Plain,
    Fp8Static,
    Fp8Token,
    Fp8Group,
    Fp8Packed,
    Nvfp4,
    MoeFinalize,
    ValidRows,
    SharedGate,
    F32Weights,
    F32Residual,
    PreNorm,
    Multiplier,
    LayerNorm,
    RoundBeforeWeight,
    Bias,
    Strides,
    Fp8TokenBounded,
    Fp8GroupColumns,
    Fp8GroupPowerOfTwo,
    Nvfp4Swizzled,
    Nvfp4Swizzled8x4,
    Mxfp8,
    Mxfp8Swizzled,
    Mxfp4,
    Mxfp4Swizzled,
    Int8Token,
    AllGather,
    ReduceScatter,
    Broadcast,
    ShardedNorm,
    Argmax,
}

impl Pattern {
    pub(crate) fn in_library(self) -> allfuse::Pattern {
        HarnessCall { pattern: self, ..Default::default() }.in_library().pattern()
    }
}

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

/// One rank's call. The fields must match `Call` in side.h, in order.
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
}

impl HarnessCall {
    pub(crate) fn stream(&self) -> RawStream {
        RawStream::new(std::ptr::with_exposed_provenance_mut::<u8>(self.stream))
    }

    pub(crate) fn shape(&self) -> Shape {
        Shape::new(self.tokens as usize, self.hidden as usize, DType::Bf16)
    }

    /// The library's all-reduce for this call. A baseline build has no other collective.
    pub(crate) fn in_library(&self) -> Call {
        #[cfg(feature = "current")]
        if let Some(call) = self.model_form() {
            return self.with_pdl(call);
        }
        let shape = self.shape();
        self.with_pdl(match self.pattern {
            Pattern::Plain => Call::all_reduce(shape, self.input, self.sum),
            Pattern::MoeFinalize => Call::fused(shape, self.experts(), self.norm()),
            _ => Call::fused(shape, self.input, self.norm()),
        })
    }

    pub(crate) fn with_pdl(&self, call: Call) -> Call {
        let release = if self.pdl == Pdl::Early { Release::Early } else { Release::Late };
        call.pdl(self.pdl != Pdl::Off).release(release)
    }

    pub(crate) fn experts(&self) -> MoeFinalize {
        MoeFinalize::new(self.expert_rows, TOP_K * self.tokens as usize, self.expert_indices, TOP_K)
            .weights(self.expert_weights, DType::Bf16)
            .shared_expert(self.input)
    }

    pub(crate) fn norm(&self) -> RmsNorm {
        let Self { weight, values, scales, given_scale, .. } = *self;
        let quantized = |output| RmsNorm::quantized(weight, output);
        self.with_residual(match self.pattern {
            Pattern::Fp8Static => quantized(Quantized::fp8_static(values, given_scale)),
            Pattern::Fp8Token => quantized(Quantized::fp8_per_token(values, scales)),
            Pattern::Fp8Group => quantized(Quantized::fp8_per_group(values, scales, GROUP_SIZE)),
            Pattern::Fp8Packed => {
                quantized(Quantized::fp8_per_group_packed(values, scales, GROUP_SIZE))
            }
            Pattern::Nvfp4 => quantized(Quantized::nvfp4(values, scales, given_scale)),
            _ => RmsNorm::new(weight, self.normed),
        })
    }

    pub(crate) fn with_residual(&self, norm: RmsNorm) -> RmsNorm {
        norm.residual_in(self.residual_in).residual_out(self.residual_out).eps(EPS)
    }
}
