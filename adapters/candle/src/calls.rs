//! Shorthands for the commonest calls.

use allfuse::typed::{AllReduce, Argmax, Movement, Reduction};
use candle_core::{Result, Tensor, bail};

use crate::scalar::with_type;
use crate::{Comm, Norm, Output};

/// A `label` tells a call from the others of a step: ranks that differ in it get a fault.
impl Comm {
    /// Adds the sum of every rank's `x` to `residual`. Returns that, and its norm.
    pub fn add_norm(
        &self,
        x: &Tensor,
        residual: &Tensor,
        norm: Norm<Tensor>,
    ) -> Result<[Tensor; 2]> {
        let weight = norm.weight();
        self.attempt(self.rank.stream(), || {
            if residual.dims() != x.dims() || weight.dims() != [rows(x)?.1] {
                bail!("shapes differ: x {x:?}, residual {residual:?}, weight {weight:?}");
            }
            with_type!(x.dtype(), T: Element => {
                // SAFETY: the call writes every element of both outputs.
                let unset = || unsafe { Output::<T>::unset(x.shape(), &self.device) };
                let (mut total, mut normed) = (unset()?, unset()?);
                self.lend(|lender| {
                    let (x, weight) = (lender.read(x)?, lender.read(weight)?);
                    let call = AllReduce::rms_norm(x, weight, lender.write(&mut normed))
                        .residual_in(lender.read(residual)?)
                        .residual_out(lender.write(&mut total));
                    let call = norm.apply(call, |tensor| lender.read(tensor))?;
                    Ok(call.launch(self, lender.stream())?)
                })?;
                Ok([total.into_tensor(), normed.into_tensor()])
            })
        })
    }

    /// [`add_norm`](Self::add_norm) with a plain RMSNorm.
    pub fn add_rms_norm(
        &self,
        label: u32,
        x: &Tensor,
        residual: &Tensor,
        weight: &Tensor,
        eps: f32,
    ) -> Result<[Tensor; 2]> {
        self.add_norm(x, residual, Norm::rms(weight, eps).label(label))
    }

    /// The sum of every rank's `x`, of any shape.
    pub fn all_reduce(&self, label: u32, x: &Tensor) -> Result<Tensor> {
        self.attempt(self.rank.stream(), || {
            with_type!(x.dtype(), T: Reducible => {
                // SAFETY: the call writes every element of the output.
                let mut sum = unsafe { Output::<T>::unset(x.shape(), &self.device) }?;
                self.lend(|lender| {
                    let call = Reduction::all(lender.read(x)?, lender.write(&mut sum));
                    Ok(call.label(label).launch(self, lender.stream())?)
                })?;
                Ok(sum.into_tensor())
            })
        })
    }

    /// Every rank's `part`, joined along the last dimension.
    pub fn all_gather(&self, label: u32, part: &Tensor) -> Result<Tensor> {
        self.attempt(self.rank.stream(), || {
            let (batch, width) = rows(part)?;
            let dims = [batch, &[width.saturating_mul(self.world_size())]].concat();
            with_type!(part.dtype(), T: Scalar => {
                // SAFETY: the call writes every element of the output.
                let mut gathered = unsafe { Output::<T>::unset(dims, &self.device) }?;
                self.lend(|lender| {
                    let (part, gathered) = (lender.read(part)?, lender.write(&mut gathered));
                    let call = Movement::all_gather_columns(part, width, gathered);
                    Ok(call.label(label).launch(self, lender.stream())?)
                })?;
                Ok(gathered.into_tensor())
            })
        })
    }

    /// The column of each row's largest element, as u32, and that element. The rows are spread over
    /// the ranks, and this one has the columns from `first_column` on.
    pub fn argmax(&self, label: u32, logits: &Tensor, first_column: usize) -> Result<[Tensor; 2]> {
        self.attempt(self.rank.stream(), || {
            let (batch, width) = rows(logits)?;
            let columns = first_column..first_column.saturating_add(width);
            with_type!(logits.dtype(), T: Element => {
                // SAFETY: the call writes every element of both outputs.
                let (mut indices, mut values) = unsafe {
                    (Output::unset(batch, &self.device)?, Output::<T>::unset(batch, &self.device)?)
                };
                self.lend(|lender| {
                    let (indices, values) = (lender.write(&mut indices), lender.write(&mut values));
                    let call = Argmax::new(lender.read(logits)?, columns, indices, values);
                    Ok(call.label(label).launch(self, lender.stream())?)
                })?;
                Ok([indices.into_tensor(), values.into_tensor()])
            })
        })
    }
}

/// The dimensions that count a tensor's rows, and the length of one.
fn rows(tensor: &Tensor) -> Result<(&[usize], usize)> {
    let Some((&width, batch)) = tensor.dims().split_last() else { bail!("a scalar has no rows") };
    Ok((batch, width))
}
