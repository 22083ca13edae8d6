//! Runs NVIDIA's nccl-tests with NCCL and with allfuse's drop-in, and charts their ratios.

mod chart;
mod program;

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use itertools::iproduct;
use serde::Serialize;

const PROGRAMS: &str = "all_reduce,all_gather,reduce_scatter,broadcast,reduce,sendrecv,alltoall,\
    alltoallv,gather,scatter,hypercube";

/// Runs NVIDIA's nccl-tests with NCCL and with allfuse's drop-in, and charts their ratios.
#[derive(Parser)]
#[command(name = "nccl-sweep")]
struct Args {
    /// The folder that holds all_reduce_perf and the other programs
    tests: PathBuf,
    /// NVIDIA's libnccl.so.2
    nccl: PathBuf,
    /// allfuse's libnccl.so.2
    allfuse: PathBuf,
    /// The folder for nccl.csv and nccl.svg
    #[arg(long, default_value = ".")]
    out: PathBuf,
    #[arg(long, value_delimiter = ',', default_value = "2,4", value_parser = clap::value_parser!(u32).range(1..=72))]
    ranks: Vec<u32>,
    #[arg(long, value_delimiter = ',', default_value = PROGRAMS)]
    programs: Vec<String>,
}

/// Both libraries' microseconds for one call.
#[derive(Serialize)]
struct Row {
    program: String,
    ranks: u32,
    bytes: u64,
    in_place: bool,
    nccl: f64,
    allfuse: f64,
}

fn main() -> Result<()> {
    let args = Args::parse();
    fs::create_dir_all(&args.out).with_context(|| args.out.display().to_string())?;
    let (mut rows, mut csv) = (Vec::new(), csv::Writer::from_path(args.out.join("nccl.csv"))?);
    for (&ranks, name) in iproduct!(&args.ranks, &args.programs) {
        let time = |library| program::time(&args.tests, name, ranks, library);
        let (theirs, ours) = (time(&args.nccl)?, time(&args.allfuse)?);
        for ((bytes, in_place), nccl) in theirs {
            let missing = || format!("with allfuse, {name} has no time for {bytes} bytes");
            let allfuse = *ours.get(&(bytes, in_place)).with_context(missing)?;
            let row = Row { program: name.clone(), ranks, bytes, in_place, nccl, allfuse };
            csv.serialize(&row)?;
            rows.push(row);
        }
        // A sweep takes minutes, so one that is interrupted keeps what it has.
        csv.flush()?;
        fs::write(args.out.join("nccl.svg"), chart::svg(&rows))?;
    }
    Ok(())
}
