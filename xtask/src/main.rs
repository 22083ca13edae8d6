//! allfuse's development commands.

mod bundle;
mod check_driver;
mod commit;
mod examples;
mod folder;
mod hostile;
mod mutants;
mod outside;
mod package;
mod peer;
mod ptx;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use xshell::Shell;

/// allfuse's development commands.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Builds the device crate into the PTX modules that the library embeds.
    BuildPtx {
        /// Write nothing, and fail if the committed PTX is stale.
        #[arg(long)]
        check: bool,
    },
    CheckPtx(ptx::assemble::Args),
    /// Runs clippy on the device crate as it is built for the GPU.
    ClippyDevice,
    /// Build the GPU tests, the benches and the program into target/bundle.
    ///
    /// Copy that folder to a machine with a Hopper GPU and run its `run`.
    Bundle,
    /// Check every hand-declared driver constant, struct and signature against cuda.h.
    CheckDriver {
        /// The folder that holds CUDA 13's cuda.h and cudaTypedefs.h.
        include: PathBuf,
    },
    Hostile(hostile::Args),
    /// Test the adapters, in and outside the checkout, and run the candle example against the unsharded
    /// model. What needs a GPU is only built.
    ///
    /// Downloads SmolLM2-135M-Instruct (270 MB).
    CheckExamples,
    /// Check `cargo doc`, and the library, the program and the NCCL library outside the checkout.
    CheckPackage,
    Mutants(mutants::Args),
    /// Build the comparison with SGLang, FlashInfer, NCCL and llama.cpp into target/peer.
    ///
    /// Needs pip, and CUDA 13's nvcc and cuBLAS. Copy that folder to a machine with a Hopper GPU and
    /// run its `compare`.
    Peer {
        /// Also pack allfuse as it was at this commit, for `compare --baseline`
        #[arg(long, value_name = "COMMIT")]
        baseline: Option<String>,
    },
}

fn main() -> Result<()> {
    let command = Command::parse();
    let shell = Shell::new()?;
    shell.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("no workspace")?);
    match command {
        Command::BuildPtx { check } => ptx::build::run(&shell, check),
        Command::CheckPtx(args) => args.run(&shell),
        Command::ClippyDevice => ptx::clippy(&shell),
        Command::Bundle => bundle::run(&shell),
        Command::CheckDriver { include } => check_driver::run(&shell, &include),
        Command::Hostile(args) => args.run(&shell),
        Command::CheckExamples => examples::run(&shell),
        Command::CheckPackage => package::run(&shell),
        Command::Mutants(args) => args.run(&shell),
        Command::Peer { baseline } => peer::run(&shell, baseline.as_deref()),
    }
}
