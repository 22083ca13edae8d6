//! Checks on a call's addresses, made before anything is launched.

use std::ops::Range;

use allfuse_kernels::hardware::PACK_BYTES;

use super::input::Experts;
use super::strides::Pitch;
use super::{Call, Collective, Operand, Output, Quantized, RmsNorm, Seat};
use crate::{DType, DeviceAddress, Error, Result, Shape};

#[derive(Clone, Copy, PartialEq)]
enum Access {
    /// Each element is read by the thread that then writes that element of the outputs.
    ReadOnce,
    /// Read at any time, so no output may replace it.
    ReadThroughout,
    /// Written element for element like the inputs, one of which it may replace.
    Written,
    /// Written in a layout of its own.
    WrittenApart,
}

#[derive(Clone, Copy)]
struct Tensor {
    name: &'static str,
    address: DeviceAddress,
    bytes: u64,
    /// Where it starts in the whole tensor, if it is a rank's part of one.
    offset: u64,
    /// Zeros if it has no rows.
    pitch: Pitch,
    alignment: u64,
    access: Access,
}

/// The tensors of a call so far, none of which is at odds with another.
struct Tensors<'a> {
    call: &'a Call,
    shape: Shape,
    /// The rows that this rank's residual holds.
    share: Range<usize>,
    list: [Option<Tensor>; 16],
}

impl Call {
    /// Refuses bad numbers, and null, misaligned or overlapping tensors. The call can be planned.
    pub(crate) fn check(&self, seat: Seat) -> Result<()> {
        let mut tensors =
            Tensors { call: self, shape: self.shape, share: self.share(seat), list: [None; _] };
        match &self.output {
            &Output::Sum(output) if self.is_flat() => tensors.add_flat(output, seat),
            &Output::Sum(sum) => {
                tensors.add_addend()?;
                tensors.add_rows("sum", Operand::Output, Some(sum), Access::Written)
            }
            Output::Norm(norm) => tensors.add_addend().and_then(|()| tensors.add_norm(norm)),
            &Output::Best { indices, values, .. } => {
                tensors.add_argmax(self.input.address, indices, values)
            }
        }
    }
}

impl Tensors<'_> {
    fn add_flat(&mut self, output: DeviceAddress, seat: Seat) -> Result<()> {
        let (call, Shape { tokens, hidden, .. }) = (self.call, self.shape);
        let tensor = |name, at, access| {
            Tensor::numbers(name, at, tokens * hidden, call.element_bytes(), access)
        };
        let mut input = tensor("input", call.input.address, Access::ReadOnce);
        let mut output = tensor("output", output, Access::Written);
        let is_root = seat.rank == call.root;
        match call.collective {
            Collective::AllGather => {
                input.offset = seat.rank as u64 * input.bytes;
                output.bytes *= seat.world_size as u64;
                // Among columns the input would not be contiguous.
                if tokens > 1 && seat.world_size > 1 {
                    output.access = Access::WrittenApart;
                }
            }
            Collective::Broadcast if !is_root => input.bytes = 0,
            Collective::Reduce if !is_root => output.bytes = 0,
            _ => {
                let bytes = |rows: usize| (rows * call.row_bytes()) as u64;
                (output.offset, output.bytes) = (bytes(self.share.start), bytes(self.share.len()));
            }
        }
        self.add(input).and_then(|()| self.add(output))
    }

    fn add_argmax(
        &mut self,
        input: DeviceAddress,
        indices: DeviceAddress,
        values: DeviceAddress,
    ) -> Result<()> {
        let (Shape { tokens, hidden, dtype }, written) = (self.shape, Access::WrittenApart);
        self.add(Tensor::numbers(
            "input",
            input,
            tokens * hidden,
            dtype.bytes(),
            Access::ReadThroughout,
        ))?;
        self.add(Tensor::numbers("indices", indices, tokens, size_of::<u32>(), written))?;
        self.add(Tensor::numbers("values", values, tokens, dtype.bytes(), written))
    }

    fn add_addend(&mut self) -> Result<()> {
        let Call { input, bias, .. } = self.call;
        match &input.experts {
            Some(experts) => self.add_experts(input.address, experts)?,
            None => {
                self.add_rows("input", Operand::Input, Some(input.address), Access::ReadOnce)?
            }
        }
        self.add_row("bias", *bias, self.shape.dtype)
    }

    fn add_experts(&mut self, at: DeviceAddress, experts: &Experts) -> Result<()> {
        let (Shape { tokens, dtype, .. }, rows) = (self.shape, 0..experts.rows(self.shape));
        self.add(self.rows("expert rows", Operand::Input, at, rows, Access::ReadThroughout))?;
        let (slots, indices) = (experts.slots * tokens, experts.routing.map(|(at, _)| at));
        self.add_numbers("expert indices", indices, slots, size_of::<i32>())?;
        if let Some((weights, dtype)) = experts.weights {
            self.add_numbers("expert weights", Some(weights), slots, dtype.bytes())?;
        }
        self.add_numbers("valid_rows", experts.valid_rows, 1, size_of::<i32>())?;
        self.add_numbers("gate", experts.gate, tokens, dtype.bytes())?;
        self.add_rows("shared_expert", Operand::SharedExpert, experts.shared, Access::ReadOnce)
    }

    fn add_norm(&mut self, norm: &RmsNorm) -> Result<()> {
        norm.check_numbers()?;
        let dtype = if norm.has_f32_weights { DType::F32 } else { self.shape.dtype };
        self.add_row("weight", Some(norm.weight), dtype)?;
        self.add_row("pre_norm weight", norm.pre_weight, dtype)?;
        self.add_row("layer_norm bias", norm.bias(), dtype)?;
        self.add_share("residual_in", Operand::ResidualIn, norm.residual_in, Access::ReadOnce)?;
        self.add_share("residual_out", Operand::ResidualOut, norm.residual_out, Access::Written)?;
        let add = match self.call.collective {
            Collective::ShardedNorm => Self::add_rows,
            _ => Self::add_share,
        };
        add(self, "normed", Operand::Output, norm.normed, Access::Written)?;
        norm.quantized.iter().try_for_each(|quantized| self.add_quantized(quantized))
    }

    fn add_quantized(&mut self, quantized: &Quantized) -> Result<()> {
        let Quantized { quantization, values, scales, given_scale, amax_bound, .. } = *quantized;
        let written = Access::WrittenApart;
        self.add_rows("quantized", Operand::Quantized, Some(values), written)?;
        if let Some(scales) = scales {
            let tensor =
                Tensor::packs("scales", scales, quantization.scale_bytes(self.shape), written);
            self.add(Tensor { alignment: 4, ..tensor })?;
        }
        self.add_numbers("scale", given_scale, 1, size_of::<f32>())?;
        self.add_numbers("amax_bound", amax_bound, 1, size_of::<f32>())
    }

    /// A tensor with a row for each token.
    fn add_rows(
        &mut self,
        name: &'static str,
        operand: Operand,
        at: Option<DeviceAddress>,
        access: Access,
    ) -> Result<()> {
        at.map_or(Ok(()), |at| self.add(self.rows(name, operand, at, 0..self.shape.tokens, access)))
    }

    /// The same, or only this rank's share of it if the collective has shares.
    fn add_share(
        &mut self,
        name: &'static str,
        operand: Operand,
        at: Option<DeviceAddress>,
        access: Access,
    ) -> Result<()> {
        let Some(at) = at else { return Ok(()) };
        let tensor = self.rows(name, operand, at, self.share.clone(), access);
        // The kernel gets the whole tensor's address, and takes 0 for no tensor.
        if at == tensor.offset && at != 0 && tensor.bytes != 0 {
            let reason = format!("the address of `{name}` is its share's offset; move it");
            return Err(Error::UnsupportedShape { shape: self.shape, reason });
        }
        self.add(tensor)
    }

    /// The tensor that holds these rows of a whole one.
    fn rows(
        &self,
        name: &'static str,
        operand: Operand,
        at: DeviceAddress,
        rows: Range<usize>,
        access: Access,
    ) -> Tensor {
        let pitch = self.call.pitch(operand);
        let (offset, bytes) = (rows.start as u64 * pitch.stride, pitch.span(rows.len()));
        let alignment = if self.call.is_unaligned {
            self.shape.dtype.bytes() as u64
        } else {
            PACK_BYTES.into()
        };
        Tensor { offset, bytes, pitch, alignment, ..Tensor::packs(name, at, 0, access) }
    }

    /// A tensor with one row for all.
    fn add_row(
        &mut self,
        name: &'static str,
        at: Option<DeviceAddress>,
        dtype: DType,
    ) -> Result<()> {
        let bytes = self.shape.hidden * dtype.bytes();
        at.map_or(Ok(()), |at| self.add(Tensor::packs(name, at, bytes, Access::ReadThroughout)))
    }

    /// A tensor of `count` numbers of `size` bytes, that is only read.
    fn add_numbers(
        &mut self,
        name: &'static str,
        at: Option<DeviceAddress>,
        count: usize,
        size: usize,
    ) -> Result<()> {
        let tensor = |at| Tensor::numbers(name, at, count, size, Access::ReadThroughout);
        at.map_or(Ok(()), |at| self.add(tensor(at)))
    }

    fn add(&mut self, tensor: Tensor) -> Result<()> {
        // An idle rank has no tensors to point at, and the kernel touches none.
        if self.shape.tokens == 0 || tensor.bytes == 0 {
            return Ok(());
        }
        tensor.check_address()?;
        for place in &mut self.list {
            match place {
                Some(other) if tensor.conflicts(other) => {
                    return Err(Error::Overlap { first: other.name, second: tensor.name });
                }
                Some(_) => {}
                None => {
                    *place = Some(tensor);
                    return Ok(());
                }
            }
        }
        unreachable!("the list has room for the call with the most tensors")
    }
}

impl Tensor {
    fn packs(name: &'static str, address: DeviceAddress, bytes: usize, access: Access) -> Self {
        Self {
            name,
            address,
            bytes: bytes as u64,
            offset: 0,
            pitch: Pitch::default(),
            alignment: PACK_BYTES.into(),
            access,
        }
    }

    fn numbers(
        name: &'static str,
        address: DeviceAddress,
        count: usize,
        size: usize,
        access: Access,
    ) -> Self {
        Self { alignment: size as u64, ..Self::packs(name, address, count * size, access) }
    }

    fn check_address(&self) -> Result<()> {
        let Self { name: tensor, address, alignment, .. } = *self;
        if address == 0 {
            Err(Error::NullAddress { tensor })
        } else if !address.is_multiple_of(alignment) {
            Err(Error::Misaligned { tensor, address, alignment })
        } else {
            Ok(())
        }
    }

    fn conflicts(&self, other: &Self) -> bool {
        use Access::*;
        let origin = |tensor: &Self| (tensor.address.wrapping_sub(tensor.offset), tensor.pitch);
        match (self.access, other.access) {
            (ReadOnce | ReadThroughout, ReadOnce | ReadThroughout) => false,
            (Written, ReadOnce) | (ReadOnce, Written) if origin(self) == origin(other) => false,
            _ if self.address <= other.address => self.reaches(other),
            _ => other.reaches(self),
        }
    }

    /// Whether it shares a byte with a tensor that starts no earlier, or may do so.
    fn reaches(&self, later: &Self) -> bool {
        let distance = later.address - self.address;
        distance < self.bytes && !self.pitch.interleaves(later.pitch, distance)
    }
}
