//! Prepares the comparison with FlashInfer, so that the GPU machine compiles nothing.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::folder::Folder;

const VERSION: &str = "0.7.2.post1";
/// The code generation flags of FlashInfer's own JIT build.
const NVCC_FLAGS: &str = "-std=c++17 -O3 -DNDEBUG -use_fast_math --expt-relaxed-constexpr \
                          -gencode=arch=compute_90a,code=sm_90a";

/// Build the comparison with FlashInfer into target/peer. Needs pip and nvcc.
///
/// Copy that folder to a machine with a Hopper GPU and run its `compare`.
#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub fn run(self, shell: &Shell) -> Result<()> {
        let harness = build_harness(shell)?;
        let folder = Folder::create(shell, "peer")?;
        folder.add_program(&harness)?;
        folder.build("--bin allfuse --bin compare")?;
        println!("On the GPU machine, run {}", folder.path.join("compare").display());
        Ok(())
    }
}

/// Compiling takes minutes, so a harness that is newer than its sources is kept.
fn build_harness(shell: &Shell) -> Result<PathBuf> {
    let cache = shell.create_dir(format!("target/flashinfer-{VERSION}"))?;
    let harness = cache.join("flashinfer_bench");
    let modified = |path: &PathBuf| fs::metadata(path).and_then(|file| file.modified()).ok();
    if modified(&harness) > shell.read_dir("peer/harness")?.iter().filter_map(modified).max() {
        return Ok(harness);
    }
    let data = fetch_package(shell, &cache)?;
    let flags = NVCC_FLAGS.split_whitespace();
    cmd!(shell, "nvcc {flags...} -I{data}/include -I{data}/spdlog/include -cudart=static")
        .args(["peer/harness/flashinfer_bench.cu", "-lcuda", "-o"])
        .arg(&harness)
        .run()
        .context("could not compile FlashInfer's harness, which needs CUDA 13's nvcc on PATH")?;
    Ok(harness)
}

/// Unpacks FlashInfer's wheel and returns the folder that holds its headers.
fn fetch_package(shell: &Shell, cache: &Path) -> Result<PathBuf> {
    let unpacked = cache.join("package");
    if !unpacked.exists() {
        let scratch = cache.join("download");
        let package = format!("flashinfer-python=={VERSION}");
        cmd!(shell, "python3 -m pip download -q --no-deps --only-binary=:all: {package}")
            .args([Path::new("-d"), &scratch])
            .run()?;
        let wheel = scratch.join(format!("flashinfer_python-{VERSION}-py3-none-any.whl"));
        cmd!(shell, "python3 -m zipfile -e {wheel} {scratch}").run()?;
        fs::rename(scratch.join("flashinfer/data"), &unpacked)?;
        shell.remove_path(scratch)?;
    }
    Ok(unpacked)
}
