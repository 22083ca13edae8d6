//! Reads a dump, and says what is wrong with one that cannot be used.

use std::fs;
use std::path::Path;

use allfuse::{Config, Shape};
use allfuse_reference::{Format, Norm, Problem, Tensor};
use anyhow::{Error, Result, anyhow, bail, ensure};
use safetensors::tensor::{Metadata, TensorView};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

/// How many of a file's tensors to name when the wanted one is not among them.
const NAMES_SHOWN: usize = 8;

pub fn read(path: &Path) -> Result<Problem> {
    let bytes = fs::read(path)?;
    let file = SafeTensors::deserialize(&bytes).map_err(|error| explain(&bytes, error))?;
    let input = file.tensor("input").map_err(|_| no_input(&file))?;
    let (format, [ranks, tokens, hidden]) = describe(&input)?;

    let tensor = |bytes: &[u8]| Tensor::from_bytes(format, bytes.to_vec());
    let companion = |name, axes, shape: &[usize]| {
        let Ok(view) = file.tensor(name) else { return Ok(None) };
        let (found, wanted) = (view.dtype(), input.dtype());
        ensure!(found == wanted, "tensor `{name}` has type {found}, but `input` has {wanted}");
        let found = view.shape();
        ensure!(
            found == shape,
            "tensor `{name}` has shape {found:?}; it must be {axes} = {shape:?}"
        );
        Ok(Some(tensor(view.data())))
    };
    let residual = companion("residual", "[tokens, hidden]", &[tokens, hidden])?;
    let norm = match companion("weight", "[hidden]", &[hidden])? {
        Some(weight) => Some(Norm { residual, ..Norm::new(weight) }),
        None if residual.is_none() => None,
        None => bail!("tensor `weight` is missing: `residual` is only added as part of the norm"),
    };
    let share = input.data().len() / ranks;
    let inputs = (0..ranks).map(|rank| tensor(&input.data()[rank * share..][..share])).collect();
    Ok(Problem { hidden, inputs, norm })
}

/// The format and [ranks, tokens, hidden] of an `input` within the library's limits.
fn describe(input: &TensorView) -> Result<(Format, [usize; 3])> {
    let (found, shape) = (input.dtype(), input.shape());
    let Some(format) = Format::ALL.into_iter().find(|&format| file_type(format) == found) else {
        bail!("tensor `input` has type {found}; it must be F16, BF16 or F32");
    };
    let (most_ranks, most_hidden, step) =
        (Config::MAX_WORLD_SIZE, Shape::MAX_HIDDEN, format.per_pack());
    let rule = match *shape {
        [ranks, _, _] if !(1..=most_ranks).contains(&ranks) => {
            format!("the number of ranks must be 1 to {most_ranks}")
        }
        [_, _, hidden] if !(1..=most_hidden).contains(&hidden) || hidden % step != 0 => format!(
            "the hidden size must be a multiple of {step} (16 bytes), from {step} to {most_hidden}"
        ),
        [ranks, tokens, hidden] => return Ok((format, [ranks, tokens, hidden])),
        _ => "it must be [ranks, tokens, hidden]".into(),
    };
    bail!("tensor `input` has shape {shape:?}; {rule}")
}

pub(super) fn file_type(format: Format) -> Dtype {
    match format {
        Format::F16 => Dtype::F16,
        Format::Bf16 => Dtype::BF16,
        Format::F32 => Dtype::F32,
    }
}

fn no_input(file: &SafeTensors) -> Error {
    let mut names = file.names();
    names.sort_unstable();
    let more = if names.len() > NAMES_SHOWN { " and more" } else { "" };
    names.truncate(NAMES_SHOWN);
    anyhow!("tensor `input` is missing; the file has {names:?}{more}")
}

/// The parser's errors for a file of the wrong length name neither the cause nor the tensor.
fn explain(bytes: &[u8], error: SafeTensorError) -> Error {
    let Some((header_len, rest)) = bytes.split_first_chunk() else {
        return anyhow!("the file is truncated: {} bytes cannot hold a header", bytes.len());
    };
    let header_len = u64::from_le_bytes(*header_len) as usize;
    let Some((header, data)) = rest.split_at_checked(header_len) else {
        return match rest.first() {
            None | Some(b'{') => anyhow!("the file is truncated inside its header"),
            Some(_) => anyhow!("not a safetensors file"),
        };
    };
    let Ok(metadata) = serde_json::from_slice::<Metadata>(header) else {
        return anyhow!("not a valid safetensors file: {error}");
    };
    let mut cut_short = metadata.offset_keys();
    cut_short.retain(|name| metadata.info(name).is_some_and(|at| at.data_offsets.1 > data.len()));
    let difference = metadata.data_len().abs_diff(data.len());
    if cut_short.is_empty() {
        return anyhow!("not a valid safetensors file: {difference} bytes follow its last tensor");
    }
    cut_short.truncate(NAMES_SHOWN);
    let names = cut_short.join("`, `");
    anyhow!("the file is truncated by {difference} bytes, which cuts off tensor `{names}`")
}
