//! Runs the two benchmarks, which lie beside this program. Rows reach their files as they come.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::times::{Grid, LONG_TOKENS, PREFILL_TOKENS, their_pattern};

/// The SMs that the ranks divide among themselves, as `Device::for_ranks` does on an H100.
const SHARED_SMS: usize = 128;
/// The harness's exit code after a case that hung or failed, whose row it has printed.
const RESUME: i32 = 3;
/// More restarts than this for one rank count mean a broken GPU, not a few bad variants.
const MAX_RESTARTS: usize = 100;

/// The grid, its plain cells again on registered inputs, and one long input.
pub fn allfuse(grid: &Grid, tune: bool, more: &[String], csv: &Path) -> Result<()> {
    let mut rows = Rows::create(csv)?;
    let mut bench = |name, pattern: &str, hidden: &[usize], tokens: &[usize], flags: &[&str]| {
        let (start, mut command) = (Instant::now(), sibling("allfuse")?);
        command.args(["bench", "--device", "cuda", "--csv", "--ranks", &list(&grid.ranks)]);
        command.args(["--hidden", &list(hidden), "--tokens", &list(tokens), "--pattern", pattern]);
        let status = rows.append(command.args(tune.then_some("--tune")).args(flags).args(more))?;
        ensure!(status.success(), "allfuse bench failed: {status}");
        eprintln!("allfuse, {name}: {:.1?}", start.elapsed());
        Ok(())
    };
    let untuned = if tune { &["--untuned"][..] } else { &[] };
    bench("the grid", &list(&grid.pattern), &grid.hidden, grid.tokens(), untuned)?;
    if grid.has("plain") {
        bench("registered", "plain", &grid.hidden, grid.tokens(), &["--registered"])?;
    }
    if grid.has_prefill() {
        bench("a long input", "fused", &[grid.widest()], &[LONG_TOKENS], &["--pdl", "early"])?;
    }
    Ok(())
}

pub fn flashinfer(grid: &Grid, csv: &Path) -> Result<()> {
    let mut rows = Rows::create(csv)?;
    let patterns: BTreeSet<_> = grid.pattern.iter().map(|ours| their_pattern(ours)).collect();
    let sweep = [list(&Vec::from_iter(patterns)), list(&grid.hidden), list(grid.tokens())];
    for &ranks in &grid.ranks {
        let (start, first) = (Instant::now(), rows.count);
        for restarts in 0.. {
            let done = (rows.count - first).to_string();
            let status = rows.append(harness(ranks)?.args(&sweep).arg(done))?;
            if status.success() {
                let (cases, time) = (rows.count - first, start.elapsed());
                eprintln!("FlashInfer, {ranks} ranks: {cases} cases, {restarts} lost, {time:.1?}");
                break;
            }
            let resume = status.code() == Some(RESUME) && restarts < MAX_RESTARTS;
            ensure!(resume, "FlashInfer's sweep at {ranks} ranks is incomplete: {status}");
        }
    }
    Ok(())
}

/// Has FlashInfer write the tensors of each pattern to a file of that name.
pub fn flashinfer_dumps(
    ranks: usize,
    patterns: &[&str],
    hidden: usize,
    tokens: usize,
    folder: &Path,
) -> Result<()> {
    let mut command = harness(ranks)?;
    command.args(["dump", &list(patterns), &hidden.to_string(), &tokens.to_string()]).arg(folder);
    succeed(&mut command).context("flashinfer_bench failed")
}

pub fn allfuse_run(input: &Path, out: &Path, quant: &str, more: &[String]) -> Result<()> {
    let mut command = sibling("allfuse")?;
    command.args(["run", "--device", "cuda", "--quant", quant]).args(more);
    succeed(command.arg(input).arg("--out").arg(out)).context("allfuse run failed")
}

/// What it prints goes to standard error.
fn succeed(command: &mut Command) -> Result<()> {
    let status = command.stdout(std::io::stderr()).status()?;
    ensure!(status.success(), "{status}");
    Ok(())
}

pub fn floors(grid: &Grid, csv: &Path) -> Result<()> {
    let mut rows = Rows::create(csv)?;
    for &ranks in &grid.ranks {
        let sizes = [list(&grid.hidden), PREFILL_TOKENS.to_string()];
        let status = rows.append(harness(ranks)?.arg("floors").args(sizes))?;
        ensure!(status.success(), "the floors at {ranks} ranks failed: {status}");
    }
    Ok(())
}

/// One CSV file made of the output of several processes, each of which prints the header.
struct Rows {
    file: File,
    count: usize,
    has_header: bool,
}

impl Rows {
    fn create(path: &Path) -> Result<Self> {
        Ok(Self { file: create(path)?, count: 0, has_header: false })
    }

    fn append(&mut self, command: &mut Command) -> Result<ExitStatus> {
        let child = command.stdout(Stdio::piped()).spawn();
        let mut child =
            child.with_context(|| format!("cannot start {}", command.get_program().display()))?;
        let mut lines = BufReader::new(child.stdout.take().context("no pipe")?).lines();
        if let Some(header) = lines.next()
            && !std::mem::replace(&mut self.has_header, true)
        {
            writeln!(self.file, "{}", header?)?;
        }
        for line in lines {
            writeln!(self.file, "{}", line?)?;
            self.count += 1;
        }
        Ok(child.wait()?)
    }
}

fn harness(ranks: usize) -> Result<Command> {
    let mut command = sibling("flashinfer_bench")?;
    // Loading a kernel lazily would wait for those that are already spinning.
    command.env("CUDA_MODULE_LOADING", "EAGER");
    command.args([ranks, SHARED_SMS / ranks].map(|number| number.to_string()));
    Ok(command)
}

fn sibling(name: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?.with_file_name(name));
    command.env("CUDA_DEVICE_MAX_CONNECTIONS", "32");
    Ok(command)
}

fn create(path: &Path) -> Result<File> {
    File::create(path).with_context(|| format!("cannot create {}", path.display()))
}

fn list(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}
