//! The end of a layer: all-reduce, residual add and RMSNorm.

use allfuse_cudarc::allfuse::{DType, Shape, bf16};
use allfuse_cudarc::{Comm, Norm, to_host};
use anyhow::{Result, ensure};
use cudarc::driver::CudaSlice;

use crate::stack::{EPS, Stack};

/// One rank's tensors, all allocated on its stream.
pub struct Tensors {
    shape: Shape,
    /// This rank's term of the sum, which the norm replaces.
    x: CudaSlice<bf16>,
    residual: CudaSlice<bf16>,
    weight: CudaSlice<bf16>,
}

impl Tensors {
    pub fn new(stack: &Stack, residual: &[bf16], weight: &[bf16]) -> Result<Self> {
        let tokens = residual.len() / weight.len().max(1);
        ensure!(residual.len() == tokens * weight.len(), "the residual is not whole rows");
        Ok(Self {
            shape: Shape::new(tokens, weight.len(), DType::Bf16),
            x: stack.stream.alloc_zeros(residual.len())?,
            residual: stack.stream.clone_htod(residual)?,
            weight: stack.stream.clone_htod(weight)?,
        })
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// Stands in for the GEMM that computes this rank's term of the sum.
    pub fn set_partial(&mut self, values: &[bf16]) -> Result<()> {
        Ok(self.x.stream().clone().memcpy_htod(values, &mut self.x)?)
    }

    /// Copies the residual and its norm to the host, unless a call has given up.
    pub fn outputs(&self) -> Result<(Vec<bf16>, Vec<bf16>)> {
        let read = |slice| to_host(slice).map_err(anyhow::Error::from_boxed);
        Ok((read(&self.residual)?, read(&self.x)?))
    }
}

pub fn end_layer_unfused(stack: &Stack, t: &mut Tensors) -> Result<()> {
    stack.all_reduce(&mut t.x)?;
    stack.add_rms_norm(&mut t.x, &mut t.residual, &t.weight)
}

pub fn end_layer(stack: &Stack, comm: Option<&Comm>, t: &mut Tensors) -> Result<()> {
    match comm.filter(|comm| comm.supports((&t.x, t.weight.len()))) {
        Some(comm) => Ok(comm.add_norm(&mut t.x, &mut t.residual, Norm::rms(&t.weight, EPS))?),
        None => end_layer_unfused(stack, t),
    }
}
