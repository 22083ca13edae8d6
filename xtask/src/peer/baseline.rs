//! The shim and allfuse as they were at an earlier commit.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::{Cache, SHIM};

pub(super) fn build(shell: &Shell, cache: &Cache, revision: &str) -> Result<PathBuf> {
    let revision = format!("{revision}^{{commit}}");
    let commit = cmd!(shell, "git rev-parse --verify --end-of-options {revision}").read();
    let commit = commit.context("--baseline names no commit")?;
    cache.get(SHIM, &commit, |library| {
        let scratch = tempfile::tempdir()?;
        let checkout = scratch.path();
        cmd!(shell, "git archive -o {checkout}/tree.tar {commit}").run()?;
        let _inside = shell.push_dir(checkout);
        cmd!(shell, "tar -xf tree.tar").run()?;
        Ok(shell.copy_file(super::build(shell)?, library)?)
    })
}
