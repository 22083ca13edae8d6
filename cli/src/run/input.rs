//! Reads one dump, or one for each rank. No data is read until every header fits.

use std::path::{Path, PathBuf};

use allfuse::Config;
use allfuse::fixture::{Flow, Stages};
use allfuse_reference::Format;
use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use super::names::quote;
use super::roles::{Names, Role, add_common};
use super::rows::{Rows, check_type, format_of, tensor};
use super::source::{Source, Taken};
use super::{experts, streams};
use crate::console::note;
use crate::task::{Kind, OTHER_TYPES, Task};

/// The call on the tensors that were read.
pub struct Dumped {
    pub task: Task,
    /// The input's type and width in the file. A task that only moves bytes knows neither.
    pub dtype: Dtype,
    pub width: usize,
}

/// Reads a collective's tensors. Also returns lines that say which were read, and which ignored.
pub fn read(paths: &[PathBuf], names: &Names, kind: Kind) -> Result<(Dumped, String)> {
    let (files, most) = (paths.len(), Config::MAX_WORLD_SIZE);
    ensure!(files <= most, "there are {files} files; the number of ranks must be 1 to {most}");
    let mut roles = names.common_roles(kind)?;
    let mut first = open(&paths[0], names)?;
    let (ranks_in_a_file, rows) = match files {
        _ if names.experts => experts::check(&first, files == 1)?,
        1 => first.check(Role::Input, |input| Rows::stacked(input, kind))?,
        _ => (1, first.check(Role::Input, |input| Rows::of_one_rank(input, kind))?),
    };
    let stream_count = names.streams.then(|| streams::take(&mut first, &rows)).transpose()?;
    let has_pre = first.name(Role::Pre).is_some();
    if names.streams {
        // Without `pre` there is no norm, so only a flag can bring in one of its tensors.
        let is_read = |role| has_pre || role == Role::Bias || names.given(role).is_some();
        roles.retain(|&role| role != Role::Residual && is_read(role));
        if roles.iter().any(|&role| role != Role::Bias) && !has_pre {
            return Err(first.missing(Role::Pre, &first.ignored()).context("a norm needs `pre`"));
        }
    }
    roles.iter().try_for_each(|&role| first.add(role))?;
    if (has_pre || !kind.takes(Stages::NONE)) && first.name(Role::Weight).is_none() {
        let missing = first.missing(Role::Weight, &first.ignored());
        return Err(missing.context(match has_pre {
            true => "the norm after `pre` needs a weight".into(),
            false => format!("{} needs a weight", kind.collective),
        }));
    }
    let has_packs = names.streams || first.name(Role::Weight).or(first.name(Role::Bias)).is_some();
    let check_packs = |source: &Source, hidden| {
        let own = Rows { hidden, leading: Vec::new(), ..rows };
        source
            .check_any(Role::Input, |input| if has_packs { own.check_packs(input) } else { Ok(()) })
    };
    check_packs(&first, rows.hidden)?;
    let (mut sources, mut widths) = (vec![first], vec![rows.hidden; ranks_in_a_file]);
    for path in &paths[1..] {
        let source = open(path, names)?;
        widths.push(match names.experts {
            true => experts::check_like(&source, &sources[0], &rows)?,
            false => source.check(Role::Input, |input| rows.check_peer(input, kind))?,
        });
        check_packs(&source, widths[widths.len() - 1])?;
        sources.push(source);
    }
    ensure!(widths.iter().any(|&width| width > 0), "no rank's input has a column");
    let row = if kind.flow() == Flow::Summarized { &widths[..] } else { &widths[..1] };
    for &role in &roles {
        sources[0].check_any(role, |tensor| role.check(tensor, &rows, row))?;
    }
    if roles.contains(&Role::Residual) {
        check_absences(&sources, &roles)?;
    }
    let account = sources.iter().map(Source::account).join("\n");
    let taken = sources.into_iter().map(Source::read).collect::<Result<Vec<_>>>()?;
    Ok((assemble(kind, &taken, &rows, widths, stream_count)?, account))
}

fn open<'a>(path: &'a Path, names: &'a Names) -> Result<Source<'a>> {
    let mut source = Source::open(path, names)?;
    match names.experts {
        true => experts::take(&mut source)?,
        false => source.require(Role::Input)?,
    }
    if names.given(Role::Gate).is_some() {
        source.require(Role::Gate)?;
        let input = source.check(Role::Input, |input| Ok(input.clone()))?;
        source.check(Role::Gate, |gate @ TensorInfo { shape, .. }| {
            ensure!(
                *shape == input.shape,
                "has shape {shape:?}; it must be the input's, {:?}",
                input.shape
            );
            check_type(gate, &[input.dtype])
        })?;
    }
    Ok(source)
}

fn assemble(
    kind: Kind,
    files: &[Taken],
    rows: &Rows,
    mut widths: Vec<usize>,
    stream_count: Option<usize>,
) -> Result<Dumped> {
    let (dtype, tokens, ranks_in_a_file) = (rows.dtype, rows.tokens(), widths.len() / files.len());
    let (mut inputs, mut experts, mut gates) = (Vec::new(), Vec::new(), Vec::new());
    for (file, rank) in files.iter().cartesian_product(0..ranks_in_a_file) {
        let own = |role| {
            let (dtype, bytes) = file.get(&role)?;
            let share = bytes.len() / ranks_in_a_file;
            Some((*dtype, &bytes[rank * share..][..share]))
        };
        gates.extend(own(Role::Gate).map(|(dtype, bytes)| tensor(dtype, bytes)));
        match own(Role::Input) {
            Some((_, bytes)) => inputs.push(bytes.to_vec()),
            None => {
                experts.push(experts::of_rank(own, tokens));
                inputs.push(rows.zeros()?);
            }
        }
    }
    if kind.moves_bytes() {
        widths.fill(rows.hidden * dtype.bitsize() / 8);
    }
    let format = format_of(dtype).unwrap_or(Format::F32);
    let other_type = OTHER_TYPES.iter().find(|&&(name, _)| name == dtype && !kind.moves_bytes());
    let other_type = other_type.map(|&(_, other)| other);
    let common = |role| files[0].get(&role).map(|(dtype, bytes)| tensor(*dtype, bytes));
    let streams = stream_count.map(|count| streams::assemble(count, common));
    let mut task = Task {
        experts,
        streams,
        gates,
        other_type,
        ..Task::new(kind, format, tokens, widths, inputs)
    };
    add_common(&mut task, common);
    Ok(Dumped { task, dtype, width: rows.hidden })
}

/// Refuses a norm's tensor without a weight. Warns of an ignored tensor that looks like a missing
/// weight or residual.
fn check_absences(sources: &[Source], roles: &[Role]) -> Result<()> {
    let first = &sources[0];
    let (path, ignored) = (first.path.display(), first.ignored());
    let needy = roles.iter().filter(|&&role| role != Role::Bias).find_map(|&role| first.name(role));
    if let (Some(needy), None) = (needy, first.name(Role::Weight)) {
        let advice = Role::Weight.suggest(&ignored).unwrap_or("name one with --weight".into());
        let cause = format!("{} is only used as part of the norm", quote(needy));
        bail!("{path}: tensor `weight` is missing: {cause}; {advice}");
    }
    for (role, effect) in [(Role::Weight, "there is no norm"), (Role::Residual, "none is added")] {
        if first.name(role).is_some() {
            continue;
        }
        let has_one = |source: &&Source| source.ignored().iter().any(|name| role.resembles(name));
        let elsewhere = sources[1..].iter().find(has_one).map(|source| {
            format!("{} seems to have one, but only the first file's counts", source.path.display())
        });
        if let Some(advice) = role.suggest(&ignored).or(elsewhere) {
            note(format_args!("warning: {path} has no `{role}`, so {effect}; {advice}"));
        }
    }
    Ok(())
}
