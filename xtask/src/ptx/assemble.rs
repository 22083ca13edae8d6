//! `cargo xtask check-ptx`.

use std::path::Path;

use allfuse_kernels::hardware::WORLD_SIZE_MARK;
use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use xshell::{Shell, cmd};

use super::build::committed;

const ARCHITECTURES: [&str; 2] = ["sm_90", "sm_100"];
/// Kernels are compiled for one world size. These stand for the classes that compile differently:
/// within one batch of polls, an odd size, a full batch, and several batches and warps of lanes.
const WORLD_SIZES: [u32; 4] = [2, 3, 8, 72];

/// Assembles every committed kernel with `ptxas`, and fails on spills or local memory.
#[derive(clap::Args)]
pub struct Args {
    /// The world sizes to compile for.
    #[arg(long, value_delimiter = ',', default_values_t = WORLD_SIZES)]
    ranks: Vec<u32>,
}

impl Args {
    pub fn run(self, shell: &Shell) -> Result<()> {
        let scratch = shell.create_temp_dir()?;
        let mut files = Vec::new();
        for (module, ptx) in committed(shell)? {
            for &ranks in &self.ranks {
                let file = scratch.path().join(format!("{module}-{ranks}-ranks.ptx"));
                shell.write_file(&file, ptx.replace(WORLD_SIZE_MARK, &format!("{ranks}; //")))?;
                files.push(file);
            }
        }
        files.par_iter().try_for_each(|file| {
            ARCHITECTURES.iter().try_for_each(|architecture| assemble(file, architecture))
        })?;
        println!("every kernel assembles for {ARCHITECTURES:?} and {:?} ranks", self.ranks);
        Ok(())
    }
}

fn assemble(file: &Path, architecture: &str) -> Result<()> {
    let shell = Shell::new()?;
    let cubin = file.with_extension("cubin");
    let output = cmd!(shell, "ptxas --gpu-name {architecture} {file} --output-file {cubin}")
        .args(["--warn-on-spills", "--warn-on-local-memory-usage", "--warning-as-error"])
        .ignore_status()
        .output()
        .context("this check needs CUDA's `ptxas` on the PATH")?;
    let (name, complaints) = (file.display(), String::from_utf8_lossy(&output.stderr));
    ensure!(output.status.success(), "{name} for {architecture}:\n{complaints}");
    Ok(())
}
