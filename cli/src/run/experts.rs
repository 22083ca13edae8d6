//! The tensors of `run --experts`.

use allfuse::Collective::AllReduce;
use allfuse_reference::Experts;
use anyhow::{Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use super::roles::Role::{self, *};
use super::rows::{Rows, check_type, squeezed, tensor};
use super::source::Source;

const OPTIONAL: [Role; 4] = [ExpertWeights, ValidRows, SharedExpert, SharedGate];

/// Takes the experts' tensors from a file.
pub fn take(source: &mut Source) -> Result<()> {
    [ExpertRows, ExpertIndices].into_iter().try_for_each(|role| source.require(role))?;
    OPTIONAL.into_iter().try_for_each(|role| source.add(role))?;
    source.check_any(SharedGate, |_| {
        ensure!(source.name(SharedExpert).is_some(), "weighs `{SharedExpert}`, which is missing");
        Ok(())
    })
}

/// Checks a file's experts. Returns the number of ranks in the file, and the rows that their experts
/// make. `stacked` says that the file has all ranks, along each tensor's first dimension.
pub fn check(source: &Source, stacked: bool) -> Result<(usize, Rows)> {
    let (ranks, rows) = source.check(ExpertRows, |info| {
        let (ranks, rows) = match stacked {
            true => Rows::stacked(info, AllReduce.into())?,
            false => (1, Rows::of_one_rank(info, AllReduce.into())?),
        };
        rows.check_packs(info).map(|()| (ranks, rows))
    })?;
    let stack = &[ranks][..usize::from(stacked)];
    let (leading, top_k) = source.check(ExpertIndices, |info @ TensorInfo { shape, .. }| {
        check_type(info, &[Dtype::I32])?;
        let own = shape.strip_prefix(stack).and_then(<[usize]>::split_last);
        let Some((&top_k @ 1.., leading @ [_, ..])) = own else {
            let ranks = if stacked { format!("{ranks} ranks, ") } else { String::new() };
            bail!("has shape {shape:?}; it must be [{ranks}tokens, top_k], with a top_k from 1");
        };
        Ok((leading.to_vec(), top_k))
    })?;
    let per_token = |width: &[usize]| [stack, &leading, width].concat();
    for (role, dtypes, shape) in [
        (ExpertWeights, &[Dtype::F32, rows.dtype][..], per_token(&[top_k])),
        (ValidRows, &[Dtype::I32], vec![ranks]),
        (SharedExpert, &[rows.dtype], per_token(&[rows.hidden])),
        (SharedGate, &[rows.dtype], per_token(&[])),
    ] {
        source.check_any(role, |info @ TensorInfo { shape: found, .. }| {
            ensure!(
                squeezed(found) == squeezed(&shape),
                "has shape {found:?}; it must be {shape:?}"
            );
            check_type(info, dtypes)
        })?;
    }
    Ok((ranks, Rows { leading, ..rows }))
}

/// Checks that another rank's experts make the same `rows` with the same stages. Returns their width.
pub fn check_like(source: &Source, first: &Source, rows: &Rows) -> Result<usize> {
    let (path, first_path) = (source.path.display(), first.path.display());
    let describe = |rows: &Rows| format!("{} [{}, {}]", rows.dtype, rows.tokens(), rows.hidden);
    let (found, wanted) = (describe(&check(source, false)?.1), describe(rows));
    ensure!(found == wanted, "{path}: its experts make {found}, but rank 0's make {wanted}");
    for role in [ValidRows, SharedGate] {
        let is_alike = source.name(role).is_some() == first.name(role).is_some();
        ensure!(is_alike, "only one of {first_path} and {path} has `{role}`; all must, or none");
    }
    Ok(rows.hidden)
}

/// One rank's experts. `own` gives that rank's part of each tensor, which has passed [`check`].
pub fn of_rank<'a>(own: impl Fn(Role) -> Option<(Dtype, &'a [u8])>, tokens: usize) -> Experts {
    let floats = |role| own(role).map(|(dtype, bytes)| tensor(dtype, bytes));
    let integers = |role| {
        let words = own(role)?.1.as_chunks().0.iter();
        Some(Vec::from_iter(words.map(|&word| i32::from_le_bytes(word))))
    };
    let indices = integers(ExpertIndices).expect("a required tensor");
    Experts {
        rows: floats(ExpertRows).expect("a required tensor"),
        slots: indices.len().checked_div(tokens).unwrap_or(1),
        indices: Some(indices),
        weights: floats(ExpertWeights),
        routed_scale: 1.0,
        shared: floats(SharedExpert),
        gate: floats(SharedGate),
        valid_rows: integers(ValidRows).map(|count| count[0]),
    }
}
