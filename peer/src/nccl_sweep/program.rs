//! One program of nccl-tests, and the table that it prints.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

const FLAGS: &str = "-f 2 -d half -w 1 -c 0";
/// A graph's first launch uploads it, which takes as long as a hundred short calls. So those get more replays.
const SIZES: [&str; 2] = ["-b 8 -e 1M -n 50 -G 20", "-b 2M -e 256M -n 20 -G 2"];
/// The SMs that NCCL's ranks may take in all, if they share a GPU. With more they keep one another out.
const SHARED_SMS: u32 = 128;

/// The microseconds of a call, by its bytes and by whether it is in place.
pub type Times = BTreeMap<(u64, bool), f64>;

pub fn time(folder: &Path, name: &str, ranks: u32, library: &Path) -> Result<Times> {
    // The loader only warns of a missing preload, and both sides would then be one library.
    let library = library.canonicalize().with_context(|| library.display().to_string())?;
    let program = folder.join(format!("{name}_perf"));
    let mut times = Times::new();
    for sizes in SIZES {
        let mut command = Command::new(&program);
        command.args(format!("{FLAGS} {sizes} -g {ranks}").split(' ')).env("LD_PRELOAD", &library);
        if std::env::var_os("NCCL_TESTS_DEVICE").is_some() {
            command.env("NCCL_MAX_CTAS", (SHARED_SMS / ranks).to_string());
        }
        let output = command.output().with_context(|| program.display().to_string())?;
        let [table, errors] =
            [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        ensure!(
            output.status.success(),
            "{name} failed with {}:\n{table}{errors}",
            library.display()
        );
        times.extend(table.lines().filter_map(times_in).flatten());
    }
    Ok(times)
}

/// A row ends with four columns for each placement, of which the time is the first. Some columns before
/// those may be blank. A call too short to give each rank an element has no bytes, and one that a program
/// does not make takes no time.
fn times_in(line: &str) -> Option<impl Iterator<Item = ((u64, bool), f64)>> {
    let columns = Vec::from_iter(line.split_whitespace());
    let [bytes, .., apart, _, _, _, in_place, _, _, _] = columns[..] else { return None };
    let bytes = bytes.parse().ok().filter(|&bytes| bytes > 0)?;
    let times = [((bytes, false), apart.parse().ok()?), ((bytes, true), in_place.parse().ok()?)];
    Some(times.into_iter().filter(|&(_, micros)| micros > 0.0))
}

#[test]
fn a_row_is_read_from_its_end() {
    let read = |line| times_in(line).map(Vec::from_iter).unwrap_or_default();
    assert_eq!(
        read("64 32 half sum -1 2.5 0 0 N/A 3 0 0 N/A"),
        [((64, false), 2.5), ((64, true), 3.0)]
    );
    assert_eq!(read("64 32 half     -1 2.5 0 0 N/A 0 0 0 N/A"), [((64, false), 2.5)]);
    assert_eq!(read("0 0 half sum -1 2.5 0 0 N/A 3 0 0 N/A"), []);
    assert_eq!(
        read("# size count type redop root time algbw busbw #wrong time algbw busbw #wrong"),
        []
    );
}
