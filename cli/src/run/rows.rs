//! The type and shape of one rank's input, which the other tensors must fit.

use allfuse::fixture::Flow;
use allfuse::{Config, Shape};
use allfuse_reference::{Format, Tensor};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use crate::task::{Kind, OTHER_TYPES, either, file_type, fits_rows};

pub struct Rows {
    pub dtype: Dtype,
    /// The dimensions that count tokens: a batch and a sequence, say.
    pub leading: Vec<usize>,
    pub hidden: usize,
}

impl Rows {
    /// The number of ranks in an input that holds them all, and the rows of each.
    pub fn stacked(input: &TensorInfo, kind: Kind) -> Result<(usize, Self)> {
        let (shape, most) = (&input.shape, Config::MAX_WORLD_SIZE);
        ensure!(
            shape.len() >= 3,
            "has shape {shape:?}; it must be [ranks, tokens, hidden] or \
             [ranks, batch, sequence, hidden], unless each rank has a file of its own"
        );
        ensure!(
            (1..=most).contains(&shape[0]),
            "has shape {shape:?}; the number of ranks must be 1 to {most}"
        );
        let mut rows = Self::of_one_rank(input, kind)?;
        rows.leading.remove(0);
        Ok((shape[0], rows))
    }

    pub fn of_one_rank(input: &TensorInfo, kind: Kind) -> Result<Self> {
        let &TensorInfo { dtype, ref shape, .. } = input;
        if !kind.moves_bytes() {
            let others =
                OTHER_TYPES.iter().filter(|_| kind.takes_any_type()).map(|&(name, _)| name);
            check_type(input, &Format::ALL.map(file_type).into_iter().chain(others).collect_vec())?;
        }
        let (least, most) = (usize::from(kind.flow() != Flow::Summarized), u32::MAX as usize);
        let Some((&hidden, leading)) =
            shape.split_last().filter(|&(width, _)| (least..=most).contains(width))
        else {
            bail!("has shape {shape:?}; the width must be {least} to {most}");
        };
        ensure!(
            (hidden * dtype.bitsize()).is_multiple_of(8),
            "has shape {shape:?}; a row of {dtype} must be whole bytes"
        );
        Ok(Self { dtype, leading: leading.into(), hidden })
    }

    pub fn tokens(&self) -> usize {
        count(&self.leading)
    }

    /// One rank's input as zeros, which stands in for experts. A file can claim any number of tokens.
    pub fn zeros(&self) -> Result<Vec<u8>> {
        let (mut zeros, bytes) =
            (Vec::new(), count(&[self.tokens(), self.hidden, self.dtype.bitsize() / 8]));
        zeros
            .try_reserve_exact(bytes)
            .with_context(|| format!("no memory for a result of {bytes} bytes"))?;
        zeros.resize(bytes, 0);
        Ok(zeros)
    }

    /// Checks that these rows, which are those of the given input, suit a norm, a bias or experts. A rank's
    /// share of the columns may be empty.
    pub fn check_packs(&self, input @ TensorInfo { shape, .. }: &TensorInfo) -> Result<()> {
        check_type(input, &Format::ALL.map(file_type))?;
        let (step, most) = (128 / self.dtype.bitsize(), Shape::MAX_HIDDEN);
        ensure!(
            self.hidden == 0
                || format_of(self.dtype).is_some_and(|format| fits_rows(format, self.hidden)),
            "has shape {shape:?}; with a norm, a bias or experts the hidden size must be a multiple \
             of {step} (16 bytes), from {step} to {most}"
        );
        Ok(())
    }

    /// Checks another rank's input, and returns its width. Only shares of the columns may differ in width.
    pub fn check_peer(&self, tensor: &TensorInfo, kind: Kind) -> Result<usize> {
        check_type(tensor, &[self.dtype])?;
        let hidden = if kind.flow() == Flow::Summarized {
            Self::of_one_rank(tensor, kind)?.hidden
        } else {
            self.hidden
        };
        Self { hidden, leading: self.leading.clone(), ..*self }.check_shape(tensor).map(|()| hidden)
    }

    /// Checks for the shape of one rank's input. Either tensor may have its tokens in one dimension.
    pub fn check_shape(&self, tensor: &TensorInfo) -> Result<()> {
        let (mine, mut found) = (squeezed(&self.leading), squeezed(&tensor.shape));
        found.extend(tensor.shape.last().filter(|&&width| width == 1 && self.hidden == 1));
        let fits = found.split_last().is_some_and(|(&hidden, theirs)| {
            let is_flat = mine.len() <= 1 || theirs.len() <= 1;
            hidden == self.hidden && (mine == theirs || is_flat && count(&mine) == count(theirs))
        });
        let (found, wanted) = (&tensor.shape, [&self.leading[..], &[self.hidden]].concat());
        ensure!(fits, "has shape {found:?}; it must be that of one rank's input, {wanted:?}");
        Ok(())
    }
}

/// Checks for one row. A split norm has the `widths` of all ranks end to end.
pub fn check_row(tensor: &TensorInfo, widths: &[usize]) -> Result<()> {
    let (found, wanted) = (&tensor.shape, [widths.iter().sum::<usize>()]);
    let size = match widths {
        [_] => "hidden",
        _ if widths.iter().all_equal() => "ranks * width",
        _ => "total width",
    };
    ensure!(squeezed(found) == wanted, "has shape {found:?}; it must be [{size}] = {wanted:?}");
    Ok(())
}

pub fn check_type(TensorInfo { dtype, .. }: &TensorInfo, wanted: &[Dtype]) -> Result<()> {
    let choices = either(wanted.iter().dedup());
    ensure!(wanted.contains(dtype), "has type {dtype}; it must be {choices}");
    Ok(())
}

/// The shape without its dimensions of 1.
pub fn squeezed(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&size| size != 1).collect()
}

fn count(shape: &[usize]) -> usize {
    shape.iter().copied().fold(1, usize::saturating_mul)
}

pub fn format_of(dtype: Dtype) -> Option<Format> {
    Format::ALL.into_iter().find(|&format| file_type(format) == dtype)
}

/// The type must have been checked to be one of the reference's formats.
pub fn tensor(dtype: Dtype, bytes: &[u8]) -> Tensor {
    Tensor::from_bytes(format_of(dtype).expect("a type of floats"), bytes.to_vec())
}
