//! A job's tensors on one simulated GPU, and the kernels that write, reduce and overwrite them.

use std::time::Duration;

use allfuse_kernels::abi::Address;
use allfuse_reference::{Format, Fusion, Norm, Outputs, QuantizedBytes, Quantizer, Tensor};

use super::job::{Job, Operand, shape};
use super::others::Kind;
use super::world::World;
use crate::verifier::model::address_map::AddressMap;
use crate::verifier::model::gpu::Gpu;
use crate::verifier::model::memory::Memory;
use crate::{Call, Collective, DType, Input, MoeFinalize, MoeReduction, Quantized, RmsNorm, Shape};

/// Fills tensors that are yet to be written. It is not NaN, which would be accepted after a fault.
const UNWRITTEN: u8 = 0x45;
const FP8_NAN: u8 = 0x7F;

/// The rank and stream of a call, and its index among the rank's calls.
#[derive(Clone, Copy)]
pub(crate) struct CallSite {
    pub rank: usize,
    pub stream: usize,
    pub call: usize,
    /// Whether admission comes first. `None` leaves that to the communicator.
    pub is_admitted: Option<bool>,
}

/// Where a rank's tensors are. Those that the call lacks are at zero.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tensors {
    kind: Kind,
    rank: usize,
    input: Address,
    indices: Address,
    expert_weights: Address,
    shared_expert: Address,
    bias: Address,
    residual: Address,
    weight: Address,
    pre_weight: Address,
    total: Address,
    normed: Address,
    quantized: Address,
    scales: Address,
}

impl Tensors {
    /// Enough to plan a call.
    pub(crate) fn none(kind: Kind) -> Self {
        Self { kind, ..Self::default() }
    }

    /// Gives a rank the job's tensors, and queues its kernels on a stream of that rank's GPU.
    pub(crate) fn queue(
        job: &Job,
        world: &World,
        CallSite { rank, stream, call, is_admitted }: CallSite,
        gpu: &mut Gpu,
        address_map: &mut AddressMap,
    ) -> Self {
        let (member, Fusion { problem, experts, bias, .. }) = (&world.ranks[rank], &job.fusion);
        let [total, rows, quantized, scales] = output_bytes(&job.fusion, job.kind);
        let copy = |from, to, bytes, delay| {
            // SAFETY: the launch is only captured.
            member.capture(|raw| unsafe { member.producer.copy(from, to, bytes, delay, raw) })
        };
        let buffer = job.registered.then(|| member.registered[call]);
        let mut unwritten = |bytes| address_map.add_tensor(rank, &vec![UNWRITTEN; bytes], true);
        let overwrite = buffer.filter(|_| !job.in_place);
        let overwrite = overwrite.map(|buffer| copy(unwritten(rows), buffer, rows, Duration::ZERO));
        let [total, normed, quantized, scales] = [total, rows, quantized, scales].map(unwritten);

        let mut operand = |operand, values: Option<&[u8]>| {
            let Some(values) = values else { return 0 };
            // The producer copies whole packs.
            let is_produced = job.produced == Some(operand) && values.len().is_multiple_of(16);
            let bytes = if is_produced { &vec![UNWRITTEN; values.len()] } else { values };
            let is_replaced = match operand {
                Operand::Input => job.in_place && experts.is_empty(),
                Operand::Residual => job.in_place,
                _ => false,
            };
            let tensor = match buffer.filter(|_| operand == Operand::Input) {
                Some(buffer) => {
                    address_map.fill(rank, buffer, bytes);
                    buffer
                }
                None => address_map.add_tensor(rank, bytes, is_produced || is_replaced),
            };
            if is_produced {
                let source = address_map.add_tensor(rank, values, false);
                gpu.queue(stream, copy(source, tensor, values.len(), Duration::from_micros(1)));
            }
            tensor
        };
        let (norm, experts) = (problem.norm.as_ref(), experts.get(rank));
        let input = experts.map_or(&problem.inputs[rank], |experts| &experts.rows);
        let indices = experts.and_then(|experts| experts.indices.as_deref());
        let indices = operand(Operand::Indices, indices.map(bytemuck::cast_slice));
        let mut operand =
            |which, values: Option<&Tensor>| operand(which, values.map(Tensor::bytes));
        let mut tensors = Self {
            kind: job.kind,
            rank,
            input: operand(Operand::Input, Some(input)),
            indices,
            expert_weights: operand(Operand::Routing, experts.and_then(|it| it.weights.as_ref())),
            shared_expert: operand(Operand::Shared, experts.and_then(|it| it.shared.as_ref())),
            bias: operand(Operand::Bias, bias.as_ref()),
            residual: operand(Operand::Residual, norm.and_then(|norm| norm.residual.as_ref())),
            weight: operand(Operand::Weight, norm.map(|norm| &norm.weight)),
            pre_weight: operand(
                Operand::PreWeight,
                norm.and_then(|it| it.forms.pre_weight.as_ref()),
            ),
            total,
            normed,
            quantized,
            scales,
        };
        if job.in_place {
            tensors.replace_operands(&job.fusion);
        }

        let call = tensors.call(&job.fusion).plan(job.plan).pdl(job.pdl).release(job.release);
        // SAFETY: the launch is only captured.
        let kernels = member.capture(|raw| unsafe {
            match is_admitted {
                Some(is_admitted) => member.communicator.try_launch(&call, raw, |_, _| is_admitted),
                None => member.communicator.launch(&call, raw),
            }
        });
        gpu.queue(stream, kernels);
        overwrite.into_iter().for_each(|kernels| gpu.queue(stream, kernels));
        tensors
    }

    pub(crate) fn call(&self, fusion: &Fusion) -> Call {
        let (Kind { collective, op, root }, Self { rank, input, total, .. }) = (self.kind, *self);
        let shape @ Shape { tokens, hidden, dtype } = shape(&fusion.problem);
        let (count, row_bytes) = (tokens * hidden, shape.row_bytes());
        let first = (self.kind.rows(&fusion.problem, rank).start * hidden) as u64;
        let share = |whole| whole + first * fusion.problem.total_format().bytes() as u64;
        let norm = fusion.problem.norm.as_ref().map(|Norm { residual, forms, .. }| {
            let mut norm = self.norm(fusion.quantizer).residual_out(share(self.total));
            norm = residual.iter().map(|_| share(self.residual)).fold(norm, RmsNorm::residual_in);
            norm = forms.pre_weight.iter().map(|_| self.pre_weight).fold(norm, RmsNorm::pre_norm);
            norm = if forms.is_layer_norm { norm.layer_norm(None) } else { norm };
            if fusion.problem.total_format() == Format::F32 { norm.f32_residual() } else { norm }
        });
        let call = match (collective, norm) {
            (Collective::AllReduce, None) => Call::all_reduce(shape, self.input(fusion), total),
            (Collective::AllReduce, Some(norm)) => Call::fused(shape, self.input(fusion), norm),
            (Collective::FlatAllReduce, _) => Call::flat_all_reduce(count, dtype, op, input, total),
            (Collective::AllGather, _) => Call::all_gather_columns(tokens, row_bytes, input, total),
            (Collective::Broadcast, _) => Call::broadcast(tokens * row_bytes, root, input, total),
            (Collective::Reduce, _) => Call::reduce(count, dtype, op, root, input, total),
            (Collective::ReduceScatter, None) => {
                Call::reduce_scatter(shape, op, input, share(total))
            }
            (Collective::ReduceScatter, Some(norm)) => {
                let normed = self.normed + first * dtype.bytes() as u64;
                Call::reduce_scatter_norm(shape, input, norm.normed(normed))
            }
            (Collective::ShardedNorm, _) => {
                Call::sharded_norm(shape, self.input(fusion), norm.unwrap())
            }
            (Collective::SplitNorm, _) => Call::split_norm(shape, input, self.norm(None)),
            (Collective::Argmax, _) => {
                Call::argmax(shape, rank * hidden, input, total, total + 4 * tokens as u64)
            }
        };
        if fusion.bias.is_some() { call.bias(self.bias) } else { call }
    }

    /// The outputs, once the quantised ones have been found to follow from them.
    pub(crate) fn outputs(&self, fusion: &Fusion, memory: &Memory) -> Outputs {
        self.outputs_after(fusion, memory, |_, _| ())
    }

    /// The same, but any quantised value or scale may be NaN. Without clusters a block can give up
    /// between the norm and the quantiser.
    pub(crate) fn outputs_cut_short(&self, fusion: &Fusion, memory: &Memory) -> Outputs {
        self.outputs_after(fusion, memory, |found, normed| {
            let Some(quantizer) = fusion.quantizer else { return };
            let right = quantizer.apply(normed, fusion.problem.hidden);
            let values = found.values.iter_mut().zip(right.values);
            values.filter(|(found, _)| **found == FP8_NAN).for_each(|(nan, right)| *nan = right);
            let scales = found.scales.as_chunks_mut().0.iter_mut().zip(right.scales.as_chunks().0);
            let lost = scales.filter(|(found, _)| f32::from_le_bytes(**found).is_nan());
            lost.for_each(|(nan, right)| *nan = *right);
        })
    }

    fn outputs_after(
        &self,
        fusion: &Fusion,
        memory: &Memory,
        excuse: impl FnOnce(&mut QuantizedBytes, &Tensor),
    ) -> Outputs {
        let starts = [self.total, self.normed, self.quantized, self.scales];
        let sizes = output_bytes(fusion, self.kind);
        let [total, normed, values, scales] = std::array::from_fn(|i| {
            bytemuck::pod_collect_to_vec(&memory.read(self.rank, starts[i], sizes[i]))
        });
        let problem = &fusion.problem;
        let normed = problem.norm.is_some().then(|| Tensor::from_bytes(problem.format(), normed));
        let total = Some(Tensor::from_bytes(problem.total_format(), total));
        let outputs = Outputs { total, normed };
        let mut quantized = QuantizedBytes { values, scales };
        if let Some(normed) = &outputs.normed {
            excuse(&mut quantized, normed);
        }
        let verdict = fusion.check_quantized(&outputs, &quantized);
        verdict.unwrap_or_else(|wrong| panic!("rank {}: {wrong}", self.rank));
        self.kind.own_part(outputs, problem, self.rank)
    }

    /// Points each output at the operand that it may replace.
    fn replace_operands(&mut self, fusion: &Fusion) {
        if self.residual != 0 {
            self.total = self.residual;
        }
        if fusion.experts.is_empty() {
            *if fusion.problem.norm.is_some() { &mut self.normed } else { &mut self.total } =
                self.input;
        }
    }

    fn input(&self, fusion: &Fusion) -> Input {
        let Some(experts) = fusion.experts.get(self.rank) else { return self.input.into() };
        if experts.indices.is_none() {
            let reduction = MoeReduction::new(self.input, self.expert_weights, experts.slots);
            return reduction.shared_expert(self.shared_expert).into();
        }
        let rows = experts.rows.len() / fusion.problem.hidden;
        let finalize = MoeFinalize::new(self.input, rows, self.indices, experts.slots);
        finalize.weights(self.expert_weights, DType::F32).shared_expert(self.shared_expert).into()
    }

    fn norm(&self, quantizer: Option<Quantizer>) -> RmsNorm {
        let quantized = match quantizer {
            None => return RmsNorm::new(self.weight, self.normed),
            Some(Quantizer::PerToken) => Quantized::fp8_per_token(self.quantized, self.scales),
            Some(Quantizer::PerGroup(size)) => {
                Quantized::fp8_per_group(self.quantized, self.scales, size)
            }
            Some(other) => panic!("no schedule draws {other:?}"),
        };
        RmsNorm::quantized(self.weight, quantized).normed(self.normed)
    }
}

/// The sizes of the total, of `normed`, of the quantised values and of their scales.
fn output_bytes(Fusion { problem, quantizer, .. }: &Fusion, kind: Kind) -> [usize; 4] {
    let (rows, elements) = (problem.inputs[0].bytes().len(), problem.inputs[0].len());
    let groups = quantizer.map(|quantizer| elements / quantizer.group_size(problem.hidden));
    [
        kind.total_bytes(problem),
        rows,
        groups.map_or(0, |_| elements),
        groups.unwrap_or(0) * size_of::<f32>(),
    ]
}
