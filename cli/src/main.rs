//! The `allfuse` program: replays, checks and times collectives through the public API.

mod accept;
mod bench;
mod check;
mod console;
mod destination;
mod device;
mod doctor;
mod job;
mod mpi;
mod options;
mod processes;
mod run;
mod signals;
mod task;
mod team;
mod topology;
mod tune;

use std::env;
use std::process::ExitCode;

use clap::Parser;

/// What a shell reports for a program that a closed pipe stopped.
const CLOSED_PIPE: u8 = 141;

/// Fused tensor-parallel all-reduce + residual + RMSNorm for NVIDIA GPUs.
#[derive(Parser)]
#[command(name = "allfuse", version)]
enum Command {
    Run(run::Args),
    Check(check::Args),
    Bench(bench::Args),
    Tune(tune::Args),
    /// Report what works on this machine, and why not. Each transport is tried with a real all-reduce.
    ///
    /// Exits with 0 whatever it finds: `check` and `accept` are the commands that pass or fail.
    Doctor,
    Accept(accept::Args),
}

fn main() -> ExitCode {
    // Ranks that share a GPU wait for one another, so their streams must not share a work queue.
    if env::var_os("CUDA_DEVICE_MAX_CONNECTIONS").is_none() {
        // SAFETY: there is no other thread yet.
        unsafe { env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    }
    signals::note_pauses();
    let result = match Command::parse() {
        Command::Run(args) => args.run(),
        Command::Check(args) => args.run(),
        Command::Bench(args) => args.run(),
        Command::Tune(args) => args.run(),
        Command::Doctor => doctor::run(),
        Command::Accept(args) => args.run(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<console::Closed>() => CLOSED_PIPE.into(),
        Err(error) => {
            console::note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
