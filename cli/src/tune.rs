//! `allfuse tune`, and tunings for `bench`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use allfuse::{Backend, Cache, Collective, Communicator, Config, Shape, TuneOptions, Tuning};
use allfuse_reference::Format;
use anyhow::{Context, Result, ensure};

use crate::console::say;
use crate::destination::Destination;
use crate::mpi;
use crate::options::{self, CACHES, Demands, DeviceChoice, one_of, up_to};
use crate::task::{Kind, Pattern, Task, check_flag, dtype};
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
    /// Where the kernels run
    #[arg(long, value_enum, default_value_t)]
    device: DeviceChoice,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let collectives = &self.collective;
        check_flag("--vocabulary", self.vocabulary.is_some(), collectives, Kind::picks_column)?;
        check_flag("--registered", self.registered, collectives, Kind::is_all_reduce)?;
        let (config, options) = self.settings();
        if let Some(ranks) = self.ranks.filter(|_| !mpi::is_launched()) {
            let out = Destination::new(&self.out, &[])?;
            say(self.device)?;
            let mut team = Team::connect(self.device, ranks, &config)?;
            say(&team)?;
            let start = Instant::now();
            let tuning = team.collectively(|ranks| Communicator::tune_all(ranks, &options))?;
            return save(&tuning, summary(&team, &options, &tuning, start)?, &out);
        }
        mpi::run(self.ranks, |bootstrap, local_rank| {
            let out =
                (bootstrap.rank() == 0).then(|| Destination::new(&self.out, &[])).transpose()?;
            out.iter().try_for_each(|_| say(self.device))?;
            let mut team = Team::join(self.device, local_rank, &config, bootstrap)?;
            let start = Instant::now();
            let tuning = team.ranks[0].communicator.tune(&options, bootstrap)?;
            let Some(out) = out else { return Ok(()) };
            say(&team)?;
            save(&tuning, summary(&team, &options, &tuning, start)?, &out)
        })
    }

    fn settings(&self) -> (Config, TuneOptions) {
        let on_cpu = self.device.backend() == Backend::Cpu;
        let powers = TuneOptions::new(
            self.hidden[0],
            self.max_tokens.unwrap_or(if on_cpu { 4 } else { 2048 }),
        );
        let options = self.tokens.iter().cloned().fold(powers, TuneOptions::tokens);
        let options = self.hidden.iter().copied().fold(options, TuneOptions::hidden);
        let options = options.budget(self.budget.unwrap_or(TuneOptions::DEFAULT_BUDGET));
        let options = self.vocabulary.into_iter().fold(options, TuneOptions::vocabulary);
        let options = self.collective.iter().copied().fold(options, TuneOptions::collective);
        let config = Config::new(dtype(self.dtype))
            .max_hidden(self.hidden.iter().copied().fold(1, usize::max))
            .registered_bytes(if self.registered { REGISTERED_BYTES } else { 0 });
        let config = self.collective.iter().copied().fold(config, Config::collective);
        with_patterns(
            self.demands.apply(config),
            options.cache(self.cache),
            self.dtype,
            &self.pattern,
        )
    }
}

/// Makes set-up load the kernels of these patterns, and tuning time them.
pub fn with_patterns(
    mut config: Config,
    mut options: TuneOptions,
    format: Format,
    patterns: &[Pattern],
) -> (Config, TuneOptions) {
    for &pattern in patterns {
        let pattern = Task::example(format, &[pattern]).pattern();
        config = config.pattern(dtype(format), pattern);
        options = options.pattern(dtype(format), pattern);
    }
    (config, options)
}

pub fn summary(
    team: &Team,
    options: &TuneOptions,
    tuning: &Tuning,
    start: Instant,
) -> Result<String> {
    let line = format!("tuned {} shapes in {:.2} s", tuning.len(), start.elapsed().as_secs_f64());
    Ok(match options.shape_count(team.communicator())? - tuning.len() {
        0 => line,
        left => format!("{line}; the budget ran out, and the longest {left} are untuned"),
    })
}

fn save(tuning: &Tuning, summary: String, out: &Destination) -> Result<()> {
    out.write(tuning.to_string().as_bytes())?;
    say(summary)
}

pub fn read(path: &Path) -> Result<Tuning> {
    let parse = || {
        let text = io::read_to_string(File::open(path)?.take(MAX_FILE_BYTES + 1))?;
        ensure!(text.len() as u64 <= MAX_FILE_BYTES, "a tuning has at most 64 MiB");
        Ok(text.parse()?)
    };
    parse().with_context(|| format!("cannot read {}", path.display()))
}
