//! Today's shim around allfuse as it was at an earlier commit.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::{Cache, SHIM};

/// The feature `current` stays off, so the shim uses only the first release's functions.
const MANIFEST: &str = r#"
[package]
name = "allfuse-shim"
edition = "2024"

[lib]
crate-type = ["cdylib"]

[features]
current = []

[dependencies]
allfuse = { path = "../host", features = ["cuda"] }

[profile.release]
opt-level = 1

[workspace]
"#;

pub(super) fn build(shell: &Shell, cache: &Cache, revision: &str) -> Result<PathBuf> {
    let revision = format!("{revision}^{{commit}}");
    let commit = cmd!(shell, "git rev-parse --verify --end-of-options {revision}").read();
    let commit = commit.context("--baseline names no commit")?;
    let sources = shell.read_dir("peer/shim/src")?;
    let texts = sources.iter().map(|file| shell.read_file(file)).collect::<Result<Vec<_>, _>>()?;
    cache.get(SHIM, (&commit, texts, MANIFEST), |library| {
        let scratch = tempfile::tempdir()?;
        let (checkout, shim) = (scratch.path(), scratch.path().join("shim"));
        cmd!(shell, "git archive -o {checkout}/tree.tar {commit}").run()?;
        cmd!(shell, "tar -xf {checkout}/tree.tar -C {checkout}").run()?;
        shell.write_file(shim.join("Cargo.toml"), MANIFEST)?;
        cmd!(shell, "cp -r peer/shim/src {checkout}/Cargo.lock {shim}").run()?;
        cmd!(shell, "cargo build -r --manifest-path {shim}/Cargo.toml --target-dir {shim}")
            .run()?;
        Ok(shell.copy_file(shim.join("release").join(SHIM), library)?)
    })
}
