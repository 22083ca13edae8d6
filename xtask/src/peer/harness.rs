//! Compiles peer/harness. Each peer is a translation unit of its own, since some take minutes.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::Cache;

const FLAGS: &str = "-O3 -DNDEBUG --expt-relaxed-constexpr -gencode=arch=compute_90a,code=sm_90a";
const NEEDS: &str = "could not build the harness, which needs CUDA 13's nvcc on PATH, and cuBLAS";

pub(super) fn build(shell: &Shell, cache: &Cache, wheels: &Path, ggml: &Path) -> Result<PathBuf> {
    let compiler = cmd!(shell, "nvcc --version").read().context(NEEDS)?;
    let mut objects = Vec::new();
    let files = [shell.read_dir("peer/harness")?, shell.read_dir("peer/harness/sides")?].concat();
    for source in files.iter().filter(|file| file.extension() == Some("cu".as_ref())) {
        // A peer gets the code generation flags of its own build, and llama.cpp has its own sources.
        let (own_flags, packages) = match source.file_stem().and_then(OsStr::to_str) {
            Some("flashinfer") => ("-std=c++17 -w -use_fast_math", wheels),
            Some("sglang") => ("-std=c++20 -w -use_fast_math -DSGL_CUDA_ARCH=900", wheels),
            Some("llama") => ("-std=c++17 -w -use_fast_math -extended-lambda", ggml),
            _ => ("-std=c++17 -Xcompiler=-Wall", wheels),
        };
        let flags = Vec::from_iter(FLAGS.split(' ').chain(own_flags.split(' ')));
        let inputs = (with_includes(shell, source)?, &flags, &compiler, cache.key_of(packages));
        objects.push(cache.get("unit.o", inputs, |object| {
            let compile = cmd!(shell, "nvcc -I{packages}/include -c {source} -o {object}");
            compile.args(&flags).run().context(NEEDS)
        })?);
    }
    let inputs = Vec::from_iter(objects.iter().map(|object| cache.key_of(object)));
    cache.get("harness", inputs, |program| {
        let link = cmd!(shell, "nvcc -arch=sm_90a -o {program} -lcublas -lcuda -ldl");
        link.args(&objects).arg("-Xlinker=--allow-shlib-undefined").run().context(NEEDS)
    })
}

/// A file's text, then that of our own headers that it includes.
fn with_includes(shell: &Shell, file: &Path) -> Result<String> {
    let text = shell.read_file(file)?;
    let headers =
        text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next());
    let headers = headers.map(|header| with_includes(shell, &file.with_file_name(header)));
    Ok([text.clone(), headers.collect::<Result<_>>()?].concat())
}
