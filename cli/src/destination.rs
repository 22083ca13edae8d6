//! Writes a file whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, CWD, linkat};
use tempfile::{Builder, NamedTempFile};

use crate::signals::Postponed;

/// How many bytes are written between two checks for a signal.
const CHUNK_BYTES: usize = 1 << 20;

/// A path that an output may replace.
pub struct Destination(PathBuf);

impl Destination {
    /// Refuses a bad path before any work is done.
    pub fn new(path: &Path, inputs: &[PathBuf]) -> Result<Self> {
        Self::resolve(path, inputs).with_context(|| cannot_write(path))
    }

    fn resolve(path: &Path, inputs: &[PathBuf]) -> Result<Self> {
        ensure!(!path.as_os_str().as_encoded_bytes().ends_with(b"/"), "it names a directory");
        ensure!(path.exists() || !path.is_symlink(), "it is a link to nothing");
        let mut destination = Self(path.to_owned());
        if let Ok(existing) = fs::metadata(path) {
            ensure!(existing.is_file(), "it exists and is not a regular file");
            for input in inputs.iter().filter(|input| input.is_file()) {
                ensure!(!same_file::is_same_file(path, input)?, "it is the input file");
            }
            ensure!(!existing.permissions().readonly(), "it is read-only");
            // A symbolic link stays, and the file that it names is replaced.
            destination.0 = path.canonicalize()?;
        }
        if destination.unnamed_draft().is_err() {
            let signals = Postponed::new();
            destination.named_draft(&signals)?;
        }
        Ok(destination)
    }

    fn folder(&self) -> Result<&Path> {
        let folder = self.0.parent().context("it names no file")?;
        Ok(if folder.as_os_str().is_empty() { Path::new(".") } else { folder })
    }

    /// The draft gets the old file's permissions, so that a private file stays private.
    fn permissions(&self) -> Permissions {
        fs::metadata(&self.0).map_or(Permissions::from_mode(0o666), |old| old.permissions())
    }

    /// Opens a file without a name, of which nothing stays however the program ends. Also returns the
    /// path by which to link it. Some file systems, NFS among them, have no such files.
    fn unnamed_draft(&self) -> Result<(File, PathBuf)> {
        let mut options = File::options();
        options.write(true).custom_flags(libc::O_TMPFILE).mode(self.permissions().mode());
        let draft = options.open(self.folder()?)?;
        let path = PathBuf::from(format!("/proc/self/fd/{}", draft.as_raw_fd()));
        ensure!(path.exists(), "/proc is not mounted");
        Ok((draft, path))
    }

    /// Opens a file beside the destination that is deleted when dropped. Signals must wait until then.
    fn named_draft(&self, _: &Postponed) -> Result<NamedTempFile> {
        let draft = Builder::new().permissions(self.permissions()).tempfile_in(self.folder()?);
        draft.context("no file can be made in its folder")
    }

    pub fn write(&self, contents: &[u8]) -> Result<()> {
        let written = match self.unnamed_draft() {
            Ok((draft, path)) => self.write_and_link(draft, &path, contents),
            Err(_) => self.write_and_rename(contents),
        };
        written.with_context(|| cannot_write(&self.0))
    }

    fn write_and_link(&self, mut draft: File, path: &Path, contents: &[u8]) -> Result<()> {
        draft.write_all(contents)?;
        draft.sync_all()?;
        let link = |to: &Path| Ok(linkat(CWD, path, CWD, to, AtFlags::SYMLINK_FOLLOW)?);
        match link(&self.0) {
            // Only a rename replaces a file, so the draft needs a name for a moment.
            Err::<_, io::Error>(error) if error.kind() == ErrorKind::AlreadyExists => {
                let _signals = Postponed::new();
                let named = Builder::new().make_in(self.folder()?, link)?;
                Ok(named.persist(&self.0).map_err(|failed| failed.error)?)
            }
            linked => Ok(linked?),
        }
    }

    fn write_and_rename(&self, contents: &[u8]) -> Result<()> {
        let signals = Postponed::new();
        let mut draft = self.named_draft(&signals)?;
        for chunk in contents.chunks(CHUNK_BYTES) {
            draft.write_all(chunk)?;
            ensure!(!signals.is_waiting(), "a signal interrupted it");
        }
        draft.as_file().sync_all()?;
        draft.persist(&self.0).map_err(|failed| failed.error)?;
        Ok(())
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
