//! Unpacks and runs the harness, which lies gzipped beside this program with the sides' libraries.

use std::env;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use tempfile::TempDir;

use crate::grid::{Cell, Side};
use crate::inputs::Inputs;
use crate::row::Row;

const PROGRAM: &str = "harness";
const INPUTS: &str = "inputs";
/// The harness's exit status after a case hung or failed. That case's row is the last one printed.
const GAVE_UP: i32 = 3;
/// Added to the library path, in case the dynamic loader does not know where cuBLAS is.
const CUDA_LIBRARIES: &str = "/usr/local/cuda/lib64";

/// The work of one process: see peer/harness/job.h.
#[derive(Clone, Debug, Default)]
pub struct Job {
    pub sides: Vec<Side>,
    /// At least one cell. All have the same rank count.
    pub cells: Vec<Cell>,
    /// The keys of cases that are done and of variants that have failed.
    pub skipped: Vec<String>,
    /// A folder for the FP8 outputs of each right case.
    pub dump: Option<PathBuf>,
    /// How many failures led to this job being tried again. The harness does not see this count.
    pub failures: usize,
}

/// The temporary folder that holds the unpacked harness and libraries.
pub struct Harness(TempDir);

impl Harness {
    /// Unpacks what these sides need.
    pub fn new(sides: &[Side], inputs: Inputs) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        for name in sides.iter().copied().filter_map(library).chain([PROGRAM]).sorted().dedup() {
            let packed = env::current_exe()?.with_file_name(name).with_added_extension("gz");
            let hint = if name == "baseline.so" { " --baseline COMMIT" } else { "" };
            let path = packed.display();
            ensure!(packed.exists(), "{path} is missing: run `cargo xtask peer{hint}`");
            unpack(&packed, &folder.path().join(name))?;
        }
        inputs
            .bytes()?
            .iter()
            .try_for_each(|bytes| fs::write(folder.path().join(INPUTS), bytes))?;
        Ok(Self(folder))
    }

    /// Calls `take` with each row as it arrives. If a case ends the process early, returns its row.
    pub fn run(&self, job: &Job, take: &mut dyn FnMut(Row) -> Result<()>) -> Result<Option<Row>> {
        let paths = env::var_os("LD_LIBRARY_PATH");
        let paths = paths.iter().flat_map(env::split_paths).chain([CUDA_LIBRARIES.into()]);
        let mut child = Command::new(self.0.path().join(PROGRAM))
            .env("LD_LIBRARY_PATH", env::join_paths(paths)?)
            // Ranks wait for one another, so their streams must not share a work queue.
            .env("CUDA_DEVICE_MAX_CONNECTIONS", "32")
            .stdin(self.describe(job)?)
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start the harness")?;
        let mut last = None;
        let mut lines = BufReader::new(child.stdout.take().context("no pipe")?).lines();
        // After an error the closed pipe ends the harness.
        let taken = lines.try_for_each(|line| take(last.insert(Row::parse(&line?)?).clone()));
        drop(lines);
        let status = child.wait()?;
        taken?;
        match (status.code(), last) {
            (Some(0), _) => Ok(None),
            (Some(GAVE_UP), Some(row)) => Ok(Some(row)),
            _ => bail!("the harness ended with {status}"),
        }
    }

    /// The job as the harness's standard input.
    fn describe(&self, job: &Job) -> Result<File> {
        let mut file = tempfile::tempfile()?;
        writeln!(file, "ranks {}", job.cells[0].ranks)?;
        for &side in &job.sides {
            let path = library(side).map(|name| self.0.path().join(name));
            writeln!(file, "side {side} {}", path.unwrap_or_default().display())?;
        }
        for Cell { setting, pattern, hidden, tokens, .. } in &job.cells {
            writeln!(file, "cell {setting} {pattern} {hidden} {tokens}")?;
        }
        job.skipped.iter().try_for_each(|key| writeln!(file, "skip {key}"))?;
        job.dump.iter().try_for_each(|folder| writeln!(file, "dump {}", folder.display()))?;
        let inputs = Some(self.0.path().join(INPUTS)).filter(|path| path.exists());
        inputs.iter().try_for_each(|path| writeln!(file, "inputs {}", path.display()))?;
        file.rewind()?;
        Ok(file)
    }
}

/// The shared library that a side loads, unless the side is compiled into the harness.
fn library(side: Side) -> Option<&'static str> {
    match side {
        _ if Side::CURRENT.contains(&side) => Some("allfuse.so"),
        Side::Baseline => Some("baseline.so"),
        _ if Side::NCCL.contains(&side) => Some("libnccl.so.2"),
        _ => None,
    }
}

fn unpack(packed: &Path, to: &Path) -> Result<()> {
    let file = File::options().write(true).create_new(true).mode(0o700).open(to)?;
    let gzip = Command::new("gzip").arg("-dc").arg(packed).stdout(file).status();
    ensure!(gzip.context("cannot run gzip")?.success(), "cannot unpack {}", packed.display());
    Ok(())
}
