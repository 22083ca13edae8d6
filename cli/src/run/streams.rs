//! The tensors of `run --streams`.

use allfuse::HyperConnections;
use allfuse_reference::{Streams, Tensor};
use anyhow::{Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use super::roles::Role::{self, *};
use super::rows::{Rows, check_type, squeezed};
use super::source::Source;

/// Takes the streams' tensors from the first file, and checks them. Returns the number of streams.
pub fn take(source: &mut Source, rows: &Rows) -> Result<usize> {
    [Residual, Post, Comb].into_iter().try_for_each(|role| source.require(role))?;
    source.add(Pre)?;
    let count = source.check(Residual, |info @ TensorInfo { shape, .. }| {
        let most = HyperConnections::MAX_STREAMS;
        let &[ref leading @ .., count, hidden] = &shape[..] else {
            bail!("has shape {shape:?}; with --streams it must be [tokens, streams, hidden]");
        };
        let one_stream = TensorInfo { shape: [leading, &[hidden]].concat(), ..info.clone() };
        let tokens = rows.tokens();
        ensure!(
            (1..=most).contains(&count) && rows.check_shape(&one_stream).is_ok(),
            "has shape {shape:?}; with --streams it must be [{tokens}, 1 to {most} streams, {}]",
            rows.hidden
        );
        check_type(info, &[rows.dtype]).map(|()| count)
    })?;
    for (role, each) in [(Post, &[count][..]), (Comb, &[count, count]), (Pre, &[count])] {
        source.check_any(role, |info @ TensorInfo { shape, .. }| {
            let [batched, flat] =
                [&rows.leading[..], &[rows.tokens()]].map(|tokens| [tokens, each].concat());
            let fits = [&batched, &flat].iter().any(|wanted| squeezed(wanted) == squeezed(shape));
            ensure!(fits, "has shape {shape:?}; it must be {batched:?}");
            check_type(info, &[Dtype::F32])
        })?;
    }
    Ok(count)
}

/// `common` gives each tensor, which has passed [`take`].
pub fn assemble(count: usize, common: impl Fn(Role) -> Option<Tensor>) -> Streams {
    let [residual, post, comb] =
        [Residual, Post, Comb].map(|role| common(role).expect("a required tensor"));
    Streams { count, residual, post, comb, pre: common(Pre) }
}
