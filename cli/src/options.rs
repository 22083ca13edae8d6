//! The flags and values that several commands share.

use std::fmt::Display;
use std::time::Duration;

use allfuse::{Arch, Broadcast, Cache, Config, Strategy, TransportKind};
use anyhow::{Result, ensure};
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};

use crate::device::DeviceChoice;

#[derive(clap::Args)]
pub struct Timeout {
    /// How long a rank waits for another before it gives up
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    pub timeout: Duration,
}

/// The flags for what set-up would otherwise choose for itself.
#[derive(clap::Args)]
pub struct Demands {
    /// How a kernel sends the same data to all ranks. It never changes the results
    #[arg(long, value_enum, default_value_t)]
    broadcast: BroadcastChoice,
    /// Where the shared workspace lies. It never changes the results
    #[arg(long, value_enum, default_value_t)]
    transport: TransportChoice,
    #[command(flatten)]
    generation: Generation,
    /// The most SMs that a call may occupy. It never changes the results [default: all]
    #[arg(long, value_name = "N", value_parser = up_to(u32::MAX as usize))]
    pub max_sms: Option<usize>,
    /// Where the kernels run
    #[arg(long, value_enum, default_value_t)]
    pub device: DeviceChoice,
}

impl Demands {
    pub fn apply(&self, config: Config) -> Config {
        let config = self.transport.kind().into_iter().fold(config, Config::transport);
        let config = self.max_sms.into_iter().fold(config, Config::max_sms);
        self.generation.apply(self.broadcast.apply(config))
    }
}

#[derive(clap::Args)]
pub struct Generation {
    /// Use no newer instructions than this GPU has. It never changes the results [default: the
    /// oldest GPU's]
    #[arg(long, value_parser = one_of(Arch::ALL))]
    arch: Option<Arch>,
}

impl Generation {
    pub fn apply(&self, config: Config) -> Config {
        self.arch.into_iter().fold(config, Config::arch)
    }
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum TransportChoice {
    /// Whichever works
    #[default]
    Auto,
    /// On the GPUs, which must be able to map one another's memory
    Peer,
    /// In pinned host memory
    Host,
}

impl TransportChoice {
    pub fn kind(self) -> Option<TransportKind> {
        match self {
            Self::Auto => None,
            Self::Peer => Some(TransportKind::Peer),
            Self::Host => Some(TransportKind::Host),
        }
    }
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum BroadcastChoice {
    /// Leave it to the library
    #[default]
    Auto,
    /// One store, which an NVSwitch copies to every rank. Set-up fails where it cannot
    Multicast,
    /// One store for each peer
    Unicast,
}

impl BroadcastChoice {
    fn apply(self, config: Config) -> Config {
        match self {
            Self::Auto => config,
            Self::Multicast => config.broadcast(Broadcast::Multicast),
            Self::Unicast => config.broadcast(Broadcast::Unicast),
        }
    }
}

pub const CACHES: &[Cache] = &[Cache::Hot, Cache::Cold];

/// Parses one of `values` by the name that it displays.
pub fn one_of<T>(values: &[T]) -> impl TypedValueParser<Value = T> + use<T>
where
    T: Copy + Display + Send + Sync + 'static,
{
    let values = values.to_vec();
    PossibleValuesParser::new(values.iter().map(T::to_string)).map(move |name| {
        *values.iter().find(|value| value.to_string() == name).expect("clap checked the name")
    })
}

pub const STRATEGIES: &[Strategy] =
    &[Strategy::Auto, Strategy::OneShot, Strategy::TwoShot, Strategy::Pull];

/// Parses a count from 1 to `most`.
pub fn up_to(most: usize) -> RangedU64ValueParser<usize> {
    (1..=most as u64).into()
}

pub fn world_size() -> RangedU64ValueParser<usize> {
    up_to(Config::MAX_WORLD_SIZE)
}

pub fn seconds(text: &str) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(!duration.is_zero(), "it must be more than zero");
    Ok(duration)
}
