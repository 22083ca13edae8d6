//! Packs the GPU tests for a machine that has no Rust.

use anyhow::Result;
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::folder::Folder;

pub fn run(shell: &Shell) -> Result<()> {
    let folder = Folder::create(shell, "bundle")?;
    let build = cmd!(shell, "cargo build --release --workspace --features cuda --bin allfuse")
        .args(["--test=suite", "--test=program", "--bench=speed"])
        .arg("--message-format=json-render-diagnostics");
    let adapter = cmd!(shell, "cargo build --release --manifest-path examples/Cargo.toml").args([
        "--package=allfuse-cudarc",
        "--test=gpu",
        "--message-format=json-render-diagnostics",
    ]);
    for line in (build.read()? + "\n" + &adapter.read()?).lines() {
        let message: Value = serde_json::from_str(line)?;
        let name = message["target"]["name"].as_str();
        if let Some((program, name)) = message["executable"].as_str().zip(name) {
            folder.add(program.as_ref(), if name == "gpu" { "adapter" } else { name })?;
        }
    }
    shell.copy_file("samples/smollm2-layer11.safetensors", &folder.path)?;
    shell.copy_file("tests/bundle.sh", folder.path.join("run"))?;
    println!("On the GPU machine, run {}", folder.path.join("run").display());
    Ok(())
}
