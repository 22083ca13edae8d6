//! Writes a file whole or not at all.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

/// A path that an output may replace.
pub struct Destination(PathBuf);

impl Destination {
    /// Refuses a bad path before any work is done.
    pub fn new(path: &Path, input: Option<&Path>) -> Result<Self> {
        Self::resolve(path, input).with_context(|| cannot_write(path))
    }

    fn resolve(path: &Path, input: Option<&Path>) -> Result<Self> {
        ensure!(!path.as_os_str().as_encoded_bytes().ends_with(b"/"), "it names a directory");
        ensure!(path.exists() || !path.is_symlink(), "it is a link to nothing");
        let mut destination = Self(path.to_owned());
        if let Ok(existing) = fs::metadata(path) {
            ensure!(existing.is_file(), "it exists and is not a regular file");
            if let Some(input) = input.filter(|input| input.is_file()) {
                ensure!(!same_file::is_same_file(path, input)?, "it is the input file");
            }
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

    pub fn write(&self, contents: &[u8]) -> Result<()> {
        self.replace(contents).with_context(|| cannot_write(&self.0))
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
