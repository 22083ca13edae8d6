//! Times FlashInfer and allfuse on one GPU by one method, and prints the ratios.
//!
//! `cargo xtask peer` puts this program in one folder with the two that it runs.

mod agreement;
mod programs;
mod ratios;
mod times;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};

use crate::times::{Grid, Times};

/// Times FlashInfer and allfuse on one GPU by one method, and prints the ratios.
#[derive(Parser)]
#[command(name = "compare")]
struct Args {
    #[command(flatten)]
    grid: Grid,
    /// The folder for flashinfer.csv, allfuse.csv and ratios.txt
    #[arg(long, default_value = ".")]
    out: PathBuf,
    /// Time one side only, and print no ratios
    #[arg(long, conflicts_with_all = ["flashinfer_csv", "allfuse_csv"])]
    only: Option<Side>,
    /// Take FlashInfer's times from an earlier run on the same card
    #[arg(long, value_name = "FILE")]
    flashinfer_csv: Option<PathBuf>,
    /// Take allfuse's times from an earlier run on the same card
    #[arg(long, value_name = "FILE")]
    allfuse_csv: Option<PathBuf>,
    /// Also time an empty kernel, an exchange of flags and a copy, into floors.csv
    #[arg(long)]
    floors: bool,
    /// First compare the FP8 patterns' results with FlashInfer's, into agreement.txt
    #[arg(long)]
    agreement: bool,
    /// More arguments for `allfuse bench`
    #[arg(last = true)]
    bench_args: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Side {
    Flashinfer,
    Allfuse,
}

fn main() -> Result<()> {
    let Args { grid, out, only, flashinfer_csv, allfuse_csv, floors, agreement, bench_args } =
        Args::parse();
    fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
    let (ours, theirs) = (out.join("allfuse.csv"), out.join("flashinfer.csv"));

    // A disagreement does not stop the timing.
    let agreed = if agreement { check_agreement(&grid, &out) } else { Ok(()) };

    // Ours goes first: it is the quicker, so a failure wastes less.
    if allfuse_csv.is_none() && only != Some(Side::Flashinfer) {
        programs::allfuse(&grid, &bench_args, &ours)?;
    }
    if floors {
        programs::floors(&grid, &out.join("floors.csv"))?;
    }
    if flashinfer_csv.is_none() && only != Some(Side::Allfuse) {
        programs::flashinfer(&grid, &theirs)?;
    }
    if only.is_some() {
        return agreed;
    }

    let mut times = Times::default();
    read(&allfuse_csv.unwrap_or(ours), |text| times.add_allfuse(text))?;
    read(&flashinfer_csv.unwrap_or(theirs), |text| times.add_peer(text))?;
    let report = ratios::Report { grid: &grid, times: &times };
    print!("{report}");
    fs::write(out.join("ratios.txt"), report.to_string()).context("cannot write ratios.txt")?;
    ensure!(report.is_complete(), "some cells lack a checked time on one side");
    agreed
}

fn check_agreement(grid: &Grid, out: &Path) -> Result<()> {
    let (report, all_agree) = agreement::check(grid)?;
    println!("{report}");
    fs::write(out.join("agreement.txt"), report).context("cannot write agreement.txt")?;
    ensure!(all_agree, "allfuse and FlashInfer disagree");
    Ok(())
}

fn read(path: &Path, parse: impl FnOnce(&str) -> Result<()>) -> Result<()> {
    let parsed = fs::read_to_string(path).map_err(Into::into).and_then(|text| parse(&text));
    parsed.with_context(|| format!("cannot read {}", path.display()))
}
