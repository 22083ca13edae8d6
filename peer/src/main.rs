//! Times FlashInfer and allfuse on one GPU by one method, and prints the ratios.
//!
//! `cargo xtask peer` puts this program in one folder with the two that it runs.

mod agreement;
mod chart;
mod markdown;
mod prefill;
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
    /// The folder for the CSV files, ratios.md and chart.svg
    #[arg(long, default_value = ".")]
    out: PathBuf,
    /// Time one side only, and print no ratios
    #[arg(long, conflicts_with_all = ["flashinfer_csv", "allfuse_csv"])]
    only: Option<Side>,
    /// Take FlashInfer's times from an earlier run on the same card
    #[arg(long, value_name = "FILE")]
    flashinfer_csv: Option<PathBuf>,
    /// Take allfuse's times, and any floors.csv beside them, from an earlier run on the same card
    #[arg(long, value_name = "FILE")]
    allfuse_csv: Option<PathBuf>,
    /// Time the floors even if the grid has no fused call on 2048 tokens
    #[arg(long)]
    floors: bool,
    /// Leave allfuse's plans to its model of NVLink, instead of tuning them first
    #[arg(long)]
    no_tune: bool,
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
    let Args {
        grid,
        out,
        only,
        flashinfer_csv,
        allfuse_csv,
        floors,
        no_tune,
        agreement,
        bench_args,
    } = Args::parse();
    fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
    let (ours, theirs) = (out.join("allfuse.csv"), out.join("flashinfer.csv"));

    // A disagreement does not stop the timing.
    let agreed = if agreement { check_agreement(&grid, &out) } else { Ok(()) };

    // Ours goes first: it is the quicker, so a failure wastes less.
    let times_ours = allfuse_csv.is_none() && only != Some(Side::Flashinfer);
    if times_ours {
        programs::allfuse(&grid, !no_tune, &bench_args, &ours)?;
    }
    let floors = floors || (times_ours && grid.has_prefill());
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
    let ours = allfuse_csv.unwrap_or(ours);
    let floors = if floors { out.join("floors.csv") } else { ours.with_file_name("floors.csv") };
    if floors.exists() {
        read(&floors, |text| times.add_floors(text))?;
    }
    read(&ours, |text| times.add_allfuse(text))?;
    read(&flashinfer_csv.unwrap_or(theirs), |text| times.add_peer(text))?;
    let report = ratios::Report { grid: &grid, times: &times };
    print!("{report}");
    fs::write(out.join("ratios.md"), report.to_string()).context("cannot write ratios.md")?;
    if let Some(chart) = chart::Chart::of(&report) {
        fs::write(out.join("chart.svg"), chart.to_string()).context("cannot write chart.svg")?;
    }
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
