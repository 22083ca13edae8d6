//! `allfuse tune`, and tunings for `bench`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use allfuse::{Backend, Cache, Collective, Config, Shape, TuneOptions, Tuning};
use allfuse_reference::Format;
use anyhow::{Context, Result, ensure};

use crate::destination::Destination;
use crate::job::Job;
use crate::mpi;
use crate::options::{self, CACHES, Demands, one_of, up_to};
use crate::task::{Kind, Name, Pattern, Task, check_flag, dtype};
use crate::team::Team;

/// The largest tuning file that is read, which has room for a hundred thousand entries.
const MAX_FILE_BYTES: u64 = 64 << 20;
/// The registered memory for two of the largest inputs that tuning times.
const REGISTERED_BYTES: usize = 65 << 20;

/// Time the plans for your shapes on this machine, and save the fastest.
///
/// `Communicator::load_tuning` and `bench --tuning` take the file. Under `mpirun`, each process is
/// one rank and rank 0 writes it.
#[derive(clap::Args)]
pub struct Args {
    /// The file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// The number of ranks. Under `mpirun` it is the job's
    #[arg(long, value_parser = options::world_size(), required = !mpi::is_launched())]
    ranks: Option<usize>,
    /// Hidden sizes
    #[arg(long, required = true, value_delimiter = ',', value_parser = up_to(Shape::MAX_HIDDEN))]
    hidden: Vec<usize>,
    /// Time each power of two up to this token count [default: 2048; on the CPU 4]
    #[arg(long, value_name = "N", value_parser = up_to(Shape::MAX_TOKENS))]
    max_tokens: Option<usize>,
    /// Time these token counts instead
    #[arg(long, conflicts_with = "max_tokens")]
    #[arg(value_delimiter = ',', value_parser = up_to(Shape::MAX_TOKENS))]
    tokens: Option<Vec<usize>>,
    /// The element type
    #[arg(long, default_value = "bf16", value_parser = one_of(&Format::ALL))]
    dtype: Format,
    /// The collectives to tune, each for those of the patterns that it has. A shape is that of the
    /// gathered or unscattered tensor
    #[arg(long, value_name = "NAME", value_delimiter = ',', default_value = "all-reduce")]
    #[arg(value_parser = one_of(Collective::ALL))]
    collective: Vec<Collective>,
    /// The columns of an argmax, over all ranks [default: 131072]
    #[arg(long, value_name = "N", value_parser = up_to(u32::MAX as usize))]
    vocabulary: Option<usize>,
    /// What the calls compute
    #[arg(long, value_enum, value_delimiter = ',', default_value = "fused,plain")]
    pattern: Vec<Pattern>,
    /// Also tune for inputs in registered memory
    #[arg(long)]
    registered: bool,
    /// The time that the shapes share. One that has been begun is finished [default: 4]
    #[arg(long, value_name = "SECONDS", value_parser = options::seconds)]
    budget: Option<Duration>,
    /// With `cold` the L2 cache is flushed before each timed call, as by a layer's GEMMs
    #[arg(long, default_value = "cold", value_parser = one_of(CACHES))]
    cache: Cache,
    #[command(flatten)]
    demands: Demands,
}

impl Args {
    pub fn run(self) -> Result<()> {
        self.demands.check_wire(&self.collective)?;
        self.demands.check_registered(self.registered)?;
        let collectives = &Vec::from_iter(self.collective.iter().copied().map(Name::from));
        check_flag("--vocabulary", self.vocabulary.is_some(), collectives, Kind::picks_column)?;
        check_flag("--registered", self.registered, collectives, Kind::is_all_reduce)?;
        match self.ranks.filter(|_| !mpi::is_launched()) {
            Some(ranks) => self.tune(&mut Job::alone(ranks)),
            // Tuning exchanges nothing through the job, so needs no timeout of its own.
            None => mpi::run(self.ranks, Duration::ZERO, |job| self.tune(job)),
        }
    }

    fn tune(&self, job: &mut Job) -> Result<()> {
        let (config, options) = self.settings();
        let out = job.speaks().then(|| Destination::new(&self.out, &[])).transpose()?;
        job.say(self.demands.device)?;
        let mut team = job.connect(self.demands.device, &config)?;
        job.say(&team)?;
        let (tuning, summary) = measure(job, &mut team, &options)?;
        out.iter().try_for_each(|out| out.write(tuning.to_string().as_bytes()))?;
        job.say(summary)
    }

    fn settings(&self) -> (Config, TuneOptions) {
        let on_cpu = self.demands.device.backend() == Backend::Cpu;
        let max_tokens = self.max_tokens.unwrap_or(if on_cpu { 4 } else { 2048 });
        let options = TuneOptions::new(self.hidden[0], max_tokens).cache(self.cache);
        let options = self.tokens.iter().cloned().fold(options, TuneOptions::tokens);
        let options = self.hidden.iter().copied().fold(options, TuneOptions::hidden);
        let options = self.budget.into_iter().fold(options, TuneOptions::budget);
        let options = self.vocabulary.into_iter().fold(options, TuneOptions::vocabulary);
        let config = Config::new(dtype(self.dtype))
            .copy_engines()
            .max_hidden(self.hidden.iter().copied().fold(1, usize::max))
            .registered_bytes(if self.registered { REGISTERED_BYTES } else { 0 });
        let settings = (self.demands.apply(config), options);
        with_calls(settings, self.dtype, &self.collective, &self.pattern, &self.demands)
    }
}

/// Makes set-up load the kernels of these collectives and patterns, and tuning time them.
pub fn with_calls(
    (mut config, mut options): (Config, TuneOptions),
    format: Format,
    collectives: &[Collective],
    patterns: &[Pattern],
    demands: &Demands,
) -> (Config, TuneOptions) {
    for &collective in collectives {
        (config, options) = (config.collective(collective), options.collective(collective));
    }
    for &pattern in patterns {
        let task =
            Task { has_int8_wire: demands.has_int8_wire(), ..Task::example(format, &[pattern]) };
        let (dtype, pattern) = (dtype(format), task.pattern());
        (config, options) = (config.pattern(dtype, pattern), options.pattern(dtype, pattern));
    }
    (config, options)
}

/// Tunes a team's communicators. Also returns a line that says how much was tuned.
pub fn measure(job: &mut Job, team: &mut Team, options: &TuneOptions) -> Result<(Tuning, String)> {
    let start = Instant::now();
    let tuning = job.collectively(team, |rank, bootstrap| rank.tune(options, bootstrap))?;
    let line = format!("tuned {} shapes in {:.2} s", tuning.len(), start.elapsed().as_secs_f64());
    Ok(match options.shape_count(team.communicator())? - tuning.len() {
        0 => (tuning, line),
        left => (tuning, format!("{line}; the budget ran out, and the longest {left} are untuned")),
    })
}

pub fn read(path: &Path) -> Result<Tuning> {
    let parse = || {
        let text = io::read_to_string(File::open(path)?.take(MAX_FILE_BYTES + 1))?;
        ensure!(text.len() as u64 <= MAX_FILE_BYTES, "a tuning has at most 64 MiB");
        Ok(text.parse()?)
    };
    parse().with_context(|| format!("cannot read {}", path.display()))
}
