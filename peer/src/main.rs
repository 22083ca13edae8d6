//! Times allfuse and its peers on one GPU by one method, and reports the ratios.
//!
//! `cargo xtask peer` puts this program in one folder with the harness that it runs.

mod agreement;
mod block;
mod chart;
mod collectives;
mod details;
mod forms;
mod grid;
mod harness;
mod host;
mod inputs;
mod late;
mod markdown;
mod ratios;
mod row;
mod suite;
mod summary;
mod sweep;
mod times;

use std::collections::VecDeque;
use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{CommandFactory, FromArgMatches, Parser};
use itertools::Itertools;

use crate::grid::{Grid, Side};
use crate::harness::Harness;
use crate::inputs::Inputs;
use crate::row::Row;
use crate::suite::Suite;
use crate::times::Times;

/// Times allfuse and its peers on one GPU by one method, and reports the ratios.
#[derive(Parser)]
#[command(name = "compare")]
struct Args {
    /// The folder for times.csv, tables.md and the charts
    #[arg(long, default_value = ".")]
    out: PathBuf,
    /// Which comparison. It sets the defaults of the flags below, which are shown for `peers`
    #[arg(long, default_value = "peers")]
    suite: Suite,
    #[command(flatten)]
    grid: Grid,
    /// The numbers that calls alone sum. In a layer they are the GEMMs' outputs
    #[arg(long, default_value = "normal")]
    inputs: Inputs,
    /// What to time
    #[arg(long, value_delimiter = ',')]
    #[arg(default_value = "allfuse,tuned,sglang,flashinfer,nccl,flag-floor,memory-floor")]
    sides: Vec<Side>,
    /// Also time the side `baseline`
    #[arg(long)]
    baseline: bool,
    /// Also compare the FP8 results with FlashInfer's, into agreement.txt
    #[arg(long)]
    agreement: bool,
    /// Time nothing, and report on these times.csv files from one card. It needs no GPU
    #[arg(long, value_name = "FILE", num_args = 1..)]
    #[arg(conflicts_with_all = ["suite", "Grid", "inputs", "sides", "baseline", "agreement"])]
    from: Vec<PathBuf>,
}

fn main() -> Result<()> {
    let args = Args::from_arg_matches(&suite::with_defaults(Args::command()).get_matches())?;
    let mut times = Times::default();
    let mut agreed = Ok(());
    if args.from.is_empty() {
        times.cells = args.grid.cells();
        ensure!(!times.cells.is_empty(), "these flags leave no cell: see --pattern in --help");
        times.sides.extend(args.sides.iter().chain(args.baseline.then_some(&Side::Baseline)));
        let needed = times.sides.iter().copied().chain(args.agreement.then_some(Side::Allfuse));
        let harness = Harness::new(&Vec::from_iter(needed), args.inputs)?;
        args.measure(&harness, &mut times)?;
        if args.agreement {
            agreed = args.check_agreement(&harness);
        }
    } else {
        for file in &args.from {
            Row::read_all(file)?.into_iter().for_each(|row| times.add(row));
        }
        ensure!(!times.cells.is_empty(), "the files of --from have no rows");
        args.report(&times)?;
    }
    write!(io::stdout(), "{}", summary::tables(&times))?;
    let (missing, failures) = (times.missing(), times.failures.len());
    if failures > 0 {
        eprintln!("{failures} variants failed: see the end of tables.md");
    }
    ensure!(missing == 0, "{missing} times are missing");
    agreed
}

impl Args {
    /// Runs every job. The files are kept up to date, so a run that is cut short keeps its results.
    fn measure(&self, harness: &Harness, times: &mut Times) -> Result<()> {
        let mut csv = csv::Writer::from_path(self.path("times.csv")?).context("times.csv")?;
        let sides = Vec::from_iter(times.sides.clone());
        let mut jobs = VecDeque::from(sweep::jobs(&times.cells, &sides));
        while let Some(job) = jobs.pop_front() {
            let (start, mut rows) = (Instant::now(), Vec::new());
            let outcome = harness.run(&job, &mut |row| {
                csv.serialize(&row)?;
                rows.push(row);
                Ok(csv.flush()?)
            });
            let (ranks, sides) = (job.cells[0].ranks, job.sides.iter().join(", "));
            let (cells, cases, elapsed) = (job.cells.len(), rows.len(), start.elapsed());
            eprintln!("{ranks} ranks, {cells} cells, {sides}: {cases} cases in {elapsed:.1?}");
            match outcome {
                Ok(None) => {}
                Ok(Some(failed)) => {
                    eprintln!("{}: {}", failed.case_key(), failed.status);
                    jobs.extend(sweep::remainder(job, &rows[..cases - 1], &failed));
                }
                Err(error) => eprintln!("error: {error:#}"),
            }
            rows.into_iter().for_each(|row| times.add(row));
            self.report(times)?;
        }
        Ok(())
    }

    fn report(&self, times: &Times) -> Result<()> {
        self.write("tables.md", summary::tables(times) + "\n" + &details::tables(times))?;
        block::svg(times).map_or(Ok(()), |svg| self.write("block.svg", svg))?;
        chart::svg(times).map_or(Ok(()), |svg| self.write("chart.svg", svg))
    }

    fn check_agreement(&self, harness: &Harness) -> Result<()> {
        let (report, all_agree) = agreement::check(harness)?;
        writeln!(io::stdout(), "{report}")?;
        self.write("agreement.txt", report)?;
        ensure!(all_agree, "allfuse and FlashInfer disagree");
        Ok(())
    }

    fn write(&self, name: &str, text: String) -> Result<()> {
        fs::write(self.path(name)?, text).with_context(|| format!("cannot write {name}"))
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        let created = fs::create_dir_all(&self.out);
        created.with_context(|| format!("cannot create {}", self.out.display()))?;
        Ok(self.out.join(name))
    }
}
