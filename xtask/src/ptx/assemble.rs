//! `cargo xtask check-ptx`.

use std::path::Path;

use allfuse_kernels::hardware::Constants;
use allfuse_kernels::stages::Stages;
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
    /// Compile every pattern for every one of them, instead of a sample. It takes a long time.
    #[arg(long)]
    all_patterns: bool,
}

impl Args {
    pub fn run(self, shell: &Shell) -> Result<()> {
        let scratch = shell.create_temp_dir()?;
        let mut files = Vec::new();
        for (module, ptx) in committed(shell)? {
            for constants in self.specialisations(&module) {
                let Constants { world_size, stages: Stages(stages) } = constants;
                let name = format!("{module}-{world_size}-ranks-stages-{stages:#x}.ptx");
                let fill = |ptx: String, (mark, value)| ptx.replace(mark, &format!("{value}; //"));
                let file = scratch.path().join(name);
                shell.write_file(&file, constants.marks().into_iter().fold(ptx.clone(), fill))?;
                files.push(file);
            }
        }
        files.par_iter().try_for_each(|file| {
            ARCHITECTURES.iter().try_for_each(|architecture| assemble(file, architecture))
        })?;
        println!("every kernel assembles for {ARCHITECTURES:?} and {:?} ranks", self.ranks);
        Ok(())
    }

    fn specialisations(&self, module: &str) -> Vec<Constants> {
        let sets: Vec<_> = match (module.ends_with("_staged"), self.all_patterns) {
            (false, _) => vec![Stages::NONE; self.ranks.len()],
            (true, false) => sample_of_stages().into(),
            (true, true) => Stages::all().flat_map(|set| vec![set; self.ranks.len()]).collect(),
        };
        let constants = |(stages, &world_size)| Constants { world_size, stages };
        sets.into_iter().zip(self.ranks.iter().cycle()).map(constants).collect()
    }
}

/// Each stage, among others that compete with it for registers.
fn sample_of_stages() -> [Stages; 6] {
    let (finalize, reduction) = (Stages::MOE_FINALIZE, Stages::MOE_REDUCTION);
    let fused = Stages::BIAS | Stages::NORM;
    [
        finalize | fused | Stages::FP8_GROUP,
        reduction | fused | Stages::FP8_STATIC,
        finalize | fused | Stages::FP8_PACKED,
        reduction | fused | Stages::FP8_TOKEN,
        finalize | fused | Stages::NVFP4,
        finalize | Stages::BIAS,
    ]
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
