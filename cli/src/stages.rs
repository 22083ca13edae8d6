//! The operands of one rank's optional stages, in device memory.

use allfuse::{
    Buffer, DType, DeviceAddress, Input, MoeFinalize, MoeReduction, Quantized, Shape, Stream,
};
use allfuse_reference::{Experts, QuantizedBytes, Quantizer, Tensor};
use anyhow::Result;

use crate::patterns::quantization;
use crate::staged::dtype;

/// All but the experts' rows, which are the call's input.
pub struct StagedExperts {
    rows: usize,
    slots: usize,
    indices: Option<Buffer<i32>>,
    weights: Option<(Buffer<u8>, DType)>,
    routed_scale: f32,
    shared: Option<Buffer<u8>>,
}

impl StagedExperts {
    pub fn new(stream: &Stream, experts: &Experts, hidden: usize) -> Result<Self> {
        let upload = |tensor: &Tensor| stream.upload(tensor.bytes());
        let typed = |tensor: &Tensor| upload(tensor).map(|buffer| (buffer, dtype(tensor.format())));
        Ok(Self {
            rows: experts.rows.len() / hidden,
            slots: experts.slots,
            indices: experts.indices.as_ref().map(|indices| stream.upload(indices)).transpose()?,
            weights: experts.weights.as_ref().map(typed).transpose()?,
            routed_scale: experts.routed_scale,
            shared: experts.shared.as_ref().map(upload).transpose()?,
        })
    }

    pub fn input(&self, rows: DeviceAddress) -> Input {
        let weights = self.weights.as_ref().map(|(buffer, dtype)| (buffer.address(), *dtype));
        let shared = self.shared.iter().map(Buffer::address);
        let Some(indices) = &self.indices else {
            let reduction = MoeReduction::new(rows, weights.map_or(0, |(at, _)| at), self.slots);
            return shared.fold(reduction, MoeReduction::shared_expert).into();
        };
        let finalize = MoeFinalize::new(rows, self.rows, indices.address(), self.slots);
        let finalize = weights.map_or(finalize, |(at, dtype)| finalize.weights(at, dtype));
        shared.fold(finalize.routed_scale(self.routed_scale), MoeFinalize::shared_expert).into()
    }
}

pub struct StagedQuantizer {
    quantizer: Quantizer,
    given_scale: Buffer<f32>,
    values: Buffer<u8>,
    scales: Buffer<u8>,
}

impl StagedQuantizer {
    pub fn new(stream: &Stream, quantizer: Quantizer, shape: Shape) -> Result<Self> {
        let unwritten = |bytes| stream.upload(&vec![Quantizer::UNWRITTEN; bytes]);
        Ok(Self {
            quantizer,
            given_scale: stream.upload(quantizer.given_scale().as_slice())?,
            values: unwritten(quantization(quantizer).value_bytes(shape))?,
            scales: unwritten(quantization(quantizer).scale_bytes(shape))?,
        })
    }

    pub fn destination(&self) -> Quantized {
        let (values, scales) = (self.values.address(), self.scales.address());
        let given = self.given_scale.address();
        match self.quantizer {
            Quantizer::Static(_) => Quantized::fp8_static(values, given),
            Quantizer::PerToken => Quantized::fp8_per_token(values, scales),
            Quantizer::PerGroup(size) => Quantized::fp8_per_group(values, scales, size),
            Quantizer::Packed(size) => Quantized::fp8_per_group_packed(values, scales, size),
            Quantizer::Nvfp4(_) => Quantized::nvfp4(values, scales, given),
            Quantizer::Swizzled(_) => Quantized::nvfp4_swizzled(values, scales, given),
        }
    }

    pub fn wipe(&mut self) -> allfuse::Result<()> {
        let wipe =
            |buffer: &mut Buffer<u8>| buffer.write(&vec![Quantizer::UNWRITTEN; buffer.len()]);
        wipe(&mut self.values).and_then(|()| wipe(&mut self.scales))
    }

    pub fn read(&self) -> Result<QuantizedBytes> {
        Ok(QuantizedBytes { values: self.values.read()?, scales: self.scales.read()? })
    }
}
