//! A job's tensors on one simulated GPU, and the kernels that write, reduce and overwrite them.

use std::collections::BTreeMap;
use std::time::Duration;

use allfuse_reference::{Format, Fusion, Outputs, QuantizedBytes, Tensor};

use super::job::Job;
use super::recipe::{contents, writes};
use super::world::World;
use crate::fixture::{Operand, RankInfo};
use crate::verifier::model::address_map::AddressMap;
use crate::verifier::model::gpu::Gpu;
use crate::verifier::model::memory::Memory;
use crate::{Call, Collective};

/// Fills tensors that are yet to be written. It is not NaN, which would be accepted after a fault.
const UNWRITTEN: u8 = 0x45;
/// Repeated, it is a NaN in every element type.
const NAN: u8 = 0xFF;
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

/// Where a rank's tensors are.
#[derive(Clone, Copy)]
pub(crate) struct Tensors {
    call: Call,
    rank: RankInfo,
}

impl Tensors {
    /// Gives a rank the job's tensors, and queues its kernels on a stream of that rank's GPU.
    pub(crate) fn queue(
        job: &Job,
        world: &World,
        CallSite { rank, stream, call, is_admitted }: CallSite,
        gpu: &mut Gpu,
        address_map: &mut AddressMap,
    ) -> Self {
        let (member, recipe) = (&world.ranks[rank], job.recipe(rank));
        let rank_info = member.communicator.rank_info();
        let copy = |from, to, bytes, delay| {
            // SAFETY: the launch is only captured.
            member.capture(|raw| unsafe { member.producer.copy(from, to, bytes, delay, raw) })
        };
        let registered = job.registered.then(|| member.registered[call]);
        // For each output that replaces a tensor, the start of that tensor.
        let mut replaced = BTreeMap::<_, u64>::new();
        let call = recipe.call(|operand| {
            let layout = recipe.layout(operand, rank_info)?;
            if writes(&recipe, operand) {
                let own = || {
                    address_map.add_tensor(rank, &vec![UNWRITTEN; layout.bytes() as usize], true)
                };
                return Some(
                    replaced.get(&operand).map_or_else(own, |start| start + layout.offset),
                );
            }
            let (values, output) =
                (contents(&job.fusion, rank, operand)?, job.replacement(operand));
            // The producer copies whole packs.
            let is_produced = job.produced == Some(operand) && values.len().is_multiple_of(16);
            let bytes = if is_produced { &vec![UNWRITTEN; values.len()] } else { values };
            let start = match registered.filter(|_| operand == Operand::Input) {
                Some(buffer) => {
                    address_map.fill(rank, buffer, bytes);
                    buffer
                }
                None => address_map.add_tensor(rank, bytes, is_produced || output.is_some()),
            };
            if is_produced {
                let source = address_map.add_tensor(rank, values, false);
                gpu.queue(stream, copy(source, start, values.len(), Duration::from_micros(1)));
            }
            replaced.extend(output.map(|output| (output, start)));
            Some(if operand == Operand::ResidualIn { start + layout.offset } else { start })
        });

        let call = call.plan(job.plan).pdl(job.pdl).release(job.release);
        // SAFETY: the launch is only captured.
        let kernels = member.capture(|raw| unsafe {
            match is_admitted {
                Some(is_admitted) => member.communicator.try_launch(&call, raw, |_, _| is_admitted),
                None => member.communicator.launch(&call, raw),
            }
        });
        gpu.queue(stream, kernels);
        if let Some(buffer) = registered.filter(|_| !job.in_place) {
            let bytes = job.fusion.problem.inputs[rank].bytes().len();
            let source = address_map.add_tensor(rank, &vec![UNWRITTEN; bytes], false);
            gpu.queue(stream, copy(source, buffer, bytes, Duration::ZERO));
        }
        Self { call, rank: rank_info }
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
        let (problem, read) = (&fusion.problem, |operand| self.read(operand, memory));
        let whole = |operand, format: Format| {
            let mut bytes = read(operand);
            bytes.resize(bytes.len().max(problem.inputs[0].len() * format.bytes()), NAN);
            Tensor::from_bytes(format, bytes)
        };
        let output = || whole(Operand::Output, problem.format());
        let total = match (self.call.collective(), &problem.norm) {
            (Collective::SplitNorm, _) => None,
            (Collective::Argmax, _) => {
                let bytes = [Operand::Columns, Operand::Output].map(read).concat();
                Some(Tensor::from_bytes(problem.format(), bytes))
            }
            (_, Some(_)) => Some(whole(Operand::ResidualOut, problem.total_format())),
            (_, None) => Some(output()),
        };
        let outputs = Outputs { total, normed: problem.norm.is_some().then(output) };
        let [values, scales] = [Operand::Quantized, Operand::Scales].map(read);
        let mut quantized = QuantizedBytes { values, scales };
        if let Some(normed) = &outputs.normed {
            excuse(&mut quantized, normed);
        }
        let verdict = fusion.check_quantized(&outputs, &quantized);
        verdict.unwrap_or_else(|wrong| panic!("rank {}: {wrong}", self.rank.rank));
        outputs
    }

    /// An output's bytes, or none if the call lacks it. NaN stands for the rows before a share.
    fn read(&self, output: Operand, memory: &Memory) -> Vec<u8> {
        let recipe = self.call.recipe();
        let layout = recipe.layout(output, self.rank).filter(|_| writes(recipe, output));
        layout.map_or(Vec::new(), |layout| {
            let words =
                memory.read(self.rank.rank, self.call.address(output), layout.bytes() as usize);
            [&vec![NAN; layout.offset as usize], bytemuck::cast_slice(&words)].concat()
        })
    }
}
