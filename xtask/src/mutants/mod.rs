//! Shows that the protocol's checks can fail, by planting bugs in a scratch copy of the source.

mod bugs;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::PossibleValuesParser;
use regex::Regex;
use xshell::{Shell, cmd};

use self::bugs::{
    ADMISSION_BUGS, BAND_BUGS, BEYOND_THE_EXHAUSTIVE_CHECK, BUGS, COPY_BUGS, CROSSING_BUGS,
    EMPTY_RANK_BUGS, GATHER_BUGS, GROUP_BUGS, LONG_CALL_BUGS, MESSAGE_BUGS, NO_SELF_TEST, Patch,
    RARE_BUGS, RELEASE_BUGS, REPLAY_BUGS, STAGING_BUGS,
};
use crate::commit::commit_number;
use crate::hostile::SCHEDULES;

/// Each list of bugs, and the test that must catch them.
const LISTS: &[(&[Patch], &str)] = &[
    (BUGS, SCHEDULES),
    (RARE_BUGS, "verifier::tests::schedules::a_registered_input"),
    (STAGING_BUGS, "verifier::tests::schedules::a_staging_buffer"),
    (REPLAY_BUGS, "verifier::tests::schedules::an_inbox_is_emptied"),
    (CROSSING_BUGS, "verifier::tests::schedules::an_inbox_keeps"),
    (BAND_BUGS, "verifier::tests::schedules::the_maxima_of_a_band"),
    (GATHER_BUGS, "verifier::tests::schedules::the_low_bits"),
    (LONG_CALL_BUGS, "verifier::tests::schedules::long_flat_calls"),
    (EMPTY_RANK_BUGS, "verifier::tests::schedules::a_rank_without_columns"),
    (RELEASE_BUGS, "verifier::tests::schedules::a_late_release"),
    (COPY_BUGS, "verifier::tests::copies::hostile_schedules"),
    (MESSAGE_BUGS, "verifier::tests::messages::hostile_schedules"),
    (GROUP_BUGS, "verifier::tests::groups::hostile_schedules"),
    (ADMISSION_BUGS, "verifier::tests::neighbours::two_communicators"),
];
const EXHAUSTIVE: &str = "verifier::tests::exhaustive::two_ranks";
const EXHAUSTIVE_FOR_MESSAGES: &str = "verifier::tests::exhaustive::messages";

/// Plant known bugs in a copy of the kernels, and demand that the hostile schedules catch each.
#[derive(clap::Args)]
pub struct Args {
    /// The bugs to plant [default: all].
    #[arg(value_parser = PossibleValuesParser::new(bugs_and_tests().map(|(bug, _)| bug.name)))]
    bugs: Vec<String>,
    /// Plant only this many, chosen by the commit's hash, and skip the runs without a bug, which
    /// `cargo test` makes too.
    #[arg(long, value_name = "COUNT", conflicts_with = "bugs")]
    sample: Option<usize>,
}

impl Args {
    pub fn run(self, shell: &Shell) -> Result<()> {
        let chosen = self.choose(shell)?;
        let scratch = Scratch::copy(shell)?;
        let failed_seed = Regex::new(r"seed (\d+) fails")?;
        let mut last_seed = 0;
        for (bug, test) in chosen {
            let source = shell.read_file(bug.file)?;
            scratch.write(bug.file, bug.apply(&source)?)?;
            let Some(failure) = scratch.failure(test, None)? else {
                bail!("no schedule catches `{}`", bug.name)
            };
            let seed = failed_seed.captures(&failure);
            let seed: u64 =
                seed.with_context(|| format!("no seed is to blame:\n{failure}"))?[1].parse()?;
            if test == SCHEDULES {
                last_seed = last_seed.max(seed);
            }
            println!("{}\n  seed {seed}: {}", bug.name, complaint(&failure));
            if self.sample.is_none() && !BEYOND_THE_EXHAUSTIVE_CHECK.contains(&bug.name) {
                let is_of_messages = MESSAGE_BUGS.iter().any(|other| other.name == bug.name);
                let check = if is_of_messages { EXHAUSTIVE_FOR_MESSAGES } else { EXHAUSTIVE };
                let exhaustive = scratch.failure(check, None)?;
                println!("  exhaustive: {}", exhaustive.as_deref().map_or("not caught", complaint));
            }
            scratch.write(bug.file, source)?;
        }
        if self.sample.is_some() {
            println!("Every bug of the sample was caught.");
            return Ok(());
        }
        for test in LISTS.iter().map(|&(_, test)| test).chain([EXHAUSTIVE, EXHAUSTIVE_FOR_MESSAGES])
        {
            if let Some(failure) = scratch.failure(test, Some(last_seed + 1))? {
                bail!("the checks fail even without a bug:\n{failure}");
            }
        }
        println!("Every bug was caught, and the same checks pass without one.");
        Ok(())
    }

    /// The bugs to plant, and their tests. Fails if any bug, chosen or not, no longer fits the source.
    fn choose(&self, shell: &Shell) -> Result<Vec<(&'static Patch, &'static str)>> {
        let mut bugs: Vec<_> = bugs_and_tests().collect();
        for (bug, _) in &bugs {
            bug.apply(&shell.read_file(bug.file)?)?;
        }
        if let Some(count) = self.sample {
            let first = commit_number(shell)? % bugs.len();
            bugs.rotate_left(first);
            bugs.truncate(count);
        }
        bugs.retain(|(bug, _)| self.bugs.is_empty() || self.bugs.contains(&bug.name.into()));
        Ok(bugs)
    }
}

fn bugs_and_tests() -> impl Iterator<Item = (&'static Patch, &'static str)> {
    LISTS.iter().flat_map(|&(bugs, test)| bugs.iter().map(move |bug| (bug, test)))
}

/// The first line of the first panic.
fn complaint(failure: &str) -> &str {
    failure.lines().skip_while(|line| !line.contains("panicked at")).nth(1).unwrap_or(failure)
}

/// A copy of the working tree, in which bugs are planted.
struct Scratch<'a> {
    shell: &'a Shell,
    root: PathBuf,
}

impl<'a> Scratch<'a> {
    fn copy(shell: &'a Shell) -> Result<Self> {
        let scratch = Self { shell, root: shell.current_dir().join("target/mutants/source") };
        shell.remove_path(&scratch.root)?;
        let files = cmd!(shell, "git ls-files -z --cached --others --exclude-standard").read()?;
        for file in files.split_terminator('\0').filter(|file| shell.path_exists(file)) {
            scratch.write(file, shell.read_binary_file(file)?)?;
        }
        scratch
            .write(NO_SELF_TEST.file, NO_SELF_TEST.apply(&shell.read_file(NO_SELF_TEST.file)?)?)?;
        Ok(scratch)
    }

    fn write(&self, file: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        Ok(self.shell.write_file(self.root.join(file), contents)?)
    }

    /// Runs one test, and returns what it printed if it failed.
    fn failure(&self, test: &str, schedules: Option<u64>) -> Result<Option<String>> {
        let _inside = self.shell.push_dir(&self.root);
        // A bug is found in less time than optimising the emulated kernels would take.
        let options =
            ["--target-dir=..", "--config=profile.test.package.allfuse-emulator.opt-level=0"];
        let output = cmd!(self.shell, "cargo test {options...} -p allfuse --lib {test}")
            .envs([("ALLFUSE_JOBS", "1"), ("RUST_BACKTRACE", "0")])
            .envs(schedules.map(|count| ("ALLFUSE_SCHEDULES", count.to_string())))
            .quiet()
            .ignore_status()
            .output()?;
        let [report, log] = [output.stdout, output.stderr].map(String::from_utf8);
        let (report, log) = (report?, log?);
        let (passed, failed) = (report.contains("ok. 1 passed"), report.contains(" 1 failed"));
        ensure!(passed || failed, "{test} did not run to its end:\n{log}{report}");
        Ok(failed.then_some(report))
    }
}
