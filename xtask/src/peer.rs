//! `cargo xtask peer`

use anyhow::Result;
use xshell::{Shell, cmd};

const PACKAGE: &str = "flashinfer-python==0.7.2.post1";

/// Fetch FlashInfer for the comparison.
#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub fn run(self, shell: &Shell) -> Result<()> {
        let download = "python3 -m pip download -q --no-deps --only-binary=:all:".split(' ');
        Ok(cmd!(shell, "env {download...} -d target/peer-build {PACKAGE}").run()?)
    }
}
