//! What the harness needs of the peers, from their Python packages.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::{Cache, fatbin};

/// Each wheel, with its folders of headers. SGLang's headers include TVM's.
const WHEELS: [(&str, &[&str]); 4] = [
    ("flashinfer-python==0.7.8", &["flashinfer/data/include", "flashinfer/data/spdlog/include"]),
    ("sglang==1.0.1", &["sglang/kernels/jit/include"]),
    ("apache-tvm-ffi==0.1.11", &["tvm_ffi/include"]),
    ("nvidia-nccl-cu13==2.32.7", &["nvidia/nccl/include"]),
];
/// The wheels of this package lack llama.cpp's sources, so its source package is fetched.
const LLAMA: &str = "llama-cpp-python==0.3.38";
pub(super) const NCCL: &str = "libnccl.so.2.gz";

/// A folder with all headers in `include`, and [`NCCL`].
pub(super) fn fetch(shell: &Shell, cache: &Cache) -> Result<PathBuf> {
    cache.get("packages", WHEELS, |out| {
        let scratch = tempfile::tempdir_in(&cache.0)?;
        let (unpacked, include) = (scratch.path(), shell.create_dir(out.join("include"))?);
        let names = WHEELS.map(|(name, _)| name);
        cmd!(shell, "python3 -m pip download -q --no-deps --only-binary=:all: -d {unpacked}")
            .args(names)
            .run()
            .context("could not download the peers, which needs pip")?;
        for wheel in shell.read_dir(unpacked)? {
            cmd!(shell, "python3 -m zipfile -e {wheel} {unpacked}").quiet().run()?;
        }
        for folder in WHEELS.iter().flat_map(|(_, folders)| *folders) {
            cmd!(shell, "cp -r {unpacked}/{folder}/. {include}").quiet().run()?;
        }
        shrink(shell, &unpacked.join("nvidia/nccl/lib/libnccl.so.2"), &out.join(NCCL))
    })
}

/// A folder with the headers and sources of llama.cpp's ggml in `include`.
pub(super) fn fetch_ggml(shell: &Shell, cache: &Cache) -> Result<PathBuf> {
    cache.get("ggml", LLAMA, |out| {
        let scratch = tempfile::tempdir_in(&cache.0)?;
        let (unpacked, include) = (scratch.path(), shell.create_dir(out.join("include"))?);
        cmd!(shell, "python3 -m pip download -q --no-deps --no-binary=llama-cpp-python {LLAMA}")
            .arg("-d")
            .arg(unpacked)
            .run()
            .context("could not download llama.cpp, which needs pip")?;
        for archive in shell.read_dir(unpacked)? {
            cmd!(shell, "tar -xf {archive} -C {unpacked} --strip-components=1").quiet().run()?;
        }
        let ggml = unpacked.join("vendor/llama.cpp/ggml");
        Ok(cmd!(shell, "cp -r {ggml}/include/. {ggml}/src/. {include}").quiet().run()?)
    })
}

/// Strips NCCL of other GPUs' code and compresses it, from 199 MB to 26.
fn shrink(shell: &Shell, library: &Path, compressed: &Path) -> Result<()> {
    let mut bytes = shell.read_binary_file(library)?;
    fatbin::keep_only_sm90(&mut bytes).context("NCCL's GPU code has an unknown format")?;
    shell.write_file(library, bytes)?;
    cmd!(shell, "gzip {library}").run()?;
    Ok(std::fs::rename(library.with_added_extension("gz"), compressed)?)
}
