//! `cargo xtask build-ptx`: compiles the device crate to the PTX that is committed.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use xshell::Shell;

use super::{PTX_DIR, device_cargo, modules};

/// These flags go to the device crate alone, because `core` takes far longer to build with them.
const LLVM_ARGS: [&str; 7] = [
    // Inline and unroll everything: a call, or an array indexed in a loop, would use local memory.
    "-Cllvm-args=-inline-threshold=100000",
    "-Cllvm-args=-inline-cold-callsite-threshold=100000",
    "-Cllvm-args=-unroll-threshold=100000",
    // Leave loops over the ranks rolled: their bounds are known only when the driver compiles them.
    "-Cllvm-args=-unroll-runtime=false",
    "-Cllvm-args=-unroll-max-upperbound=0",
    // The loader follows only direct branches when it cuts unreachable code.
    "-Cllvm-args=-min-jump-table-entries=100000",
    // A table of constants would lie in global memory, and in a layer a load of it misses every cache.
    "-Cllvm-args=-switch-to-lookup=false",
];

pub fn run(shell: &Shell, only_checks: bool) -> Result<()> {
    let built = modules::split(&compile(shell)?)?;
    let bytes: usize = built.values().map(String::len).sum();

    if built != committed(shell)? {
        ensure!(!only_checks, "the PTX in {PTX_DIR} is stale: run `cargo xtask build-ptx`");
        shell.remove_path(PTX_DIR)?;
        for (name, text) in &built {
            shell.write_file(format!("{PTX_DIR}/{name}.ptx"), text)?;
        }
    }
    println!("{PTX_DIR} is up to date: {} modules, {} kB", built.len(), bytes / 1000);
    Ok(())
}

fn compile(shell: &Shell) -> Result<String> {
    // The output path is new each time, or cargo would find the build up to date and emit nothing.
    let scratch = tempfile::tempdir()?;
    let output = scratch.path().join("kernels.ptx");
    device_cargo(shell, "rustc")
        .args(["--crate-type", "staticlib", "--"])
        .args(LLVM_ARGS)
        .arg(format!("--emit=asm={}", output.display()))
        .quiet()
        .run()
        .context("the device build failed; it needs `rustup component add rust-src`")?;
    Ok(shell.read_file(output)?)
}

/// The text of each committed PTX module, by name.
pub(super) fn committed(shell: &Shell) -> Result<BTreeMap<String, String>> {
    shell.create_dir(PTX_DIR)?;
    let mut modules = BTreeMap::new();
    for path in shell.read_dir(PTX_DIR)? {
        let name = path.file_stem().context("a file without a name")?.to_string_lossy();
        modules.insert(name.into_owned(), shell.read_file(&path)?);
    }
    Ok(modules)
}
