//! The device build: from `kernels-gpu` to the committed PTX, and the checks on both.

pub mod assemble;
pub mod build;
mod modules;

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

/// Where the generated modules are committed.
const PTX_DIR: &str = "host/ptx";

const RUSTFLAGS: [&str; 2] = ["-Ctarget-cpu=sm_90", "-Ctarget-feature=+ptx83"];

/// A cargo command on the device crate, for the GPU.
fn device_cargo<'a>(shell: &'a Shell, subcommand: &str) -> Cmd<'a> {
    cmd!(shell, "cargo {subcommand} --package allfuse-kernels --profile device")
        .args(["--target", "nvptx64-nvidia-cuda", "-Zbuild-std=core"])
        // The PTX ABI and inline PTX are unstable. Only this build needs them.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS.join("\x1f"))
}

pub fn clippy(shell: &Shell) -> Result<()> {
    Ok(device_cargo(shell, "clippy").args(["--", "-D", "warnings"]).run()?)
}
