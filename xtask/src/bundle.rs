//! Packs the GPU tests for a machine that has no Rust.

use anyhow::Result;
use xshell::Shell;

use crate::folder::Folder;

/// Build the GPU tests, the benches and the program into target/bundle.
///
/// Copy that folder to a machine with a Hopper GPU and run its `run`.
#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub fn run(self, shell: &Shell) -> Result<()> {
        let folder = Folder::create(shell, "bundle")?;
        folder.build("--bin allfuse --test suite --test program --bench speed")?;
        shell.copy_file("samples/smollm2-layer11.safetensors", &folder.path)?;
        shell.copy_file("tests/bundle.sh", folder.path.join("run"))?;
        println!("On the GPU machine, run {}", folder.path.join("run").display());
        Ok(())
    }
}
