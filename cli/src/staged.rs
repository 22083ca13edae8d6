//! One rank's part of a problem, in device memory.

use allfuse::{Buffer, Call, DType, DeviceAddress, RmsNorm, Shape};
use allfuse_reference::{Format, Outputs, Problem, Tensor};
use anyhow::Result;

use crate::team::Rank;

/// Fills outputs beforehand. It makes a NaN in every type, so a call that does nothing fails.
pub const UNWRITTEN: u8 = 0xff;

pub struct Staged {
    pub shape: Shape,
    format: Format,
    pub input: Buffer<u8>,
    total: Buffer<u8>,
    norm: Option<StagedNorm>,
}

struct StagedNorm {
    weight: Buffer<u8>,
    residual: Option<Buffer<u8>>,
    normed: Buffer<u8>,
    eps: f32,
    weight_bias: f32,
}

impl Staged {
    pub fn new(rank: &Rank, problem: &Problem) -> Result<Self> {
        Self::repeated(rank, problem, problem.tokens())
    }

    /// Repeats the problem's rows until there are `tokens` of them.
    pub fn repeated(rank: &Rank, problem: &Problem, tokens: usize) -> Result<Self> {
        let (format, stream) = (problem.format(), &rank.stream);
        let bytes = tokens * problem.hidden * format.bytes();
        let rows = |rows: &Tensor| {
            let repeats = tokens.div_ceil(problem.tokens().max(1));
            stream.upload(&rows.bytes().repeat(repeats)[..bytes])
        };
        let unwritten = vec![UNWRITTEN; bytes];
        let norm = match &problem.norm {
            None => None,
            Some(norm) => Some(StagedNorm {
                weight: stream.upload(norm.weight.bytes())?,
                residual: norm.residual.as_ref().map(rows).transpose()?,
                normed: stream.upload(&unwritten)?,
                eps: norm.eps,
                weight_bias: norm.weight_bias,
            }),
        };
        Ok(Self {
            shape: Shape::new(tokens, problem.hidden, dtype(format)),
            format,
            input: rows(&problem.inputs[rank.index()])?,
            total: stream.upload(&unwritten)?,
            norm,
        })
    }

    /// The call on these tensors, which must outlive it.
    pub fn call(&self) -> Call {
        self.call_reading(self.input.address())
    }

    /// The same call on a copy of the input.
    pub fn call_reading(&self, input: DeviceAddress) -> Call {
        let Some(staged) = &self.norm else {
            return Call::all_reduce(self.shape, input, self.total.address());
        };
        let mut norm = RmsNorm::new(staged.weight.address(), staged.normed.address())
            .residual_out(self.total.address())
            .eps(staged.eps)
            .weight_bias(staged.weight_bias);
        if let Some(residual) = &staged.residual {
            norm = norm.residual_in(residual.address());
        }
        Call::fused(self.shape, input, norm)
    }

    /// The buffers that the call writes.
    pub fn outputs(&self) -> impl Iterator<Item = &Buffer<u8>> {
        [&self.total].into_iter().chain(self.norm.as_ref().map(|norm| &norm.normed))
    }

    pub fn read(&self) -> Result<Outputs> {
        self.read_with(|buffer| Ok(buffer.read()?))
    }

    /// Makes each output of the bytes that `read` takes from its buffer.
    pub fn read_with(&self, read: impl Fn(&Buffer<u8>) -> Result<Vec<u8>>) -> Result<Outputs> {
        let tensor = |buffer| read(buffer).map(|bytes| Tensor::from_bytes(self.format, bytes));
        let normed = self.norm.as_ref().map(|norm| tensor(&norm.normed)).transpose()?;
        Ok(Outputs { total: Some(tensor(&self.total)?), normed })
    }
}

pub fn dtype(format: Format) -> DType {
    match format {
        Format::F16 => DType::F16,
        Format::Bf16 => DType::Bf16,
        Format::F32 => DType::F32,
    }
}
