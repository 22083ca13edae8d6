//! Writes the results, whole or not at all.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use allfuse_reference::Fusion;
use anyhow::{Context, Result, ensure};
use safetensors::tensor::TensorView;
use tempfile::NamedTempFile;

use super::Written;
use super::input::file_type;
use super::quant::{self, Part};

/// A path that the results may replace.
pub struct Destination(PathBuf);

impl Destination {
    /// Refuses a bad path before any work is done.
    pub fn new(path: &Path, input: &Path) -> Result<Self> {
        Self::resolve(path, input).with_context(|| cannot_write(path))
    }

    fn resolve(path: &Path, input: &Path) -> Result<Self> {
        let mut destination = Self(path.to_owned());
        if let Ok(existing) = fs::metadata(path) {
            ensure!(existing.is_file(), "it exists and is not a regular file");
            let is_input = input.is_file() && same_file::is_same_file(path, input)?;
            ensure!(!is_input, "it is the input file");
            ensure!(!existing.permissions().readonly(), "it is read-only");
            // A link stays, and the file that it names is replaced.
            destination.0 = path.canonicalize()?;
        }
        destination.draft()?;
        Ok(destination)
    }

    /// A file beside the destination that vanishes unless it is renamed.
    fn draft(&self) -> Result<NamedTempFile> {
        let folder = self.0.parent().context("it names no file")?;
        // A private file stays private. A new one is as open as the umask allows.
        let permissions = fs::metadata(&self.0).map(|existing| existing.permissions());
        let permissions = permissions.unwrap_or(Permissions::from_mode(0o666));
        let draft = tempfile::Builder::new().permissions(permissions).tempfile_in(folder);
        draft.context("no file can be made in its folder")
    }

    /// Writes every rank's outputs, stacked in rank order.
    pub fn write(
        &self,
        fusion: &Fusion,
        total_name: &'static str,
        ranks: &[Written],
    ) -> Result<()> {
        let problem = &fusion.problem;
        let parts_of = |(outputs, bytes): &Written| -> Vec<_> {
            let rows = [total_name, "normed"].into_iter().zip(outputs.tensors());
            let rows = rows.map(|(name, tensor)| Part {
                name,
                dtype: file_type(tensor.format()),
                shape: vec![problem.tokens(), problem.hidden],
                bytes: tensor.bytes().to_vec(),
            });
            let quantized = fusion.quantizer.map(|by| quant::parts(by, problem, bytes));
            rows.chain(quantized.into_iter().flatten()).collect()
        };
        let mut stacks = parts_of(&ranks[0]);
        for parts in ranks[1..].iter().map(parts_of) {
            stacks.iter_mut().zip(parts).for_each(|(stack, part)| stack.bytes.extend(part.bytes));
        }
        let mut views = Vec::new();
        for Part { name, dtype, shape, bytes } in &stacks {
            views.push((
                name,
                TensorView::new(*dtype, [&[ranks.len()], &shape[..]].concat(), bytes)?,
            ));
        }
        self.replace(&safetensors::serialize(views, None)?).with_context(|| cannot_write(&self.0))
    }

    fn replace(&self, contents: &[u8]) -> Result<()> {
        let mut draft = self.draft()?;
        draft.write_all(contents)?;
        draft.as_file().sync_all()?;
        draft.persist(&self.0).map_err(|failed| failed.error)?;
        Ok(())
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
