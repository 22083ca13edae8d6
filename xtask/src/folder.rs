//! A folder of programs to carry to a GPU machine that has no Rust.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

pub struct Folder<'a> {
    shell: &'a Shell,
    pub path: PathBuf,
}

impl<'a> Folder<'a> {
    /// An empty `target/NAME`.
    pub fn create(shell: &'a Shell, name: &str) -> Result<Self> {
        let path = Path::new("target").join(name);
        shell.remove_path(&path)?;
        Ok(Self { shell, path: shell.create_dir(path)? })
    }

    /// Adds a program or a library without its symbols, and returns the copy.
    pub fn add(&self, program: &Path, name: &str) -> Result<PathBuf> {
        let copy = self.path.join(name);
        cmd!(self.shell, "strip -o {copy} {program}").quiet().run()?;
        Ok(copy)
    }

    /// As [`Self::add`], but as `NAME.gz`.
    pub fn add_compressed(&self, program: &Path, name: &str) -> Result<()> {
        Ok(cmd!(self.shell, "gzip").arg(self.add(program, name)?).quiet().run()?)
    }
}
