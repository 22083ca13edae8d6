//! The safe layer's stages, held to the calls that they stand for.

mod forms;

use allfuse::typed::{self, AllReduce};
use allfuse::{
    Buffer, Call, Collective, Communicator, Config, DType, MoeFinalize, MoeReduction, Quantization,
    Quantized, Result, RmsNorm, Shape, Stream, bf16,
};

use crate::rig::{Machine, Rank};

const SHAPE: Shape = Shape::new(3, 64, DType::Bf16);
const SLOTS: usize = 2;
const GROUP: usize = 32;
const STRIDE: usize = 88;

struct Tensors {
    rows: Buffer<bf16>,
    x: Buffer<bf16>,
    weight: Buffer<bf16>,
    bias: Buffer<bf16>,
    indices: Buffer<i32>,
    gates: Buffer<f32>,
    narrow_gates: Buffer<bf16>,
    scale: Buffer<f32>,
    count: Buffer<i32>,
    shared_gate: Buffer<bf16>,
    f32_rows: [Buffer<f32>; 3],
    /// `post`, `comb` and `pre` of two streams.
    mixing: [Buffer<f32>; 3],
    streams: Buffer<bf16>,
    f32_x: Buffer<f32>,
    f32_out: Buffer<f32>,
    /// Its rows lie [`STRIDE`] apart, and it ends with the last.
    view: Buffer<bf16>,
    out: Buffer<bf16>,
    values: Buffer<u8>,
    float_scales: Buffer<f32>,
    byte_scales: Buffer<u8>,
}

impl Tensors {
    fn new(stream: &Stream, quantization: Quantization) -> Result<Self> {
        let wave = |len: usize, step: f32| (0..len).map(move |at| (1.0 + at as f32 * step).sin());
        let narrow =
            |len, step| stream.upload(&Vec::from_iter(wave(len, step).map(bf16::from_f32)));
        let wide = |len, step| stream.upload(&Vec::from_iter(wave(len, step)));
        let (len, slots) = (SHAPE.tokens * SHAPE.hidden, SHAPE.tokens * SLOTS);
        let scale_bytes = quantization.scale_bytes(SHAPE);
        Ok(Self {
            rows: narrow(SLOTS * len, 0.1)?,
            x: narrow(len, 0.2)?,
            weight: narrow(SHAPE.hidden, 0.3)?,
            bias: narrow(SHAPE.hidden, 0.4)?,
            indices: stream.upload(&[5, 0, -1, 3, 2, 2])?,
            gates: wide(slots, 0.5)?,
            narrow_gates: narrow(slots, 0.6)?,
            scale: stream.upload(&[0.5])?,
            count: stream.upload(&[4])?,
            shared_gate: narrow(SHAPE.tokens, 0.7)?,
            f32_rows: [0.8, 0.9, 1.0].map(|step| wide(SHAPE.hidden, step).unwrap()),
            mixing: [(slots, 1.4), (2 * slots, 1.5), (slots, 1.6)]
                .map(|(len, step)| wide(len, step).unwrap()),
            streams: narrow(2 * len, 1.7)?,
            f32_x: wide(len, 1.1)?,
            f32_out: wide(len, 1.2)?,
            view: narrow((SHAPE.tokens - 1) * STRIDE + SHAPE.hidden, 1.3)?,
            out: stream.upload(&vec![bf16::ZERO; len])?,
            values: stream.upload(&vec![0; quantization.value_bytes(SHAPE)])?,
            float_scales: stream.upload(&vec![0.0; scale_bytes / 4])?,
            byte_scales: stream.upload(&vec![0; scale_bytes])?,
        })
    }

    fn outputs(&self) -> Vec<u8> {
        let narrow = [&self.out, &self.view, &self.streams].map(|it| it.read().unwrap()).concat();
        let wide = [&self.float_scales, &self.f32_out].map(|it| it.read().unwrap()).concat();
        let bytes = [&self.values, &self.byte_scales].map(|it| it.read().unwrap()).concat();
        [bytemuck::cast_slice(&narrow), bytemuck::cast_slice(&wide), &bytes[..]].concat()
    }
}

/// Makes the call both ways, on one rank. The layer has nothing that depends on the back end.
fn assert_same(
    quantization: Quantization,
    raw: impl Fn(&Tensors) -> Call,
    safe: impl Fn(&mut Tensors, &Communicator, &Stream) -> Result<()>,
) {
    let stream = allfuse::Device::cpu(Default::default()).stream().unwrap();
    let call = raw(&Tensors::new(&stream, quantization).unwrap());
    let (pattern, mut config) = (call.pattern(), Config::new(DType::Bf16));
    if call.collective() != Collective::AllReduce {
        config = config.collective(call.collective());
    }
    let group = Machine::cpu(false).connect(1, config.pattern(DType::Bf16, pattern));
    let rank = &group.ranks[0];
    let [expected, mut found] = [(); 2].map(|()| Tensors::new(&rank.stream, quantization).unwrap());
    rank.launch(&raw(&expected)).unwrap();
    assert_ne!(found.outputs(), expected.outputs(), "{pattern} wrote nothing");
    safe(&mut found, &rank.communicator, &rank.stream).unwrap();
    assert_eq!(found.outputs(), expected.outputs(), "{pattern}");
}

#[test]
fn every_quantization_is_passed_on() {
    use Quantization::*;
    let fp8 = [
        Fp8Static,
        Fp8PerToken,
        Fp8PerGroup(GROUP),
        Fp8PerGroupPacked(GROUP),
        Fp8PerGroupColumns(GROUP),
    ];
    let blocks =
        [Nvfp4, Nvfp4Swizzled, Nvfp4Swizzled8x4, Mxfp8, Mxfp8Swizzled, Mxfp4, Mxfp4Swizzled];
    for kind in fp8.into_iter().chain(blocks).chain([Int8PerToken]) {
        let raw = |t: &Tensors| {
            let (values, scale) = (t.values.address(), t.scale.address());
            let (floats, bytes) = (t.float_scales.address(), t.byte_scales.address());
            let quantized = match kind {
                Fp8Static => Quantized::fp8_static(values, scale),
                Fp8PerToken => Quantized::fp8_per_token(values, floats),
                Fp8PerGroup(size) => Quantized::fp8_per_group(values, floats, size),
                Fp8PerGroupPacked(size) => Quantized::fp8_per_group_packed(values, bytes, size),
                Nvfp4 => Quantized::nvfp4(values, bytes, scale),
                Nvfp4Swizzled => Quantized::nvfp4_swizzled(values, bytes, scale),
                Nvfp4Swizzled8x4 => Quantized::nvfp4_swizzled_8x4(values, bytes, scale),
                Fp8PerGroupColumns(size) => Quantized::fp8_per_group_columns(values, floats, size),
                Mxfp8 => Quantized::mxfp8(values, bytes),
                Mxfp8Swizzled => Quantized::mxfp8_swizzled(values, bytes),
                Mxfp4 => Quantized::mxfp4(values, bytes),
                Mxfp4Swizzled => Quantized::mxfp4_swizzled(values, bytes),
                _ => Quantized::int8_per_token(values, floats),
            };
            let norm = RmsNorm::quantized(t.weight.address(), quantized).normed(t.out.address());
            Call::fused(SHAPE, t.x.address(), norm)
        };
        assert_same(kind, raw, |t, rank, stream| {
            use typed::Quantized;
            let Tensors { values, scale, float_scales: floats, byte_scales: bytes, .. } = t;
            let quantized = match kind {
                Fp8Static => Quantized::fp8_static(values, scale),
                Fp8PerToken => Quantized::fp8_per_token(values, floats),
                Fp8PerGroup(size) => Quantized::fp8_per_group(values, floats, size),
                Fp8PerGroupPacked(size) => Quantized::fp8_per_group_packed(values, bytes, size),
                Nvfp4 => Quantized::nvfp4(values, bytes, scale),
                Nvfp4Swizzled => Quantized::nvfp4_swizzled(values, bytes, scale),
                Nvfp4Swizzled8x4 => Quantized::nvfp4_swizzled_8x4(values, bytes, scale),
                Fp8PerGroupColumns(size) => Quantized::fp8_per_group_columns(values, floats, size),
                Mxfp8 => Quantized::mxfp8(values, bytes),
                Mxfp8Swizzled => Quantized::mxfp8_swizzled(values, bytes),
                Mxfp4 => Quantized::mxfp4(values, bytes),
                Mxfp4Swizzled => Quantized::mxfp4_swizzled(values, bytes),
                _ => Quantized::int8_per_token(values, floats),
            };
            let call = AllReduce::rms_norm_quantized(&t.x, &t.weight, quantized);
            call.normed(&mut t.out).launch(rank, stream)
        });
    }
}

#[test]
fn experts_and_a_bias_are_passed_on() {
    let unused = Quantization::Fp8Static;
    let finalize = |t: &Tensors| MoeFinalize::new(t.rows.address(), 6, t.indices.address(), SLOTS);
    assert_same(
        unused,
        |t| {
            let moe = finalize(t).weights(t.gates.address(), DType::F32).routed_scale(2.5);
            let moe = moe.shared_expert(t.x.address());
            Call::all_reduce(SHAPE, moe, t.out.address()).bias(t.bias.address())
        },
        |t, rank, stream| {
            let moe = typed::MoeFinalize::new(&t.rows, &t.indices, SLOTS).weights(&t.gates);
            let moe = moe.routed_scale(2.5).shared_expert(&t.x);
            AllReduce::sum(moe, SHAPE.hidden, &mut t.out).bias(&t.bias).launch(rank, stream)
        },
    );
    assert_same(
        unused,
        |t| {
            let moe = finalize(t).weights(t.narrow_gates.address(), DType::Bf16);
            Call::all_reduce(SHAPE, moe, t.out.address())
        },
        |t, rank, stream| {
            let moe = typed::MoeFinalize::new(&t.rows, &t.indices, SLOTS);
            let moe = moe.narrow_weights(&t.narrow_gates);
            AllReduce::sum(moe, SHAPE.hidden, &mut t.out).launch(rank, stream)
        },
    );
    assert_same(
        unused,
        |t| {
            let moe = MoeReduction::new(t.rows.address(), t.gates.address(), SLOTS);
            let norm = RmsNorm::new(t.weight.address(), t.out.address());
            Call::fused(SHAPE, moe.shared_expert(t.x.address()), norm)
        },
        |t, rank, stream| {
            let moe = typed::MoeReduction::new(&t.rows, &t.gates, SLOTS).shared_expert(&t.x);
            AllReduce::rms_norm(moe, &t.weight, &mut t.out).launch(rank, stream)
        },
    );
}

#[test]
fn wrong_lengths_are_named() {
    use typed::{MoeFinalize, MoeReduction, Quantized};
    let group = Machine::cpu(false).connect(1, Config::new(DType::Bf16));
    let Rank { communicator, stream, .. } = &group.ranks[0];
    let Tensors {
        rows,
        x,
        weight,
        indices,
        gates,
        scale,
        mut out,
        mut values,
        mut float_scales,
        ..
    } = Tensors::new(stream, Quantization::Fp8PerToken).unwrap();
    let refused = |result: Result<()>, cause: &str| {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    };

    let mut sum = |input: typed::Input<bf16>, cause| {
        refused(AllReduce::sum(input, SHAPE.hidden, &mut out).launch(communicator, stream), cause);
    };
    sum(MoeFinalize::new(&rows, &indices, 4).into(), "`expert indices` has 6 elements, not 8");
    sum(MoeFinalize::new(&rows, &indices, SLOTS).weights(&scale).into(), "`expert weights` has 1");
    sum(MoeFinalize::new(&rows, &indices, SLOTS).shared_expert(&weight).into(), "`shared_expert`");
    sum(MoeReduction::new(&x, &gates, SLOTS).into(), "`expert rows` has 192 elements, not 384");
    let call = AllReduce::sum(&x, SHAPE.hidden, &mut out).bias(&x);
    refused(call.launch(communicator, stream), "`bias` has 192 elements, not 64");

    let quantize = |quantized: Quantized, cause| {
        let call = AllReduce::rms_norm_quantized(&x, &weight, quantized);
        refused(call.launch(communicator, stream), cause);
    };
    quantize(Quantized::fp8_static(&mut values, &gates), "`scale` has 6 elements, not 1");
    quantize(Quantized::fp8_per_group(&mut values, &mut float_scales, GROUP), "`scales` has 3");
    quantize(Quantized::fp8_per_group(&mut values, &mut float_scales, 48), "does not divide");
    quantize(Quantized::fp8_static(&mut stream.upload(&[0]).unwrap(), &scale), "`quantized` has 1");
}
